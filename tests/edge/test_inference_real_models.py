"""Published models on three ranks, partitioned inside blocks, against their own libraries."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.helpers.inference import assert_column_matches, launch_infer, read_rows
from tests.helpers.shards import save_images


def infer_on_three_ranks(model_name, input_path, partition):
    output_path = input_path.with_name("out.jsonl")
    flags = f"--input {input_path} --output {output_path} --partition {partition}"
    launch_infer(3, f"--load {model_name}", {0: f"{flags} --micro-batch-size 2"})
    return read_rows(output_path)


@torch.no_grad()
def test_bert_base_matches_transformers(tmp_path):
    from transformers import AutoTokenizer, BertModel

    name = "google-bert/bert-base-uncased"
    texts = ["Yes.", "Three small machines serve a model that is too slow for one.", "It works!"]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    rows = infer_on_three_ranks(name, tmp_path / "texts.txt", "1,13,14,31,32,48")
    expected = BertModel.from_pretrained(name)(**inputs).pooler_output
    assert_column_matches(rows, "embedding", expected)


@torch.no_grad()
def test_vit_base_matches_transformers(tmp_path):
    from transformers import ViTForImageClassification, ViTImageProcessorPil

    name = "google/vit-base-patch16-224"
    images = save_images(tmp_path / "images")
    model = ViTForImageClassification.from_pretrained(name)
    logits = model(**ViTImageProcessorPil.from_pretrained(name)(images, return_tensors="pt")).logits
    rows = infer_on_three_ranks(name, tmp_path / "images", "1,15,16,33,34,48")
    assert_column_matches(rows, "logits", logits)
    assert rows[0]["label"] == model.config.id2label[int(logits[0].argmax())]


@torch.no_grad()
def test_resnet_18_matches_torchvision_with_explicit_and_automatic_partitions(tmp_path):
    import torchvision
    from torchvision.transforms import functional as transforms

    name = "timm/resnet18.a1_in1k"
    network = torchvision.models.resnet18().eval()
    network.load_state_dict(load_file(hf_hub_download(name, "model.safetensors")))
    resized_images = [
        transforms.to_tensor(transforms.resize(image, 235, transforms.InterpolationMode.BICUBIC))
        for image in save_images(tmp_path / "images")
    ]
    pixels = torch.stack([transforms.center_crop(image, 224) for image in resized_images])
    logits = network(transforms.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    rows = infer_on_three_ranks(name, tmp_path / "images", "1,7,8,13,14,21")
    assert_column_matches(rows, "logits", logits)
    output_path = tmp_path / "automatic.jsonl"
    launch_infer(3, f"--load {name} --input {tmp_path / 'images'} --output {output_path}")
    assert_column_matches(read_rows(output_path), "logits", logits)
