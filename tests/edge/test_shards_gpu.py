"""Each kind of shard on a GPU, against the same shard on the CPU."""

import pytest
import torch

from megatron_ext.edge import open_sharded
from tests.edge.test_shards_text import TEXTS, save_and_open_model
from tests.edge.test_shards_vision import save_vision_model
from tests.helpers import gpus
from tests.helpers.runs import assert_tensors_match
from tests.helpers.shards import run_shards

pytestmark = [*gpus.MARKS, pytest.mark.gpu_smoke]


def assert_gpu_matches_cpu(model, tensors, precision="", device="cuda"):
    output = run_shards(model, tensors, [2, 3, 4], device=device, dtype=gpus.DTYPES[precision])
    assert output.is_cuda
    assert output.dtype == torch.float32
    assert_tensors_match(output, run_shards(model, tensors), gpus.TOLERANCES[precision])


def create_text_model_and_input(case, directory, corpus):
    _, model = save_and_open_model(case, directory, corpus)
    (batch,) = model.batches(TEXTS)
    return model, batch.tensors


@gpus.parametrize_precision
@pytest.mark.parametrize("case", ["bert-classifier", "megatron", "modernbert"])
def test_text_encoder_matches_cpu(case, precision, corpus, tmp_path):
    assert_gpu_matches_cpu(*create_text_model_and_input(case, tmp_path, corpus), precision)


@gpus.parametrize_precision
@pytest.mark.parametrize("case", ["vit-rectangular", "deit-distilled"])
def test_vision_transformer_matches_cpu(case, precision, tmp_path):
    save_vision_model(case, tmp_path)
    model = open_sharded(tmp_path)
    assert_gpu_matches_cpu(model, model.create_random_input(3), precision)


@gpus.parametrize_precision
@pytest.mark.parametrize("architecture", ["resnet18", "alexnet"])
def test_convolutional_network_matches_cpu(architecture, precision, tmp_path):
    """In fp32, this fails if cuDNN keeps its default of TF32."""
    # A local import, so that the other tests do not require torchvision.
    from tests.edge.test_shards_convnets import create_random_network

    torch.save(create_random_network(architecture).state_dict(), tmp_path / "weights.pt")
    model = open_sharded(f"torchvision/{architecture}", tmp_path / "weights.pt")
    assert_gpu_matches_cpu(model, [torch.randn(2, 3, 70, 64) * 3], precision)


@gpus.needs_two_gpus
def test_shard_on_non_current_gpu_matches_cpu(corpus, tmp_path):
    model, tensors = create_text_model_and_input("bert-classifier", tmp_path, corpus)
    assert_gpu_matches_cpu(model, tensors, device="cuda:1")
