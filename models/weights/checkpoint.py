"""Weight containers: torch's zip and legacy formats, and safetensors."""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import ModelError
from ..ops import Array
from . import pickles
from .pickles import PersistentId, PickleRecord

LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
MAX_PICKLE_BYTES = 64 << 20  # far above real models: the pickle holds the layers, but not their weights
MAX_COMPRESSION_RATIO = 20  # weights barely compress, and torch stores them uncompressed
BFLOAT16 = "<u2"  # NumPy has no bfloat16, so the bits are read as uint16
TORCH_DTYPES = {
    "HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8", "BFloat16Storage": BFLOAT16,
    "LongStorage": "<i8", "IntStorage": "<i4", "ShortStorage": "<i2", "CharStorage": "i1",
    "ByteStorage": "u1", "BoolStorage": "?",
}  # fmt: skip
SAFETENSORS_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": BFLOAT16, "I64": "<i8"}


class StoredTensor(NamedTuple):
    """A lazily read tensor. A run with a cached compiled network never reads it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_bytes: Callable[[], bytes | memoryview]
    offset: int = 0  # in elements, like `strides`
    strides: tuple[int, ...] | None = None

    def to_array(self) -> Array:
        """Read the values as float32. Raises ModelError if any is NaN or infinite."""
        item_size = self.dtype.itemsize
        strides = self.strides and tuple(stride * item_size for stride in self.strides)
        values: Array = np.ndarray(self.shape, self.dtype, self.read_bytes(), self.offset * item_size, strides)
        if self.dtype == BFLOAT16:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        values = values.astype(np.float32, order="C")
        if not np.isfinite(values).all():
            raise ModelError("the weights contain NaN or infinity, as after diverged training")
        return values


class Checkpoint:
    """A file from `torch.save`, parsed without executing code. `root` is its object tree."""

    def __init__(self, data: bytes) -> None:
        self._storages: dict[str, Callable[[], bytes | memoryview]] = {}
        self._remaining_elements = len(data) * MAX_COMPRESSION_RATIO // 8
        self.is_torchscript = False
        self.side_effects: list[PickleRecord] = []  # see `pickles.load_pickle`
        if data.startswith(b"PK"):
            self.root = self._read_zip(data)
        elif LEGACY_MAGIC in data[:32]:
            self.root = self._read_legacy(data)
        else:
            validate_weights_content(data)
            raise ModelError("the file is not a PyTorch checkpoint")

    def read_storage(self, reference: PersistentId) -> bytes | memoryview:
        return self._storages[reference.key[2]]()

    def get_tensor(self, record: Any) -> StoredTensor:
        if isinstance(record, PickleRecord) and record.type_name == "torch._utils._rebuild_parameter":
            record = record.args[0]
        if not is_tensor(record):
            raise ModelError("the file is corrupt: a layer's weights are missing")
        reference, offset, shape, strides = record.args[:4]
        if len(shape) > 8 or not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
            raise ModelError("the file is corrupt: a tensor has an invalid shape, offset or strides")
        self._remaining_elements -= math.prod(shape)
        if self._remaining_elements < 0:
            raise ModelError("the checkpoint declares more weights than the file holds")
        dtype = np.dtype(TORCH_DTYPES[reference.key[1].name])
        return StoredTensor(tuple(shape), dtype, partial(self.read_storage, reference), offset, tuple(strides))

    def _read_zip(self, data: bytes) -> Any:
        try:
            archive = zipfile.ZipFile(io.BytesIO(data))
        except zipfile.BadZipFile as error:
            raise ModelError("the file is truncated or corrupt: copy or download it again") from error
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members:
            raise ModelError("the file is a zip archive, not a PyTorch checkpoint: unpack it first")
        uncompressed_bytes = sum(member.file_size for member in members.values())
        if members["data.pkl"].file_size > MAX_PICKLE_BYTES or uncompressed_bytes > MAX_COMPRESSION_RATIO * len(data):
            raise ModelError(
                f"the archive declares {uncompressed_bytes:,} uncompressed bytes, far more than weights need"
            )
        if "constants.pkl" in members:
            self.is_torchscript = True
            return None
        for name, member in members.items():
            self._storages[name.removeprefix("data/")] = partial(archive.read, member)
        return pickles.load_pickle(
            io.BytesIO(archive.read(members["data.pkl"])), _resolve_persistent_id, self.side_effects
        )

    def _read_legacy(self, data: bytes) -> Any:
        item_sizes = {}

        def resolve_and_record(key: Any) -> Any:
            value = _resolve_persistent_id(key)
            if isinstance(value, PersistentId):
                item_sizes[key[2]] = np.dtype(TORCH_DTYPES[key[1].name]).itemsize
            return value

        stream = io.BytesIO(data)
        # Three header pickles precede the object tree and the storage keys.
        *_, root, keys = (pickles.load_pickle(stream, resolve_and_record, self.side_effects) for _ in range(5))
        position = stream.tell()
        for key in keys:
            start = position + 8
            element_count = int.from_bytes(data[position:start], "little")
            position = start + element_count * item_sizes[key if isinstance(key, str) else ""]
            if position > len(data):
                raise ModelError(f"the file is truncated at {len(data):,} bytes: copy or download it again")
            self._storages[key] = memoryview(data)[start:position].toreadonly
        return root


def is_tensor(value: Any) -> bool:
    return isinstance(value, PickleRecord) and value.type_name.startswith("torch._utils._rebuild_")


def get_dict_entries(value: Any) -> dict[Any, Any]:
    """Return the entries of a pickled dict or OrderedDict, and an empty dict for any other value."""
    if isinstance(value, PickleRecord):
        return value.entries
    return value if isinstance(value, dict) else {}


def read_safetensors(data: bytes) -> dict[str, StoredTensor]:
    """Return the tensors of a safetensors file by name. Raises ModelError if `data` is truncated."""
    data_offset = 8 + int.from_bytes(data[:8], "little")
    if data_offset > len(data):
        validate_weights_content(data)
        raise ModelError("the file is truncated or is not in the safetensors format")
    header = json.loads(data[8:data_offset])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = (data_offset + offset for offset in entry["data_offsets"])
        if end > len(data):
            raise ModelError(f"the file is truncated at {len(data):,} bytes: copy or download it again")
        read_bytes = memoryview(data)[start:end].toreadonly
        tensors[name] = StoredTensor(tuple(entry["shape"]), np.dtype(SAFETENSORS_DTYPES[entry["dtype"]]), read_bytes)
    return tensors


def _resolve_persistent_id(key: Any) -> Any:
    """Torch's persistent id for a storage is ("storage", type, name, device, length)."""
    if key[0] == "module":  # the legacy format wraps each class with its source text
        return key[1]
    if not isinstance(key[2], str):
        raise TypeError
    return PersistentId(key[:5])


def validate_weights_content(data: bytes) -> None:
    """Raise ModelError if `data` is empty, a Git LFS pointer or an HTML page, as after a failed download or clone."""
    prefix = data[:512].lstrip().lower()
    if not data:
        raise ModelError("the file is empty")
    if prefix.startswith(b"version https://git-lfs"):
        raise ModelError("the file is a Git LFS pointer, not the weights: run `git lfs pull`")
    if b"<html" in prefix or b"<!doctype" in prefix or prefix.startswith(b"<?xml"):
        raise ModelError("the file is an HTML page, not weights: the download failed")


@dataclass
class ModelFile:
    """A weights file or directory whose content is read on demand, at most once."""

    path: Path

    def has_suffix(self, *suffixes: str) -> bool:
        """Whether the name ends with one of the lowercase `suffixes`, ignoring case."""
        return self.path.name.lower().endswith(suffixes)

    @cached_property
    def data(self) -> bytes:
        return self.path.read_bytes()

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of `data`, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Raises ModelError unless `torch.save` or TorchScript wrote the file."""
        return Checkpoint(self.data)

    @property
    def state_dict(self) -> dict[str, Any]:
        """The entries of the checkpoint's `model`, or else of its root."""
        root = get_dict_entries(self.checkpoint.root)
        return get_dict_entries(root.get("model")) or root
