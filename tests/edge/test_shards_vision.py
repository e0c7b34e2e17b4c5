"""Shards of ViT and DeiT, against `transformers` and its image processors."""

import json

import pytest
import torch
import transformers

from megatron_ext.edge import infer, open_sharded
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import randomize_weights
from tests.helpers.inference import read_rows, run_infer
from tests.helpers.shards import (
    assert_close,
    assert_every_partition_matches,
    assert_shards_hold_only_their_weights,
    run_shards,
    save_images,
)

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "image_size": 24,
    "patch_size": 8,
    "num_labels": 5,
}
CROPPED = {"size": 29, "crop_size": 24, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
CASES = {  # The class name, its config settings, and the settings of its image processor.
    "vit": ("ViTForImageClassification", {}, {"size": 24}),
    "vit-rectangular": (
        "ViTForImageClassification",
        {"image_size": [17, 24], "patch_size": [4, 8], "qkv_bias": False},
        {"size": {"height": 17, "width": 24}, "do_normalize": False},
    ),
    "vit-no-head": ("ViTModel", {}, {"size": 24}),
    "vit-no-pooler": ("ViTForMaskedImageModeling", {"encoder_stride": 8}, {"size": 24}),
    "deit": ("DeiTForImageClassification", {}, CROPPED | {"size": {"shortest_edge": 27}}),
    "deit-distilled": ("DeiTForImageClassificationWithTeacher", {}, CROPPED),
}


def save_vision_model(case, directory, **extra_settings):
    """Save the `transformers` model and image processor of `case`, and return them."""
    class_name, settings, processor_settings = CASES[case]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**SIZES | settings | extra_settings)
    reference = randomize_weights(model_class(config))
    family = "ViT" if class_name.startswith("ViT") else "DeiT"
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**processor_settings)
    reference.save_pretrained(directory)
    processor.save_pretrained(directory)
    return reference, processor


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_every_partition_matches_transformers(case, tmp_path):
    reference, processor = save_vision_model(case, tmp_path)
    pixels = processor(save_images(tmp_path / "images"), return_tensors="pt").pixel_values
    if case == "vit-no-pooler":
        expected = reference.vit(pixels).last_hidden_state[:, 0]
    else:
        expected = reference(pixels)["pooler_output" if case == "vit-no-head" else "logits"]
    model = open_sharded(tmp_path)
    assert (model.labels is None) == (case in ("vit-no-head", "vit-no-pooler"))
    (batch,) = model.read_batches(tmp_path / "images")
    assert_every_partition_matches(model, batch.tensors, expected)
    assert_close(run_shards(model, [pixels]), expected)
    assert_shards_hold_only_their_weights(model)


CENTER_CROP = {"do_center_crop": True, "crop_size": 24}
PROCESSOR_FILES = {
    "feature extractor": {
        "feature_extractor_type": "DeiTFeatureExtractor",
        "size": 31,
        "crop_size": 24,
    },
    "default_to_square": {"size": 24, "default_to_square": False, **CENTER_CROP},
    "longest_edge": {"size": {"shortest_edge": 36, "longest_edge": 44}, **CENTER_CROP},
    "do_pad": {"size": 24, "do_center_crop": True, "crop_size": 16, "do_pad": True, "pad_size": 24},
    "max_height": {"size": {"max_height": 24, "max_width": 24}, "do_pad": True, "pad_size": 24},
    "null do_normalize": {"size": 24, "do_normalize": None},
}


@pytest.mark.parametrize("name", PROCESSOR_FILES)
@pytest.mark.parametrize("file_name", ["preprocessor_config.json", "processor_config.json"])
@torch.no_grad()
def test_logits_follow_the_saved_image_processor(name, file_name, tmp_path):
    reference, _ = save_vision_model("vit", tmp_path)
    settings = PROCESSOR_FILES[name]
    content = {"image_processor": settings} if file_name == "processor_config.json" else settings
    (tmp_path / file_name).write_text(json.dumps(content))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    pixels = processor(save_images(tmp_path / "images"), return_tensors="pt").pixel_values
    model = open_sharded(tmp_path)
    (batch,) = model.read_batches(tmp_path / "images")
    assert_close(run_shards(model, batch.tensors, [3]), reference(pixels).logits)


def test_image_files_are_rejected_without_a_preprocessor_config(tmp_path):
    save_vision_model("vit", tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    save_images(tmp_path / "images")
    model = open_sharded(tmp_path)
    assert run_shards(model, model.create_random_input(2)).shape == (2, 5)
    with pytest.raises(UserError, match=r"preprocessor_config\.json"):
        list(model.read_batches(tmp_path / "images"))


@torch.no_grad()
def test_multi_label_rows_list_every_label_that_the_transformers_pipeline_scores_above_half(
    tmp_path, capsys
):
    reference, processor = save_vision_model(
        "vit", tmp_path, problem_type="multi_label_classification"
    )
    reference.classifier.bias[:3] = torch.tensor([30.0, -30.0, 20.0])
    reference.save_pretrained(tmp_path)
    images = save_images(tmp_path / "images" / "LABEL_0")
    classify = transformers.pipeline(
        "image-classification", reference, image_processor=processor, device="cpu"
    )
    expected = [
        sorted(entry["label"] for entry in scores if entry["score"] > 0.5)
        for scores in classify(images, top_k=5)
    ]
    assert all(2 <= len(labels) < 5 for labels in expected)
    run_infer(f"--load {tmp_path} --input {tmp_path / 'images'} --output {tmp_path / 'out.jsonl'}")
    rows = read_rows(tmp_path / "out.jsonl")
    assert [row["labels"] for row in rows] == expected
    assert list(rows[0]) == ["file", "labels", "probabilities", "logits"]
    assert "Accuracy" not in capsys.readouterr().out


def test_regression_with_several_outputs_reports_no_label(tmp_path):
    save_vision_model("vit", tmp_path, problem_type="regression")
    save_images(tmp_path / "images")
    rows = []
    infer(tmp_path, [tmp_path / "images" / "0.png"], rows.extend)
    assert [list(row) for row in rows] == [["file", "logits"]]


def test_unknown_problem_type_is_rejected(tmp_path):
    save_vision_model("vit", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"problem_type": "ranking"}))
    with pytest.raises(UserError, match="problem_type"):
        open_sharded(tmp_path)
