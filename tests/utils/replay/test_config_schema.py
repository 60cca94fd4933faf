"""The stored form of `ModelConfig`."""

import json
from dataclasses import fields, replace

from models.config import DETR_CONFIG, ModelConfig
from tests.helpers import ROOT
from utils.replay.config_schema import MODEL_CONFIG_KEYS, deserialize_model_config, serialize_model_config


def test_every_field_has_a_stored_key():
    assert set(MODEL_CONFIG_KEYS) == {field.name for field in fields(ModelConfig)}


def test_config_round_trips_through_json():
    expected = replace(DETR_CONFIG, class_names=["cat"], segment_names=["sky"], keypoint_shape=(17, 3))
    stored = json.loads(json.dumps(serialize_model_config(expected, ["cat"])))
    assert deserialize_model_config(stored, ModelConfig) == expected


def test_released_keys_keep_their_values_and_order():
    stored = json.loads((ROOT / "tests/formats/candidates-1/candidates/a867a7e8.json").read_bytes())["spec"]
    actual = json.loads(
        json.dumps(serialize_model_config(deserialize_model_config(stored, ModelConfig), stored["names"]))
    )
    assert [item for item in actual.items() if item[0] in stored] == list(stored.items())
