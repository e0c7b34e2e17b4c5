"""An in-memory dataset as an infinite `Samples` stream, reshuffled in each epoch."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.samples import Sample
from megatron_ext.data.shuffling import mix_seeds, permute_index


def count_tokens(sample: Sample) -> int:
    """Return the number of encoder and decoder tokens in `sample`."""
    return len(sample["tokens"]) + len(sample.get("decoder_tokens", ()))


def fingerprint_samples(samples: Sequence[Sample]) -> str:
    """Return a hash of the samples' contents, to detect a file that changed under the same path.

    Checkpoints store the hash. The hash depends on the order and dtype of each sample's values,
    and not on their keys.
    """
    digest = hashlib.sha256()
    for sample in samples:
        for values in sample.values():
            array = np.asarray(values)
            # The bytes of an object array are addresses, which differ between processes.
            digest.update(
                repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
            )
    return digest.hexdigest()[:16]


class EpochSamples:
    """A `Samples` stream in which each epoch contains every sample once.

    Args:
        samples: The dataset.
        seed: Seeds a separate permutation for each epoch. None keeps the order of `samples`.
    """

    def __init__(self, samples: Sequence[Sample], seed: int | None = None) -> None:
        self._samples = samples
        self._seed = seed

    @property
    def is_shuffled(self) -> bool:
        return self._seed is not None

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.array([count_tokens(sample) for sample in self.take(indices)], np.int64)

    def take(self, indices: NDArray[np.int64]) -> list[Sample]:
        return [self._samples[self._get_dataset_index(index)] for index in indices.tolist()]

    def _get_dataset_index(self, stream_index: int) -> int:
        epoch, index = divmod(stream_index, len(self._samples))
        if self._seed is None:
            return index
        return permute_index(index, len(self._samples), mix_seeds(self._seed, epoch))
