"""A short fault campaign, with each kind of fault. `campaign.py` runs the full one."""

import pytest

from tests.faults.campaign import FAULTS, Campaign, Trial, plan_trials
from tests.faults.scenarios import SCENARIOS

TRIALS = [
    ("indexed", "kill"),
    ("bert", "bit flip"),
    ("bert", "NaN"),
    ("classifier", "signal"),
    ("evaluate", "NaN"),
    ("split", "kill"),
    ("generate", "full disk"),
    ("generate", "NaN"),
    ("infer", "truncation"),
    ("embeddings", "bit flip"),
    ("embeddings_data_parallel", "stall"),
    ("convert_huggingface", "kill"),
    ("convert_native", "full disk"),
]


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    return Campaign(tmp_path_factory.mktemp("campaign"))


@pytest.mark.parametrize(("name", "fault"), TRIALS)
def test_fault_loses_nothing(campaign, name, fault):
    trial = Trial(campaign, name, fault, seed=0)
    try:
        assert trial.run() in ("identical result", "step skipped")
    finally:
        print(*trial.log, sep="\n")


def test_full_campaign_covers_every_scenario_and_fault():
    names, faults = zip(*plan_trials(seed=0, count=200), strict=True)
    assert set(names) == set(SCENARIOS) and set(faults) == set(FAULTS)
