"""The fingerprint by which a resumed job recognizes its model."""

from megatron_ext.checkpoint.lazy_tensor import fingerprint_weights
from megatron_ext.checkpoint.source import ModelSource
from megatron_ext.utils.storage import compute_digest, fingerprint_model_files


def fingerprint_model(source: ModelSource) -> str:
    """Hash the files, architecture, tokenizer and the first rows of each weight of `source`."""
    return compute_digest(
        fingerprint_model_files(source.name),
        source.architecture,
        source.tokenizer.encoding_fingerprint,
        fingerprint_weights(source.weights),
    )
