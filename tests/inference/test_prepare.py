"""`prepare_for_inference`, on models that are built directly."""

import pytest
import torch

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.inference import prepare_for_inference
from megatron_ext.models import BertModel
from megatron_ext.models.block import BlockInput
from megatron_ext.ops import matmul
from megatron_ext.ops.segments import Segments
from megatron_ext.utils.errors import UserError
from tests.helpers.runs import assert_tensors_match

SIZES = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 50}


def run_encoder(model):
    x = torch.randn(12, 64, generator=torch.Generator().manual_seed(0))
    inputs = BlockInput(Segments.from_lengths([5, 7]), torch.arange(12))
    return model.encoder(x, inputs, None)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return BertModel(ModelConfig(**SIZES, max_position_embeddings=16))


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-5), (True, 1e-2)])
def test_prepared_model_matches_original_and_can_be_prepared_again(model, int8, tolerance):
    expected = run_encoder(model)
    for _ in range(2):
        output = run_encoder(prepare_for_inference(model, int8=int8))
        assert_tensors_match(output, expected, tolerance)
        assert not output.requires_grad


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
def test_prepacked_encoder_runs_while_generation_prepacks_other_weights(model, monkeypatch):
    expected = run_encoder(model)
    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    prepare_for_inference(model)
    assert model.encoder.blocks["0"].qkv.weight.is_mkldnn
    with matmul.use_prepacked_weights([model.words.weight.data]):
        assert_tensors_match(run_encoder(model), expected, 1e-5)


def test_int8_accepts_a_stage_without_blocks_and_rejects_other_models(model):
    stage = prepare_for_inference(BertModel(model.config, layers=range(0)), int8=True)
    assert not stage.training
    with pytest.raises(UserError, match="--int8 applies only to transformer"):
        prepare_for_inference(torch.nn.Conv2d(3, 3, 1), int8=True)
