"""Resolution of the data flags into validated training, validation and test documents."""

import functools
import glob
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from megatron_ext.base.data_config import DataConfig, PreprocessConfig, TextConfig, TokenizerConfig
from megatron_ext.data.indexed import preprocess
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.indexed.outputs import (
    PartCounts,
    find_parts,
    get_tokenizer_directory,
    list_part_counts,
    read_manifest,
)
from megatron_ext.data.indexed.overlap import count_overlapping_documents
from megatron_ext.data.indexed.splits import (
    SPLIT_NAMES,
    Source,
    Split,
    parse_blend,
    parse_split,
    select_split_ranges,
)
from megatron_ext.data.indexed.stored_formats import (
    compute_job_digest,
    get_vocabulary_cache_name,
)
from megatron_ext.data.readers.records import has_record_extension
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.tokenizer_files import PIPELINE_FILE
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import lock_shared_path
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.storage import get_cache_directory

logger = get_logger(__name__)

# The parts of one dataset, in order. --split divides each dataset separately.
_Dataset = list[IndexedCorpus]


@dataclass(frozen=True)
class PreparedData:
    """A corpus: its tokenizer, and its training, validation and test splits."""

    tokenizer: Tokenizer
    splits: tuple[Split, Split | None, Split | None]


def prepare_data(
    data: DataConfig, tokenizer_config: TokenizerConfig, tokenizer: Tokenizer | None
) -> PreparedData:
    """Open, validate and split the corpus. Record files are first indexed into the cache.

    Args:
        data: The data paths, --split and the record format.
        tokenizer_config: The tokenizer options, including the vocabulary size for training.
        tokenizer: The run's tokenizer. None loads the tokenizer of an indexed dataset, or else
            trains a tokenizer on the training record files.
    """
    if bool(data.data_path) == bool(data.train_data_path):
        raise UserError("Pass exactly one of --data-path or --train-data-path.")
    blends = [
        parse_blend(data.data_path or data.train_data_path),
        parse_blend(data.valid_data_path),
        parse_blend(data.test_data_path),
    ]
    split_weights = parse_split(data.split) if data.data_path else [1.0, 0.0, 0.0]
    # --valid-data-path and --test-data-path replace the corresponding split of --data-path.
    for split_index in (1, 2):
        if blends[split_index]:
            split_weights[split_index] = 0

    blend_paths = [[path for _, paths in blend for path in paths] for blend in blends]
    list_counts = functools.cache(list_part_counts)
    prefixes = {path: _find_prefixes(path, list_counts) for path in itertools.chain(*blend_paths)}
    if tokenizer is None:
        all_prefixes = list(itertools.chain(*prefixes.values()))
        tokenizer = _load_or_train_tokenizer(all_prefixes, blend_paths[0], data, tokenizer_config)
        tokenizer = tokenizer.with_special_token_parsing(tokenizer_config.parse_special_tokens)
    datasets = _open_datasets(prefixes, data, tokenizer)

    splits: list[list[Source]] = [[], [], []]
    weights_by_blend = (split_weights, [0.0, 1.0, 0.0], [0.0, 0.0, 1.0])
    for blend, weights in zip(blends, weights_by_blend, strict=True):
        for source_weight, paths in blend:
            name = ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
            source_datasets = [dataset for path in paths for dataset in datasets[path]]
            for split_index in (index for index, weight in enumerate(weights) if weight):
                ranges = tuple(
                    documents
                    for dataset in source_datasets
                    for documents in select_split_ranges(dataset, weights, split_index)
                )
                if not ranges:
                    count = sum(part.documents for part in itertools.chain(*source_datasets))
                    raise UserError(
                        f"{name} has {count} document(s), which leaves none for "
                        f"{SPLIT_NAMES[split_index]} with --split {data.split}. "
                        "Add documents, or train on all of them with --split 100,0,0."
                    )
                splits[split_index].append(Source(name, source_weight, ranges))
    training, validation, test = map(tuple, splits)
    _warn_of_overlap(training, validation, test)
    return PreparedData(tokenizer, (training, validation or None, test or None))


def _warn_of_overlap(*splits: Split) -> None:
    training, *held_out = (
        [documents for source in split for documents in source.ranges] for split in splits
    )
    counts = count_overlapping_documents(training, held_out)
    for name, ranges, overlap_count in zip(SPLIT_NAMES[1:], held_out, counts, strict=True):
        if overlap_count:
            document_count = sum(documents.stop - documents.first for documents in ranges)
            logger.warning(
                f"the {name} data overlaps the training data: {overlap_count:,} of its "
                f"{document_count:,} document(s) also occur in it, which lowers the {name} loss. "
                "Remove them from the training paths, or hold out deduplicated data with --split."
            )


def _find_prefixes(path: Path, list_counts: Callable[[Path], PartCounts]) -> list[Path]:
    """Return the prefix of each part of the dataset at `path`, or [] for a record file."""
    if path.is_file() and has_record_extension(path):
        return []
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if parts := find_parts(prefix, list_counts):
        manifests = filter(None, map(read_manifest, parts))
        if len({manifest.job_digest for manifest in manifests}) > 1:
            raise UserError(
                f"The parts of {path} were preprocessed with different inputs or settings. "
                "Rerun preprocess-data for every --part-index with the same flags."
            )
        return parts
    if path.is_file():
        return []
    if path.is_dir():
        candidates = sorted(path.glob("*.idx"))
    else:
        candidates = sorted(path.parent.glob(f"{glob.escape(path.name)}*.idx"))
    hint = ""
    if candidates:
        hint = f" Did you mean {re.sub(r'([.]part-.*)?[.]idx$', '', str(candidates[0]))}?"
    raise UserError(
        f"{path} is neither a record file (.jsonl, .json, .csv, .tsv, .txt, .parquet) "
        f"nor the prefix of a .bin and .idx. Check the data path.{hint}"
    )


def _load_or_train_tokenizer(
    prefixes: Sequence[Path],
    training_paths: Sequence[Path],
    data: DataConfig,
    config: TokenizerConfig,
) -> Tokenizer:
    for prefix in prefixes:
        if read_manifest(prefix):
            return Tokenizer.open(get_tokenizer_directory(prefix), is_stored=True)
    if prefixes:
        raise UserError(
            f"{prefixes[0]} has no manifest that identifies its tokenizer. "
            "Pass the tokenizer with --vocab-file or --tokenizer-model."
        )
    name = get_vocabulary_cache_name(training_paths, data, config)
    directory = get_cache_directory(data.data_cache_path) / name
    if not (directory / PIPELINE_FILE).exists():
        with lock_shared_path(directory):
            if not (directory / PIPELINE_FILE).exists():
                preprocess.train_tokenizer(training_paths, data, config).save(directory)
    return Tokenizer.open(directory)


def _open_datasets(
    prefixes: Mapping[Path, list[Path]], data: DataConfig, tokenizer: Tokenizer
) -> dict[Path, list[_Dataset]]:
    """Return one dataset for an indexed path, and one per --json-keys key for a record file."""
    # Indexed paths are validated first, since indexing a record file can be slow.
    datasets = {
        path: [[_open_corpus(prefix, tokenizer) for prefix in parts]]
        for path, parts in prefixes.items()
        if parts
    }
    for path, parts in prefixes.items():
        if not parts:
            key_prefixes = _index_record_file(path, data, tokenizer)
            datasets[path] = [[_open_corpus(prefix, tokenizer)] for prefix in key_prefixes]
    return datasets


def _index_record_file(path: Path, data: DataConfig, tokenizer: Tokenizer) -> list[Path]:
    """Preprocess `path` on a cache miss, and return the prefix for each key of --json-keys."""
    options = {field.name: getattr(data, field.name) for field in fields(TextConfig)}
    config = PreprocessConfig(input=(path,), output_prefix=path, split_sentences=True, **options)
    name = f"{path.name[:64]}-{compute_job_digest(config, tokenizer)}"
    config = replace(config, output_prefix=get_cache_directory(data.data_cache_path) / name)
    preprocess.preprocess_records(config, tokenizer, is_cache=True)
    return preprocess.list_output_prefixes(config)


def _open_corpus(prefix: Path, tokenizer: Tokenizer) -> IndexedCorpus:
    corpus = IndexedCorpus(prefix)
    corpus.check_index()
    corpus.check_vocabulary(tokenizer.vocab_size)
    manifest = read_manifest(prefix)
    if manifest and not tokenizer.accepts_fingerprint(manifest.tokenizer_fingerprint):
        raise UserError(
            f"{prefix} was made with another tokenizer than this run's. Pass "
            f"--tokenizer-model {get_tokenizer_directory(prefix)}, or rerun preprocess-data with "
            "this run's tokenizer."
        )
    return corpus
