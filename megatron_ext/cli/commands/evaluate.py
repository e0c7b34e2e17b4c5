"""Compute a fine-tuned model's validation metrics on a record file, without training."""

from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.finetune_config import EvaluateConfig, EvaluationOverrides, PredictorConfig
from megatron_ext.base.load_config import LAYOUT_FLAGS
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.launchers import translate_launcher_environment


def run(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext evaluate", __doc__)
    parser.add_config("data", EvaluateConfig)
    parser.add_config("model", PredictorConfig)
    parser.add_config("task settings (default: as in training)", EvaluationOverrides)
    parser.add_config("parallel", ParallelConfig, *LAYOUT_FLAGS)
    arguments = vars(parser.parse_args(argv))
    evaluate_config = build_config(EvaluateConfig, arguments)
    predictor_config = build_config(PredictorConfig, arguments)
    parallel_config = build_config(ParallelConfig, arguments)
    task_settings = build_config(EvaluationOverrides, arguments).get_overrides()
    translate_launcher_environment()
    from megatron_ext.tasks.predictor import evaluate_checkpoint

    evaluate_checkpoint(evaluate_config, predictor_config, task_settings, parallel_config)
