"""Reading images, texts and labels into micro-batches."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

from megatron_ext.data.readers.records import RecordReader
from megatron_ext.edge import open_sharded
from megatron_ext.edge.inputs.base import BatchLimits
from megatron_ext.edge.inputs.images import ImageReader
from megatron_ext.edge.inputs.preprocessing import ExactResize, Preprocessing, ShortestEdgeResize
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.shards import create_image

RESIZE_TO_16 = Preprocessing(shape=(3, 16, 16), resize=ExactResize(16, 16))
EXIF_ORIENTATION_TAG = 0x0112


def read_images(directory, labels=None, preprocessing=RESIZE_TO_16):
    reader = ImageReader(preprocessing, labels)
    items = reader.read_items(directory, (), None)
    (batch,) = reader.create_batches(items, BatchLimits(100, None, None))
    return batch


def save_png_files(directory, *relative_paths):
    for path in map(directory.joinpath, relative_paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        create_image(20, 20).save(path, "PNG")


@pytest.mark.parametrize(
    ("mode", "name", "orientation"),
    [
        ("RGB", "a.JPG", 6),
        ("RGB", "a.webp", 3),
        ("CMYK", "a.jpeg", 1),
        ("L", "a.png", 8),
        ("RGBA", "a.PNG", 1),
        ("LA", "a.png", 1),
        ("P", "a.gif", 1),
        ("1", "a.bmp", 1),
        ("RGB", "a.tiff", 6),
    ],
)
def test_decoded_pixels_match_transformers_load_image(mode, name, orientation, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    create_image(40, 25).convert(mode).save(tmp_path / name, exif=exif)
    expected = load_image(str(tmp_path / name)).resize((16, 16), Image.Resampling.BILINEAR)
    (pixels,) = read_images(tmp_path).tensors[0]
    assert np.array_equal(pixels.permute(1, 2, 0), expected)


def test_corrupt_exif_metadata_is_ignored(tmp_path):
    create_image(30, 30).save(tmp_path / "plain.png")
    create_image(30, 30).save(tmp_path / "corrupt.png", exif=b"Exif\0\0damaged!")
    assert torch.equal(*read_images(tmp_path).tensors[0])


def test_16_bit_greyscale_is_scaled_instead_of_clipped(tmp_path):
    image = create_image(30, 30).convert("L")
    image.save(tmp_path / "8.png")
    Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(tmp_path / "16.png")
    assert torch.equal(*read_images(tmp_path).tensors[0])


def test_directory_is_read_in_name_order_without_hidden_files_or_link_cycles(tmp_path, capsys):
    save_png_files(tmp_path, "b.png", "a/z.jpg", "a/deep/é 1.png", ".cache/x.png", "._b.png")
    (tmp_path / "notes.txt").write_text("not an image")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "c").symlink_to(tmp_path / "a/deep")
    assert read_images(tmp_path).files == ["a/deep/é 1.png", "a/z.jpg", "b.png", "c/é 1.png"]
    assert "1 file(s) that are not images" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("subdirectories", "expected_targets"),
    [
        (["Cat", "great_dane"], [2, 0]),
        (["0", "2"], [0, 2]),
        (["n01", "n05", "n09"], [0, 1, 2]),
        (["n01", "n09"], [None, None]),
        (["cat", "holiday"], [None, None]),
    ],
)
def test_subdirectory_names_determine_targets(subdirectories, expected_targets, tmp_path):
    save_png_files(tmp_path, *(f"{name}/1.png" for name in subdirectories))
    assert read_images(tmp_path, ["Great Dane", "fox", "cat, true cat"]).targets == expected_targets


@pytest.mark.parametrize(
    "defect", ["text", "truncated", "dangling link", "too large", "too large after resizing"]
)
def test_unreadable_image_error_names_the_file(defect, tmp_path):
    save_png_files(tmp_path, "good.png")
    path = tmp_path / "bad.png"
    if defect == "dangling link":
        path.symlink_to(tmp_path / "missing")
    elif defect == "text":
        path.write_bytes(b"<html>")
    elif defect == "truncated":
        path.write_bytes((tmp_path / "good.png").read_bytes()[:99])
    else:
        Image.new("1", (9440, 9440) if defect == "too large" else (1, 9000)).save(path)
    preprocessing = Preprocessing(
        shape=(3, 224, 224), resize=ShortestEdgeResize(256), crop_size=(224, 224)
    )
    with pytest.raises(UserError, match=r"bad\.png") as caught:
        read_images(tmp_path, None, preprocessing)
    assert ("exceed the limit" in str(caught.value)) == defect.startswith("too large")


def test_empty_or_missing_image_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match="contains no images"):
        read_images(tmp_path)
    with pytest.raises(UserError, match="does not exist"):
        read_images(tmp_path / "typo")


@pytest.fixture
def open_classifier(corpus, tmp_path):
    def save_and_open(*labels):
        id2label = dict(enumerate(labels))
        model = create_huggingface_model("BertForSequenceClassification", id2label=id2label)
        return open_sharded(save_huggingface_model(model, tmp_path, corpus))

    return save_and_open


def read_targets(model, path, **options):
    return [target for batch in model.read_batches(path, 2, **options) for target in batch.targets]


def test_labels_match_by_name_or_class_index(open_classifier, tmp_path, capsys):
    model = open_classifier("bad", "Good")
    path = tmp_path / "in.jsonl"
    rows = [{"text": "w1", "label": label} for label in ("good ", 0, 1.0, None, -1, "so-so")]
    path.write_text("".join(json.dumps(row) + "\n" for row in [*rows, {"text": ""}]))
    assert model.count_inputs(path) == 7
    assert read_targets(model, path) == [1, 0, 1, None, None, None, None]
    assert capsys.readouterr().out.count("1 record(s) have a label that the model does not") == 1
    with pytest.raises(UserError, match="line 6: the model has no label 'so-so'"):
        model.count_inputs(path, label_key="label")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.tsv", "text\tlabel\nw1\ta\nw2\n"),
        ("in.json", '[{"text": "w1", "label": "a"}, {"text": "w2"}]'),
    ],
)
def test_missing_label_is_an_error_only_with_label_key(
    open_classifier, tmp_path, capsys, name, content
):
    model = open_classifier("a", "b")
    path = tmp_path / name
    path.write_text(content)
    assert model.count_inputs(path) == 2
    assert read_targets(model, path) == [None, None]
    assert capsys.readouterr().out.count("Accuracy is not computed") == 1
    with pytest.raises(UserError, match="line"):
        model.count_inputs(path, label_key="label")


def test_numeric_label_names_are_not_treated_as_class_indices(open_classifier, tmp_path):
    model = open_classifier("1", "2", "3")
    path = tmp_path / "in.tsv"
    path.write_text("1\tw1\n3\tw2\n")
    assert read_targets(model, path, text_keys=["2"], label_key="1") == [0, 2]
    assert read_targets(model, path, text_keys=["2"]) == [None, None]
    path.write_text("0\tw1\n")
    with pytest.raises(UserError, match="line 1"):
        model.count_inputs(path, ["2"], "1")


def test_text_file_keeps_blank_lines_and_does_not_parse_special_tokens(open_classifier, tmp_path):
    model = open_classifier("a", "b")
    path = tmp_path / "in.txt"
    path.write_text("w1 w2\n\n[SEP]\n")
    (batch,) = model.read_batches(path)
    token_ids, _, lengths = batch.tensors
    assert lengths.tolist() == [4, 2, 5]
    assert batch.targets == [None] * 3
    assert (token_ids == model.source.tokenizer.sep_id).sum() == 3


@pytest.mark.parametrize(("last_line", "expected_read_count"), [("w2,b", 2), ("w2", 3)])
def test_file_is_read_twice_and_again_only_after_a_missing_label(
    open_classifier, tmp_path, monkeypatch, last_line, expected_read_count
):
    model = open_classifier("a", "b")
    path = tmp_path / "in.csv"
    line_numbers = []
    read_unparsed_rows = RecordReader.iterate_raw_rows

    def record_line_numbers(reader):
        for line_number, row in read_unparsed_rows(reader):
            line_numbers.append(line_number)
            yield line_number, row

    monkeypatch.setattr(RecordReader, "iterate_raw_rows", record_line_numbers)
    path.write_text("text,label\n" + "w1,a\n" * 8 + f"{last_line}\n")
    assert model.count_inputs(path) == len(read_targets(model, path)) == 9
    assert line_numbers.count(5) == expected_read_count
    path.write_text("text,label\nw1,b\n")
    assert read_targets(model, path) == [1]


@pytest.mark.parametrize("line", ['{"label": "a"}', '{"text": "w1", "label"', '{"text": []}'])
def test_malformed_text_after_labelled_records_is_rejected(open_classifier, tmp_path, capsys, line):
    model = open_classifier("a", "b")
    path = tmp_path / "in.jsonl"
    path.write_text('{"text": "w1", "label": "a"}\n' * 2 + line)
    with pytest.raises(UserError, match="line 3"):
        model.count_inputs(path)
    assert "Accuracy is not computed" not in capsys.readouterr().out


def test_batched_tokenization_matches_individual_tokenization(open_classifier):
    model = open_classifier("a", "b")
    rng = random.Random(0)
    texts = [" ".join(f"w{n}" for n in rng.sample(range(80), rng.randrange(30))) for _ in range(99)]
    items = [rng.choice([text, text, (text, "w3")]) for text in texts]
    single_batches = list(model.batches(items, 1, seq_length=20))
    for size, max_tokens in (7, None), (50, 64), (50, 9):
        remaining = iter(single_batches)
        for batch in model.batches(items, size, seq_length=20, max_tokens=max_tokens):
            expected = [next(remaining) for _ in range(batch.size)]
            assert batch.truncated_count == sum(single.truncated_count for single in expected)
            for index, tensor in enumerate(batch.tensors):
                assert torch.equal(tensor, torch.cat([one.tensors[index] for one in expected]))
        assert not list(remaining)


def test_read_ahead_of_long_texts_is_bounded(open_classifier):
    model = open_classifier("a", "b")
    read_counter = itertools.count()
    batch = next(model.batches(("w1 " * 1000 for _ in read_counter), 256, max_tokens=100))
    assert next(read_counter) <= batch.size + 2
