"""Serialization through a table of stored keys."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from utils.core.schema import Schema

STORED_KEYS = {"error_count": "failed", "frame_count": "frames"}


@dataclass
class DataclassRecord:
    frame_count: int
    error_count: int = 0


class TupleRecord(NamedTuple):
    frame_count: int
    error_count: int = 0


@pytest.mark.parametrize("record_type", [DataclassRecord, TupleRecord])
def test_round_trip_uses_stored_keys_in_table_order(record_type):
    schema = Schema(record_type, STORED_KEYS)
    stored = schema.serialize(record_type(5, 2))
    assert list(stored.items()) == [("failed", 2), ("frames", 5)]
    assert schema.deserialize(stored) == record_type(5, 2)


def test_missing_key_gets_field_default():
    assert Schema(TupleRecord, STORED_KEYS).deserialize({"frames": 5}) == TupleRecord(5, 0)


@pytest.mark.parametrize("stored", [{"failed": 1}, {"frames": 5, "error_count": 1}])
def test_missing_required_key_or_unknown_key_raises_type_error(stored):
    with pytest.raises(TypeError, match=r"frame_count|error_count"):
        Schema(TupleRecord, STORED_KEYS).deserialize(stored)
