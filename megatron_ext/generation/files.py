"""The generate command: from a record file to a JSON Lines file."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from megatron_ext.base.decoding_config import DecodingConfig, GenerateConfig, GeneratorConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_text
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger, is_rank_zero
from megatron_ext.utils.progress import track_progress
from megatron_ext.utils.row_files import RowFile
from megatron_ext.utils.storage import hash_file

logger = get_logger(__name__)

_DEFAULT_SOURCE_KEYS = ("src_txt", "text")  # in order of preference


def generate_file(
    config: GenerateConfig,
    generator_config: GeneratorConfig,
    decoding: DecodingConfig,
    parallel: ParallelConfig,
) -> None:
    """Write one row to `config.output` for each record of `config.input`, resuming if possible.

    Args:
        config: The input and output files.
        generator_config: The model to load and its settings.
        decoding: The decoding settings.
        parallel: The parallel layout and the device.
    """
    source_key = config.source_key or _find_source_key(config.input)
    # Read the whole input first, so that a malformed record stops the run before it starts.
    sampler = StrideSampler(_read_sources(config.input, source_key))
    row_count = sampler.item_count
    if not row_count:
        raise UserError(f"--input {config.input} holds no records.")
    output = RowFile(config.output, [config.input]) if is_rank_zero() else None
    with output or nullcontext():
        # Importing torch takes seconds, so validate the input and the output before the import.
        from megatron_ext.checkpoint.fingerprint import fingerprint_model
        from megatron_ext.generation.generator import TextGenerator

        generator = TextGenerator(generator_config, parallel)
        settings = generator.resolve_settings(decoding)
        logger.info(f"Decoding with {settings.describe_strategy()}.")
        check_unknown_text(sampler.items, generator.tokenizer, config.input)
        start_index = 0
        if output:
            identity = {
                "model": fingerprint_model(generator.source),
                "model flags": replace(generator_config, load="", micro_batch_size=None),
                "--input": (hash_file(config.input), source_key),
                "decoding settings": settings,
            }
            start_index = output.resume_job(identity)
        (start_index,) = generator.mesh.all_reduce_on_host([start_index])
        sources = _read_sources(config.input, source_key)
        with track_progress("Generating", row_count - start_index, "texts") as advance_progress:
            for results in generator.stream_chunks(sources, decoding, start_index):
                if output:
                    output.write_rows(result._asdict() for result in results)
                advance_progress(len(results))
    logger.info(f"Wrote {row_count:,} row(s) to {config.output}.")


def _find_source_key(path: Path) -> str:
    present_keys = (key for key in _DEFAULT_SOURCE_KEYS if RecordReader(path, [key]).has_keys())
    # If the file has neither key, the reader's error lists the available keys.
    return next(present_keys, _DEFAULT_SOURCE_KEYS[0])


def _read_sources(path: Path, key: str) -> Iterator[str]:
    return (text for _, (text,) in RecordReader(path, [key]))
