"""Inject seeded faults into every command that writes: `python -m tests.faults.campaign`.

A trial passes if the faulty run loses nothing and prints no traceback, and a rerun gives the
result of an uninterrupted run, bit for bit. Two other outcomes pass: a corrupt file is rejected
with one error, or a non-finite training step is skipped just as by --iterations-to-skip.
"""

import argparse
import json
import os
import random
import re
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from megatron_ext.checkpoint import open_model
from megatron_ext.utils.errors import UserError
from tests.faults.injection import Injection, run_command
from tests.faults.scenarios import LAST_ITERATION, SCENARIOS, hash_files, read_file, write_inputs
from tests.helpers.faults import flip_bit
from tests.helpers.ranks import configure_fork_server

FAULTS = ("kill", "signal", "full disk", "truncation", "bit flip", "NaN", "stall")
_EARLIER_OUTPUT = b"the output of an earlier job\n"
_STALL_FLAGS = " --distributed-timeout-minutes 0.1"


class Campaign:
    """Runs trials in `directory`, and each scenario's uninterrupted run when it is first needed."""

    def __init__(self, directory):
        self.directory = directory
        self._references = {}
        write_inputs(directory / "inputs")

    def get_reference(self, name):
        """Return the result of an uninterrupted run, and its event counts by rank."""
        if name not in self._references:
            scenario = SCENARIOS[name]
            workspace = self.create_workspace(scenario, f"{name}.reference")
            outcome = run_command(workspace, scenario.command, scenario.world_size)
            assert outcome.is_success, outcome.output
            result = scenario.read_result(workspace / "out")
            assert result
            self._references[name] = result, outcome.event_counts
        return self._references[name]

    def create_workspace(self, scenario, name):
        """Create a directory with copies of everything that `scenario` reads."""
        workspace = self.directory / name
        shutil.rmtree(workspace, ignore_errors=True)
        shutil.copytree(self.directory / "inputs", workspace / "inputs")
        for dependency in scenario.dependencies:
            self.get_reference(dependency)
            shutil.copytree(self.directory / f"{dependency}.reference/out", workspace / dependency)
        return workspace


def is_applicable(name, fault):
    """Return whether the scenario `name` can suffer `fault`."""
    scenario = SCENARIOS[name]
    if fault == "stall":
        return scenario.world_size > 1
    return fault != "NaN" or scenario.has_compute_events


def plan_trials(seed, count):
    """Return `count` pairs of a scenario and a fault. All pairs occur before any repeats."""
    pairs = [(name, fault) for name in SCENARIOS for fault in FAULTS if is_applicable(name, fault)]
    random.Random(seed).shuffle(pairs)
    return [pairs[index % len(pairs)] for index in range(count)]


class Trial:
    """One fault in one scenario. `log` has the details and the output of each run."""

    def __init__(self, campaign, name, fault, seed):
        self.log = []
        self._campaign = campaign
        self._scenario = SCENARIOS[name]
        self._fault = fault
        self._rng = random.Random(seed)
        self._expected, self._event_counts = campaign.get_reference(name)
        self._workspace = campaign.create_workspace(self._scenario, "trial")
        self._output_path = self._workspace / "out"
        self._earlier_result = None
        if self._scenario.read_result is read_file:
            self._earlier_result = _EARLIER_OUTPUT
            self._output_path.write_bytes(_EARLIER_OUTPUT)

    def run(self):
        """Return the name of the passing outcome, or raise `AssertionError`."""
        if self._fault in ("truncation", "bit flip"):
            input_paths = self._list_checksummed_inputs()
            if input_paths and self._rng.random() < 0.3:
                return self._run_with_corrupt_input(input_paths)
            return self._run_with_corrupt_output(input_paths)
        if self._fault == "NaN" and self._scenario.is_training:
            return self._run_with_non_finite_step()
        outcome = self._run_with_injection(_STALL_FLAGS if self._fault == "stall" else "")
        self._check_nothing_is_lost(outcome)
        return self._check_rerun()

    def _choose_injection(self, fault):
        rng = self._rng
        event_types = {"full disk": ["file"], "NaN": ["compute"]}.get(fault, ["file", "compute"])
        if not self._scenario.has_compute_events:
            event_types = ["file"]
        rank, event_type, count = rng.choice(
            [
                (rank, event_type, count)
                for rank, counts in sorted(self._event_counts.items())
                for event_type in event_types
                if (count := counts[event_type])
            ]
        )
        actions = {
            "kill": ["SIGKILL"],
            "signal": ["SIGTERM", "SIGINT", "SIGHUP"],
            "stall": ["SIGSTOP", "block"],
        }
        action = rng.choice(actions.get(fault, [fault]))
        return Injection(action, rank, event_type, rng.randrange(count), rng.choice([0, 64, 2000]))

    def _run_command(self, injection=None, flags=""):
        scenario = self._scenario
        outcome = run_command(
            self._workspace, scenario.command + flags, scenario.world_size, injection
        )
        self.log += [f"Run with {injection}: exit codes {outcome.exit_codes}", outcome.output]
        assert not outcome.is_timed_out, "the command hangs"
        assert "Traceback" not in outcome.output, "a traceback is printed"
        if any(outcome.exit_codes) and not (injection and self._is_signalled(injection)):
            assert len(re.findall("^error: ", outcome.output, re.M)) == 1, "expected one error"
        return outcome

    def _is_signalled(self, injection):
        return injection.action.startswith("SIG") and injection.action != "SIGSTOP"

    def _run_with_injection(self, flags):
        outcome = self._run_command(self._choose_injection(self._fault), flags)
        assert outcome.is_injected, "the fault was not injected"
        return outcome

    def _read_result(self):
        return self._scenario.read_result(self._output_path)

    def _check_nothing_is_lost(self, outcome):
        result = self._read_result()
        assert result in (self._earlier_result, self._expected), "the output is partial or wrong"
        if outcome.is_success and self._fault != "signal":  # Training saves and exits on a signal.
            assert result == self._expected, "the command succeeded without a result"
        for path in re.findall(r"Saved (\S*iter_\d+)", outcome.output):
            assert (self._workspace / path).is_dir(), f"{path} is lost"

    def _check_rerun(self):
        outcome = self._run_command()
        # A complete export is not overwritten.
        assert outcome.is_success or "is not empty" in outcome.output, "the rerun fails"
        assert self._read_result() == self._expected, "the rerun gives another result"
        return "identical result"

    def _run_with_non_finite_step(self):
        # A non-finite step advances the learning rate schedule, but --iterations-to-skip does not.
        flags = " --lr-decay-style constant --lr-warmup-iters 0"
        if not self._run_with_injection(flags).is_success:
            self._run_command(flags=flags)
        result = self._read_result()
        rows = map(json.loads, (self._workspace / "metrics.jsonl").read_text().splitlines())
        skipped_iterations = [row["iteration"] for row in rows if row.get("skipped_iterations")]
        if skipped_iterations:
            flags += f" --iterations-to-skip {skipped_iterations[0]}"
        self._campaign.create_workspace(self._scenario, "trial")
        self._run_command(flags=flags)
        assert result and result == self._read_result(), "the NaN has changed the result"
        return "step skipped" if skipped_iterations else "identical result"

    def _list_checksummed_inputs(self):
        return [
            path
            for name in self._scenario.dependencies
            if SCENARIOS[name].repairs_output
            for path in _list_files(self._workspace / name)
            if not path.parent.match("iter_*") or path.parent.match(f"iter_*{LAST_ITERATION}")
        ]

    def _corrupt_file(self, path):
        size = path.stat().st_size
        position = self._rng.randrange(8 * size)
        self.log.append(f"{self._fault} at bit {position} of {path}, which has {size} bytes")
        if self._fault == "truncation":
            os.truncate(path, position // 8)
        else:
            flip_bit(path, position)

    def _run_with_corrupt_input(self, paths):
        path = self._rng.choice(paths)
        content = path.read_bytes()
        self._corrupt_file(path)
        outcome = self._run_command()
        self._check_nothing_is_lost(outcome)
        path.write_bytes(content)
        return "identical result" if outcome.is_success else self._check_rerun()

    def _run_with_corrupt_output(self, input_paths):
        """Kill the command or let it finish, corrupt a file that it wrote, and rerun it."""
        existing_paths = set(_list_files(self._workspace))
        for _ in range(10):
            is_killed = self._rng.random() < 0.7 or not self._scenario.repairs_output
            injection = self._choose_injection("kill") if is_killed else None
            self._run_command(injection)
            paths = set(_list_files(self._workspace)) - existing_paths
            if not self._scenario.repairs_output:
                paths = {path for path in paths if ".partial" in str(path)}
            if paths:
                break
            if self._read_result() == self._expected:
                if self._scenario.repairs_output:
                    paths = {self._output_path}
                    break
                shutil.rmtree(self._output_path)
        else:
            return self._run_with_corrupt_input(input_paths)
        self._corrupt_file(self._rng.choice(sorted(paths)))
        files = hash_files(self._output_path.rglob("*.safetensors"), self._workspace)
        if not self._run_command().is_success:
            remaining = hash_files(self._output_path.rglob("*.safetensors"), self._workspace)
            assert set(files.values()) <= set(remaining.values()), "a checkpoint is lost"
            return "one clear error"
        if self._scenario.is_training and self._is_last_checkpoint_rejected():
            return "one clear error"
        assert self._read_result() == self._expected, "the rerun gives another result"
        return "identical result"

    def _is_last_checkpoint_rejected(self):
        """A finished run does not read its checkpoint, so the next reader must reject it."""
        try:
            for checkpoint in self._output_path.glob(f"iter_{LAST_ITERATION:07d}"):
                source = open_model(str(checkpoint))
                for tensor in [*source.weights.values(), *source.run.optimizer.values()]:
                    tensor.read()
        except UserError as error:
            self.log.append(f"Reading the last checkpoint: {error}")
            return True
        return False


def _list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file() and path.stat().st_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fault-count", type=int, default=200)
    parser.add_argument("--trials", type=int, nargs="+", help="Run only these trial numbers")
    options = parser.parse_args()
    configure_fork_server()
    tally = Counter()
    with tempfile.TemporaryDirectory() as directory:
        campaign = Campaign(Path(directory).resolve())
        for number, (name, fault) in enumerate(plan_trials(options.seed, options.fault_count)):
            if options.trials and number not in options.trials:
                continue
            trial = Trial(campaign, name, fault, f"{options.seed}-{number}")
            try:
                result = trial.run()
            except Exception:
                result = "FAILED"
                print(*trial.log, traceback.format_exc(), sep="\n", file=sys.stderr, flush=True)
            print(f"{number:3} {name:25} {fault:11} {result}", flush=True)
            tally[result] += 1
    print(", ".join(f"{result}: {count}" for result, count in tally.most_common()))
    sys.exit(tally["FAILED"] > 0)


if __name__ == "__main__":
    main()
