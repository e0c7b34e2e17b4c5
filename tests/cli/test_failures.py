"""Error reporting when one rank of a multi-rank job fails."""

import os

import pytest
import torch.distributed as dist

from megatron_ext.cli.failures import report_failures
from tests.helpers.ranks import launch_ranks

TIMEOUT_MESSAGES = [
    "Operation timed out after 600000 ms",
    "NCCL operation timed out",
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, "
    "NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.",
]


def fail_on_rank_zero(message):
    with report_failures():
        if os.environ["RANK"] == "0":
            raise dist.DistBackendError(message)


@pytest.mark.parametrize("message", [*TIMEOUT_MESSAGES, "NCCL error: unhandled cuda error"])
def test_only_nccl_timeouts_name_the_timeout_flag(message):
    outcome = launch_ranks(2, fail_on_rank_zero, message)
    assert outcome.exit_codes[0] == 1
    assert ("Traceback" in outcome.output) == (message not in TIMEOUT_MESSAGES)
    assert message.rstrip(".") in outcome.output
    assert ("--distributed-timeout-minutes" in outcome.output) == (message in TIMEOUT_MESSAGES)
