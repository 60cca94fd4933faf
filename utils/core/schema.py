"""Serialization of records through an explicit table of stored keys, so that renaming a field cannot change a file."""

from collections.abc import Callable, Mapping
from typing import Any


class Schema[Record]:
    """Converts a dataclass or NamedTuple to and from the dictionary that a file stores.

    Values are neither copied nor converted: the caller handles nested records, tuples and arrays.

    Args:
        record_type: The class, which takes its fields as keyword arguments.
        stored_keys: The stored key of every serialized field, by field name, in the order of the stored dictionary.
    """

    def __init__(self, record_type: Callable[..., Record], stored_keys: Mapping[str, str]) -> None:
        self._record_type = record_type
        self.stored_keys = stored_keys
        self._field_names = {key: field_name for field_name, key in stored_keys.items()}

    def serialize(self, record: Record) -> dict[str, Any]:
        """Return the values of `record` by stored key, in the order of `stored_keys`."""
        return {key: getattr(record, field_name) for field_name, key in self.stored_keys.items()}

    def deserialize(self, stored: Mapping[str, Any]) -> Record:
        """Build a record from values by stored key. A field whose key is missing gets its default.

        Raises:
            TypeError: `stored` has an unknown key, or lacks the key of a field without a default.
        """
        if unknown_keys := stored.keys() - self._field_names.keys():
            raise TypeError(f"expected keys among {list(self._field_names)}, got {sorted(unknown_keys)}")
        return self._record_type(**{self._field_names[key]: value for key, value in stored.items()})
