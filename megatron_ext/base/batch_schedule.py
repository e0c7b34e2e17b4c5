"""The syntax of --step-batch-size-schedule."""

import re
from decimal import Decimal
from functools import cache
from typing import NamedTuple

from megatron_ext.utils.errors import UserError

_MULTIPLIERS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_NUMBER = r"(\d+(?:\.\d+)?(?:E\d{1,2})?)([KMBT]?)"


class BatchSizeStage(NamedTuple):
    start_samples: int  # the stage applies to the steps that start at or after this sample count
    batch_size: int


@cache
def parse_batch_size_stages(schedule: str, seq_length: int) -> tuple[BatchSizeStage, ...]:
    """Parse "TOKENS:SIZE ..." into stages in ascending order, at `seq_length` tokens per sample."""
    argument = f"--step-batch-size-schedule {schedule!r}"
    stages = []
    for entry in schedule.replace(",", " ").split():
        match = re.fullmatch(f"{_NUMBER}:{_NUMBER}", entry.upper())
        if not match or (batch_size := _parse_number(*match.group(3, 4))) < 1:
            raise UserError(
                f"{argument} has the invalid entry {entry!r}. Write TOKENS:SIZE pairs with "
                "positive sizes, such as '0:256 1.5B:512'."
            )
        stages.append(BatchSizeStage(_parse_number(*match.group(1, 2)) // seq_length, batch_size))
    stages.sort()
    if not stages or stages[0].start_samples:
        raise UserError(f"{argument} lacks the initial batch size. Add an entry such as 0:256.")
    if len({stage.start_samples for stage in stages}) < len(stages):
        raise UserError(
            f"{argument} has two thresholds at the same sample. Thresholds count tokens, so they "
            f"must be at least --seq-length {seq_length} apart."
        )
    return tuple(stages)


def _parse_number(digits: str, suffix: str) -> int:
    return int(Decimal(digits) * _MULTIPLIERS[suffix])
