"""Pickles as inert data.

Nothing that a pickle names is imported or called: a name becomes a `PickleGlobal`, and a call becomes a
`PickleRecord` of what would have been called. `dump_pickle` writes such a tree back.
"""

import pickle
import pickletools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from ..errors import ModelError

MAX_OPCODES = 1_000_000  # YOLO11n takes 52,000; depth and optimizer state multiply that by a few

LITERAL_OPCODES = frozenset(
    ["BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"]
    + ["BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "NONE", "LONG4", "BINUNICODE8", "BINBYTES8"]
)
TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class PickleGlobal:
    """A class or function that the pickle references."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class PickleRecord:
    """An object that the pickle would construct, with its state, dict entries and list elements."""

    constructor: Any
    args: Any
    opcode: bytes = pickle.REDUCE
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    @property
    def type_name(self) -> str:
        return str(self.constructor) if isinstance(self.constructor, PickleGlobal) else ""


@dataclass(eq=False, repr=False)
class PersistentId:
    """A reference to data outside the pickle: in a checkpoint, a tensor's storage."""

    key: Any


def load_pickle(stream: IO[bytes], resolve: Callable[[Any], Any], side_effects: list[PickleRecord]) -> Any:
    """Read one pickle and leave the stream just after it. `resolve` receives persistent ids.

    Calls whose results the pickle discards, as dill makes to finish a function or class, are added to `side_effects`.
    """
    try:
        return _interpret_opcodes(stream, resolve, side_effects)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise ModelError("the file is corrupt or truncated") from error


def _interpret_opcodes(stream: IO[bytes], resolve: Callable[[Any], Any], side_effects: list[PickleRecord]) -> Any:
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode_count > MAX_OPCODES:
            raise ModelError(f"the pickle is longer than the limit of {MAX_OPCODES:,} operations")
        opcode_name = opcode.name
        if opcode_name in ("LONG_BINPUT", "BINPUT"):
            memo[argument] = stack[-1]
        elif opcode_name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif opcode_name in LITERAL_OPCODES:
            stack.append(argument)
        elif opcode_name in TUPLE_SIZES:
            stack.append(tuple([stack.pop() for _ in range(TUPLE_SIZES[opcode_name])][::-1]))
        elif opcode_name in ("REDUCE", "NEWOBJ"):
            args = stack.pop()
            stack[-1] = PickleRecord(stack[-1], args, pickle.REDUCE if opcode_name == "REDUCE" else pickle.NEWOBJ)
        elif opcode_name == "MARK":
            marks.append(stack)
            stack = []
        elif opcode_name in ("TUPLE", "FROZENSET"):
            marked_items, stack = stack, marks.pop()
            stack.append(tuple(marked_items))
        elif opcode_name == "SETITEMS":
            marked_items, stack = stack, marks.pop()
            _set_entries(stack[-1], marked_items)
        elif opcode_name == "APPENDS":
            marked_items, stack = stack, marks.pop()
            _append_elements(stack[-1], marked_items)
        elif opcode_name == "SETITEM":
            value, key = stack.pop(), stack.pop()
            _set_entries(stack[-1], [key, value])
        elif opcode_name == "APPEND":
            value = stack.pop()
            _append_elements(stack[-1], [value])
        elif opcode_name in ("NEWTRUE", "NEWFALSE"):
            stack.append(opcode_name == "NEWTRUE")
        elif opcode_name == "EMPTY_DICT":
            stack.append({})
        elif opcode_name == "EMPTY_LIST":
            stack.append([])
        elif opcode_name == "EMPTY_SET":
            stack.append(PickleRecord(PickleGlobal("builtins", "set"), ([],)))
        elif opcode_name == "ADDITEMS":
            marked_items, stack = stack, marks.pop()
            stack[-1].args[0].extend(marked_items)
        elif opcode_name == "BINPERSID":
            stack[-1] = resolve(stack[-1])
        elif opcode_name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif opcode_name == "GLOBAL":
            stack.append(PickleGlobal(*str(argument).split(" ", 1)))
        elif opcode_name == "STACK_GLOBAL":
            name, module = stack.pop(), stack.pop()
            if not (isinstance(name, str) and isinstance(module, str)):
                raise TypeError
            stack.append(PickleGlobal(module, name))
        elif opcode_name == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif opcode_name == "POP_MARK" or (
            opcode_name == "POP" and not stack
        ):  # on an empty stack, POP removes the mark
            stack = marks.pop()
        elif opcode_name == "POP":
            if isinstance(value := stack.pop(), PickleRecord):
                side_effects.append(value)
        elif opcode_name == "DUP":
            stack.append(stack[-1])
        elif opcode_name not in ("PROTO", "FRAME", "STOP"):
            raise ModelError(f"the pickle is corrupt or uses the unsupported opcode {opcode_name}")
    return stack.pop()


def _set_entries(target: Any, keys_and_values: list[Any]) -> None:
    keys = keys_and_values[::2]
    if tuple in map(type, keys):
        # Hashing a deeply nested tuple overflows the C stack, so tuple keys are wrapped and hashed by identity.
        keys = [PickleRecord(PickleGlobal("builtins", "tuple"), (key,)) if type(key) is tuple else key for key in keys]
    entries = target if isinstance(target, dict) else target.entries
    entries.update(zip(keys, keys_and_values[1::2], strict=True))


def _append_elements(target: Any, values: list[Any]) -> None:
    elements = target if isinstance(target, list) else target.elements
    elements.extend(values)


def dump_pickle(root: Any, side_effects: Sequence[PickleRecord] = ()) -> tuple[bytes, list[PersistentId]]:
    """Serialize a tree from `load_pickle` with protocol 2. Return the bytes and the persistent ids in them."""
    references: list[PersistentId] = []
    parts = [pickle.PROTO + b"\x02"]
    memo: dict[int, bytes] = {}

    def write_between(opening: bytes, values: Any, closing: bytes) -> None:
        parts.append(opening)
        for value in values:
            write(value)
        parts.append(closing)

    def write(value: Any) -> None:
        if id(value) in memo:
            parts.append(pickle.LONG_BINGET + memo[id(value)])
        elif isinstance(value, PickleGlobal):
            parts.append(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        elif isinstance(value, PersistentId):
            references.append(value)
            write_between(b"", [value.key], pickle.BINPERSID)
        elif isinstance(value, PickleRecord | dict | list | tuple):
            write_container(value)
        else:
            parts.append(pickletools.optimize(pickle.dumps(value, 2))[2:-1])  # without its PROTO and STOP

    def write_container(value: Any) -> None:
        entries, elements, state = {}, [], None
        if isinstance(value, PickleRecord):
            write_between(b"", [value.constructor, value.args], value.opcode)
            entries, elements, state = value.entries, value.elements, value.state
        elif isinstance(value, tuple):
            write_between(pickle.MARK, value, pickle.TUPLE)
        elif isinstance(value, dict):
            parts.append(pickle.EMPTY_DICT)
            entries = value
        else:
            parts.append(pickle.EMPTY_LIST)
            elements = value
        memo[id(value)] = struct.pack("<I", len(memo))
        parts.append(pickle.LONG_BINPUT + memo[id(value)])
        if elements:
            write_between(pickle.MARK, elements, pickle.APPENDS)
        if entries:
            write_between(pickle.MARK, (item for pair in entries.items() for item in pair), pickle.SETITEMS)
        if state is not None:
            write_between(b"", [state], pickle.BUILD)

    write(root)
    for call in side_effects:
        write_between(b"", [call], pickle.POP)
    return b"".join(parts) + pickle.STOP, references
