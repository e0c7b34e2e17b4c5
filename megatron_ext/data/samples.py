"""The dataset interface of the training loop."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# Maps field names to arrays and scalars. Only the task's `get_batch` interprets the fields.
Sample = Mapping[str, Any]


class Samples(Protocol):
    """An infinite, shuffled stream in which sample i depends only on the seed and i."""

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the exact token count of each sample.

        This method must be fast, since every rank calls it for the entire global batch.
        """
        ...

    def take(self, indices: NDArray[np.int64]) -> Sequence[Sample]:
        """Return the samples at `indices`, which may be empty."""
        ...
