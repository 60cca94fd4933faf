"""Temporary changes to the image libraries' process-wide thread settings."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2

_library_threads_lock = threading.Lock()
_reference_count = 0
_restore_stack = ExitStack()


@contextmanager
def limit_library_threads(thread_count: int, include_decoders: bool) -> Iterator[None]:
    """Set the thread count of OpenCV and, with `include_decoders`, of the AVIF and HEIF decoders.

    If calls overlap, the first caller's `thread_count` applies, and the last caller to exit restores the settings.
    """
    global _reference_count
    with _library_threads_lock:
        if not _reference_count:
            _set_library_threads(thread_count, include_decoders)
        _reference_count += 1
    try:
        yield
    finally:
        with _library_threads_lock:
            _reference_count -= 1
            if not _reference_count:
                _restore_stack.close()


def _set_library_threads(thread_count: int, include_decoders: bool) -> None:
    _restore_stack.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(thread_count)
    if include_decoders:  # optional, since the imports are slow
        from PIL import AvifImagePlugin
        from pillow_heif import options

        for module, name in ((options, "DECODE_THREADS"), (AvifImagePlugin, "DEFAULT_MAX_THREADS")):
            _restore_stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, thread_count)
