"""Covers every pair of parallel features, resuming each layout from another's checkpoint."""

import itertools

from tests.helpers.runs import Run, assert_logs_match, assert_runs_match, run_pretraining_job

SEQUENCE = "--sequence-parallel"
INTERLEAVED = "--num-layers-per-virtual-pipeline-stage 1"
OPTIMIZER = "--use-distributed-optimizer"
FSDP = "--use-torch-fsdp2"
FULL = "--recompute-granularity full"
SELECTIVE = "--recompute-granularity selective"
TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"

# Each feature requires one parallel dimension, so each axis combines a size and its feature.
TENSOR = ["", TENSOR_2, f"{TENSOR_2} {SEQUENCE}"]
PIPELINE = ["", PIPELINE_2, f"{PIPELINE_2} {INTERLEAVED}"]
DATA = [None, "", OPTIMIZER, FSDP]  # None is one data rank
RECOMPUTE = ["", FULL, SELECTIVE]
LAYOUTS = [
    (TENSOR[t], PIPELINE[p], DATA[d], RECOMPUTE[r])
    for t, p, d, r in [
        *[(0, 1, 0, 2), (1, 2, 0, 0), (2, 0, 0, 1)],
        *[(0, 2, 1, 1), (1, 0, 1, 2), (2, 1, 1, 0)],
        *[(0, 0, 2, 0), (1, 1, 2, 1), (2, 2, 2, 2)],
        *[(0, 1, 3, 1), (1, 0, 3, 2), (2, 2, 3, 0)],
    ]
]


def train_in_layout(layout, corpus, flags):
    tensor, pipeline, data, _ = layout
    world_size = 2 ** (bool(tensor) + bool(pipeline) + (data is not None))
    return run_pretraining_job(world_size, corpus, " ".join([*filter(None, layout), flags]))


def test_layouts_cover_every_feature_pair():
    axes = [TENSOR, PIPELINE, DATA, RECOMPUTE]
    for a, b in itertools.combinations(range(len(axes)), 2):
        assert {(row[a], row[b]) for row in LAYOUTS} == set(itertools.product(axes[a], axes[b]))


def test_run_resumed_in_every_layout_matches_one_process(corpus, one_process, tmp_path):
    rows = []
    duration_flags = f"--train-iters {2 * len(LAYOUTS)} --eval-interval 1000"
    expected = one_process(duration_flags)
    for layout in LAYOUTS:
        run = train_in_layout(
            layout,
            corpus,
            f"{duration_flags} --exit-interval 2 --save {tmp_path} --load {tmp_path}",
        )
        rows += run.rows
        assert_logs_match(rows, expected.rows[: len(rows)])
    assert_runs_match(Run(rows, run.weights, ""), expected)


def test_ramp_up_matches_one_process(corpus, one_process):
    ramp_up_flags = "--rampup-batch-size 4 4 24 --global-batch-size 12 --train-samples 70"
    run = run_pretraining_job(8, corpus, f"{ramp_up_flags} {TENSOR_2} {PIPELINE_2}")
    assert run.column("consumed_samples") == [4, 8, 12, 20, 28, 40, 52, 64]
    assert_runs_match(run, one_process(ramp_up_flags))


def test_fp16_ranks_agree_on_the_scale_and_match_one_process(corpus, one_process):
    fp16 = f"--fp16 --initial-loss-scale {2**22} --loss-scale-window 3 --train-iters 12"
    run = run_pretraining_job(8, corpus, f"{fp16} {TENSOR_2} {PIPELINE_2}")
    expected = one_process(fp16)
    scales = run.column("loss_scale")
    assert scales[:3] == [2**22, 2**21, 2**20], "the second overflow starts the halving"
    assert any(after > before for before, after in itertools.pairwise(scales))
    assert_logs_match(run.rows, expected.rows, tolerance=1e-2)


def test_separate_training_and_validation_paths_are_used(corpus):
    _, prefix, *vocabulary = corpus.split()
    data_flags = f"--train-data-path {prefix} --valid-data-path {prefix} {' '.join(vocabulary)}"
    run = run_pretraining_job(2, data_flags, "--train-iters 1")
    assert "training: 120 document(s)" in run.output
    assert "validation: 120 document(s)" in run.output
    assert len(run.column("loss", "valid")) == 1
