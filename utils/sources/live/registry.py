"""The types of live source, by address. A type's module is imported only when an address matches."""

import os
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from ...config.options import Options
from ..media_types import URL_PATTERN
from .types import LiveSource

WEBCAM = ".webcam", "Webcam"
NETWORK_STREAM = ".streams", "NetworkStream"
# The pattern of a whole address: the module and class of its `LiveSource`. The first match is used.
LIVE_SOURCES = {
    r"[0-9]{1,4}|/dev/video[0-9]+|/dev/v4l/.+": WEBCAM,
    r"screen( +-?[0-9]+)*": (".screen", "Screen"),
}
CAMERA_PATTERN = re.compile("|".join(LIVE_SOURCES))


def is_url_or_camera(source: str) -> bool:
    """Whether `source` is a URL or a camera. An existing path takes precedence, even if named `0` or `screen`."""
    if os.path.exists(source):
        return Path(source).is_char_device()
    return bool(URL_PATTERN.match(source) or CAMERA_PATTERN.fullmatch(source))


def get_live_source_type(address: str) -> Callable[[str, Options, bool], LiveSource]:
    """Return the class for `address`. Files and unregistered URLs are streams, and any other path is a device."""
    default = NETWORK_STREAM if URL_PATTERN.match(address) else WEBCAM
    matches = (entry for pattern, entry in LIVE_SOURCES.items() if re.fullmatch(pattern, address))
    module, class_name = NETWORK_STREAM if os.path.isfile(address) else next(matches, default)
    return getattr(import_module(module, __package__), class_name)
