"""The keys of `checkpoint.json` are fixed, format 1 is migrated, and later formats are rejected."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from megatron_ext.base.model_config import LowRankProjection, ModelConfig
from megatron_ext.checkpoint import Architecture, open_model, schema
from megatron_ext.checkpoint.architecture import SplitMarker, TaskRecord
from megatron_ext.checkpoint.export import export_native
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import assert_identical, read_stored_weights

FORMAT_1_CLASSIFIER = Path(__file__).parents[1] / "golden/files/classifier/iter_0000004"
TASK = TaskRecord("tagging", {"text_keys": ["words"], "threshold": 0.5})


def read_manifest(checkpoint):
    return json.loads((checkpoint / "checkpoint.json").read_text())


def copy_with_manifest(checkpoint, destination, manifest):
    """Copy `checkpoint`, replacing its manifest with `manifest` and a matching digest."""
    shutil.copytree(checkpoint, destination)
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    (destination / "checkpoint.json").write_text(json.dumps(content | {"sha256": digest}))
    return destination


@pytest.fixture(scope="module")
def format_2_checkpoint(tmp_path_factory):
    source = open_model(FORMAT_1_CLASSIFIER)
    architecture = dataclasses.replace(source.architecture, task=TASK)
    directory = tmp_path_factory.mktemp("format_2")
    export_native(dataclasses.replace(source, architecture=architecture), directory)
    return directory / "iter_0000000"


def test_every_model_config_field_has_one_stored_key():
    field_names = [field.name for field in dataclasses.fields(ModelConfig)]
    assert sorted(schema.MODEL_CONFIG_KEYS.values()) == sorted(field_names)


def test_field_without_a_stored_key_cannot_be_saved():
    with pytest.raises(TypeError, match="no stored key for version"):
        schema.encode_record({"name": "a", "settings": {}, "version": 1}, schema.TASK_KEYS)


def test_format_2_keeps_every_key_of_format_1(format_2_checkpoint):
    old = read_manifest(FORMAT_1_CLASSIFIER)
    new = read_manifest(format_2_checkpoint)
    assert (old["format"], new["format"]) == (1, 2)
    assert new.keys() == old.keys()
    assert new["pieces"][0].keys() == old["pieces"][0].keys()
    assert new["architecture"].keys() == old["architecture"].keys() | {"task"}
    assert new["architecture"]["task"] == {"name": "tagging", "settings": TASK.settings}
    assert old["architecture"]["config"].items() <= new["architecture"]["config"].items()
    # The migration must supply every key, or a changed Python default would alter old models.
    migrated = schema.migrate_manifest(old, 1)
    assert migrated["architecture"]["config"] == new["architecture"]["config"]


def test_format_2_round_trips_the_task_and_the_weights(format_2_checkpoint):
    old = open_model(FORMAT_1_CLASSIFIER).architecture
    assert old.task is None
    assert open_model(format_2_checkpoint).architecture == dataclasses.replace(old, task=TASK)
    assert_identical(
        read_stored_weights(format_2_checkpoint), read_stored_weights(FORMAT_1_CLASSIFIER)
    )


def test_earliest_format_1_manifest_migrates_to_every_model_key():
    manifest = read_manifest(Path(__file__).with_name("format_1") / "iter_0000005")
    config = schema.migrate_manifest(manifest, 1)["architecture"]["config"]
    assert config.keys() == schema.MODEL_CONFIG_KEYS.keys()


def test_split_records_are_stored_as_lists():
    config = open_model(FORMAT_1_CLASSIFIER).config
    config = dataclasses.replace(config, cut=LowRankProjection(method="svd", layer=1, rank=4))
    architecture = Architecture("classifier", config, half=SplitMarker(layer=1, pairing="ab"))
    record = json.loads(json.dumps(architecture.to_json()))
    assert (record["half"], record["config"]["cut"]) == ([1, "ab"], ["svd", 1, 4])
    assert Architecture.from_json(record) == architecture


@pytest.mark.parametrize(
    ("stored_values", "expected_head"),
    [({}, "bert"), ({"position_offset": 2}, "roberta"), ({"skip_first_norm": True}, "modernbert")],
)
def test_format_1_head_type_is_derived(stored_values, expected_head, tmp_path):
    manifest = read_manifest(FORMAT_1_CLASSIFIER)
    manifest["architecture"]["config"] |= stored_values
    checkpoint = copy_with_manifest(FORMAT_1_CLASSIFIER, tmp_path / "copy", manifest)
    assert open_model(checkpoint).config.classifier_head == expected_head


def test_format_2_checkpoint_without_a_problem_type_is_single_label(format_2_checkpoint, tmp_path):
    manifest = read_manifest(format_2_checkpoint)
    for key in ("problem_type", "token_head_dropout", "span_head_dropout"):
        del manifest["architecture"]["config"][key]
    checkpoint = copy_with_manifest(format_2_checkpoint, tmp_path / "copy", manifest)
    assert open_model(checkpoint).config == open_model(format_2_checkpoint).config


def test_format_2_checkpoint_without_the_later_keys_is_unchanged(format_2_checkpoint, tmp_path):
    manifest = read_manifest(format_2_checkpoint)
    for key in schema._ADDED_MODEL_VALUES:
        del manifest["architecture"]["config"][key]
    checkpoint = copy_with_manifest(format_2_checkpoint, tmp_path / "copy", manifest)
    config = open_model(checkpoint).config
    assert config == open_model(format_2_checkpoint).config
    for field in dataclasses.fields(config):
        if field.name in schema._ADDED_MODEL_VALUES:
            assert getattr(config, field.name) == field.default


def test_format_2_head_type_is_read(format_2_checkpoint, tmp_path):
    manifest = read_manifest(format_2_checkpoint)
    manifest["architecture"]["config"]["classifier_head"] = "roberta"
    checkpoint = copy_with_manifest(format_2_checkpoint, tmp_path / "copy", manifest)
    assert open_model(checkpoint).config.classifier_head == "roberta"


def test_unknown_key_is_named_and_suggests_an_upgrade(format_2_checkpoint, tmp_path):
    manifest = read_manifest(format_2_checkpoint)
    manifest["architecture"]["config"]["num_experts"] = 8
    checkpoint = copy_with_manifest(format_2_checkpoint, tmp_path / "copy", manifest)
    with pytest.raises(UserError, match=r"unknown key num_experts\. Upgrade"):
        open_model(checkpoint)


def test_later_format_suggests_an_upgrade(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"has format 3, .* formats 1 to 2\. Upgrade"):
        open_model(tmp_path)
