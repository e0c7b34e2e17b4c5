"""A custom head starts from a pretrained model, resumes, and is loaded or rejected by name."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from megatron_ext import pretrain
from megatron_ext.checkpoint import HEADS, open_model
from megatron_ext.models import BertModel
from megatron_ext.parallel import Stage
from megatron_ext.tasks import bert
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import (
    assert_identical,
    convert_checkpoint,
    create_huggingface_model,
    read_stored_weights,
    save_huggingface_model,
)
from tests.helpers.runs import get_error_message, get_weight_shards, run_pretraining_job

# The last two are also the names of built-in heads.
HEAD_NAMES = ["length_head", "classifier", "output"]


def create_custom_model(config, stage, head_name):
    model = BertModel(config, stage)
    if stage.is_last:
        model.add_module(head_name, nn.Linear(config.hidden_size, 3))
        model.register_buffer("class_weights", torch.tensor([1.0, 2.0, 3.0], device="cpu"), False)
    return model


def pretrain_with_head(argv, head_name):
    def provide_model(job, stage):
        return create_custom_model(job.model, stage, head_name)

    providers = (bert.dataset_provider, provide_model, bert.get_batch, bert.forward_step)
    return get_weight_shards(pretrain(*providers, argv=argv))


@pytest.fixture(scope="module")
def pretrained_directory(corpus, tmp_path_factory):
    model = create_huggingface_model("BertForPreTraining")
    return save_huggingface_model(model, tmp_path_factory.mktemp("pretrained"), corpus)


@pytest.fixture(scope="module")
def custom_runs(corpus, pretrained_directory, tmp_path_factory):
    """The directory and the result of a one-step run with each custom head."""
    runs = {}
    for head_name in HEAD_NAMES:
        directory = tmp_path_factory.mktemp(head_name)
        flags = f"--pretrained-checkpoint {pretrained_directory} --lr 0 --exit-interval 1"
        entry = partial(pretrain_with_head, head_name=head_name)
        runs[head_name] = (
            directory,
            run_pretraining_job(0, corpus, f"{flags} --save {directory}", entry),
        )
    return runs


@pytest.mark.parametrize("head_name", HEAD_NAMES)
def test_custom_head_starts_from_pretrained_model(head_name, custom_runs, pretrained_directory):
    _, run = custom_runs[head_name]
    assert f"has none: {head_name}." in run.output
    weights = dict(run.weights)
    assert weights.pop(f"{head_name}.weight").std() > 0
    assert not weights.pop(f"{head_name}.bias").any()
    assert_identical(weights, read_stored_weights(pretrained_directory))


def test_custom_head_is_dropped_from_pretrained_checkpoint(corpus, custom_runs):
    directory, _ = custom_runs["length_head"]
    run = run_pretraining_job(0, corpus, f"--pretrained-checkpoint {directory} --train-iters 1")
    assert f"Not used from {directory}/iter_0000001: length_head." in run.output


def test_resuming_requires_the_same_custom_head(corpus, custom_runs):
    directory, _ = custom_runs["length_head"]
    flags = f"--load {directory} --train-iters 2"
    run = run_pretraining_job(
        0, corpus, flags, partial(pretrain_with_head, head_name="length_head")
    )
    assert run.column("iteration") == [2]
    message = get_error_message(0, corpus, flags, partial(pretrain_with_head, head_name="other"))
    assert "differs in length_head, other" in message


@pytest.mark.parametrize("head_name", HEAD_NAMES)
def test_build_rejects_custom_head_by_name(head_name, custom_runs):
    source = open_model(custom_runs[head_name][0])
    with pytest.raises(UserError, match=rf"unused: {head_name}\.bias, {head_name}\.weight.*HEADS"):
        source.build()
    assert hasattr(source.build(without=[head_name]), "lm_head")
    encoder = source.build(without=HEADS)
    assert {name for name, _ in encoder.named_children()} == {"words", "embeddings", "encoder"}


@pytest.mark.parametrize("head_name", HEAD_NAMES)
def test_create_model_loads_every_weight_and_keeps_buffers(head_name, custom_runs):
    directory, run = custom_runs[head_name]
    source = open_model(directory)
    create_model = partial(create_custom_model, source.config, head_name=head_name)
    model = source.build(create_model=create_model)
    assert_identical(model.state_dict(), run.weights)
    assert model.class_weights.tolist() == [1, 2, 3]
    first, last = (source.build(Stage(index, 2), create_model=create_model) for index in (0, 1))
    assert not hasattr(first, head_name)
    assert_identical(first.state_dict() | last.state_dict(), run.weights)


def test_create_model_must_match_the_stored_weights(custom_runs):
    source = open_model(custom_runs["length_head"][0])
    with pytest.raises(UserError, match=r"missing: other\.bias.*unused: length_head\.bias"):
        source.build(create_model=partial(create_custom_model, source.config, head_name="other"))


@pytest.mark.parametrize("head_name", HEAD_NAMES)
def test_export_omits_custom_head_with_a_warning(
    head_name, custom_runs, pretrained_directory, tmp_path, capsys
):
    convert_checkpoint(custom_runs[head_name][0], tmp_path / "exported")
    assert f"iter_0000001: {head_name}." in capsys.readouterr().out
    assert_identical(
        read_stored_weights(tmp_path / "exported"), read_stored_weights(pretrained_directory)
    )


def test_unmapped_foreign_encoder_weight_is_not_a_head(corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertForPreTraining"), tmp_path, corpus)
    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {"bert.adapter.weight": torch.ones(2)}, path)
    with pytest.raises(UserError, match=r"unused: bert\.adapter\.weight"):
        open_model(tmp_path).build(without=HEADS)
    message = get_error_message(0, corpus, f"--pretrained-checkpoint {tmp_path}")
    assert "unused: bert.adapter.weight" in message


def test_foreign_head_is_dropped_from_pretrained_model(corpus, tmp_path):
    save_huggingface_model(create_huggingface_model("BertForQuestionAnswering"), tmp_path, corpus)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("ForQuestionAnswering", "ForSpanRanking"))
    run = run_pretraining_job(0, corpus, f"--pretrained-checkpoint {tmp_path} --train-iters 1")
    assert f"Not used from {tmp_path}: qa_outputs." in run.output
    with pytest.raises(UserError, match=r"unused: qa_outputs\.bias"):
        open_model(tmp_path).build()
