"""`ModelError`, and the translation of runtime exceptions into one-line messages."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager

# Only YOLO .pt files are supported, although exports of other architectures run.
USE_PT_FILE_HINT = "pass the .pt of a YOLO model"
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)out of memory|(failed to|can'?t|cannot|could not) alloc|bad_alloc|failed to map segment|alloc(ation)?_failed"
)
# Errors from cuBLAS, cuDNN and torch's kernels that an oversized batch causes, but that have other causes too
POSSIBLE_OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|unable to find (an engine|a valid cuDNN)|INT_MAX|32BitIndex"
)
GPU_ERROR_PATTERN = re.compile(r"\b(CUDA|HIP|cuDNN)( driver)? error:")
MEMORY_PROBE_BYTES = 256 << 20  # more than any single library, thread or layer allocates


class ModelError(Exception):
    """A model cannot be found, read or run. The message is one line for the user."""


@contextmanager
def wrap_model_errors(file: object) -> Iterator[None]:
    """Convert any exception raised while interpreting `file` into a one-line ModelError that names it.

    The file determines every shape and attribute, and each runtime has its own exception types, so no narrower list of
    types would be complete.
    """
    try:
        yield
    except Exception as error:
        raise ModelError(f"{file}: {_describe_load_error(error)}") from error


@contextmanager
def wrap_runtime_errors(device: str) -> Iterator[None]:
    """Convert a runtime's RuntimeError into MemoryError, which a caller can recover from, or ModelError."""
    try:
        yield
    except RuntimeError as error:
        raise translate_runtime_error(error, device) from error


def translate_runtime_error(error: Exception, device: str, will_retry: bool = False) -> MemoryError | ModelError:
    """Return the exception to raise for `error`. With `will_retry`, a possible out-of-memory error is a MemoryError."""
    if (
        _is_out_of_memory_error(error)
        or (will_retry and POSSIBLE_OUT_OF_MEMORY_PATTERN.search(str(error)))
        or _is_memory_exhausted()
    ):
        return MemoryError(f"the {device} has too little memory for an image of this size")
    return ModelError(f"the model cannot be run on the {device} ({extract_error_line(error)})")


def _describe_load_error(error: Exception) -> str:
    has_user_message = isinstance(error, ModelError | OSError)
    if _is_out_of_memory_error(error) or (not has_user_message and _is_memory_exhausted()):
        return "there is too little memory to load the model"
    if has_user_message:
        return str(getattr(error, "strerror", None) or error)
    return f"the model is corrupt or cannot be run ({extract_error_line(error)})"


def _is_out_of_memory_error(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
        or _is_out_of_memory_error(error.__cause__)
    )


def _is_memory_exhausted() -> bool:
    """Return whether memory is nearly exhausted, which makes threads and libraries fail with unrelated errors."""
    try:
        mmap.mmap(-1, MEMORY_PROBE_BYTES, access=mmap.ACCESS_COPY).close()
    except OSError:
        return True
    return False


def extract_error_line(error: Exception) -> str:
    """Return the line with the cause: the first GPU error line (debugging advice follows it), or else the last."""
    lines = [line.strip() for line in str(error).splitlines() if re.search(r"\w", line)]
    return next(filter(GPU_ERROR_PATTERN.search, lines), lines[-1])[:200] if lines else type(error).__name__
