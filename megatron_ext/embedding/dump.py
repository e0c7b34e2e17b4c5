"""The dump-embeddings command: from input files to an embedding directory."""

import os
from dataclasses import replace
from pathlib import Path

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.embedding_config import BlockConfig, DumpConfig, EmbedderConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.embedding.inputs import find_inputs, open_corpus


def dump_embeddings(
    config: DumpConfig,
    embedder_config: EmbedderConfig,
    block_config: BlockConfig,
    parallel: ParallelConfig,
    tokenizer: TokenizerConfig,
    overrides: ModelOverrides,
) -> None:
    """Embed `config.input` into `config.output`, keeping the blocks that are already complete.

    Args:
        config: The input files and the output directory.
        embedder_config: The model and its embedding settings.
        block_config: The storage settings.
        parallel: The parallel layout and the device.
        tokenizer: The tokenizer for a checkpoint that stores none.
        overrides: Model settings that a Megatron-LM checkpoint does not store.
    """
    inputs = find_inputs(config)
    # Importing torch takes seconds, so validate the input before the import.
    import torch

    from megatron_ext.embedding.disk import DiskDataParallelBertEmbedder
    from megatron_ext.embedding.embedder import BertEmbedder

    # On a CPU, the tokenizer uses torch's thread count. With a GPU, the tokenizer requires every
    # core, even though torchrun sets OMP_NUM_THREADS=1.
    if parallel.device == "cpu" or not torch.cuda.is_available():
        os.environ.setdefault("RAYON_NUM_THREADS", str(torch.get_num_threads()))
    embedder = BertEmbedder(embedder_config, parallel, tokenizer, overrides)
    corpus = open_corpus(inputs, config, embedder.encoder.tokenizer)
    disk_embedder = DiskDataParallelBertEmbedder(embedder, block_config)
    # The output path is left out, so that a moved directory is up to date.
    absolute_paths = tuple(path.absolute() for path in config.input)
    stored_config = serialize_config(replace(config, input=absolute_paths, output=Path()))
    disk_embedder.embed_corpus(
        config.output.name or "Embedding", config.output, corpus, stored_config
    )
