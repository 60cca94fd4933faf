"""Classification of a source name as an image, a video, a list file or a URL."""

import os
import re

from ..core.errors import UsageError, describe_error
from .frame import MediaType
from .images.formats import IMAGE_FORMATS, find_decoder
from .images.multipage import has_multiple_pages

IMAGE_SUFFIXES = " ".join(image_format.suffixes for image_format in IMAGE_FORMATS)
VIDEO_SUFFIXES = (
    "264 3gp asf avi dav dv flv gif h264 h265 hevc m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv"
)
MEDIA_TYPE_BY_SUFFIX: dict[str, MediaType] = {
    **{f".{suffix}": "image" for suffix in IMAGE_SUFFIXES.split()},
    **{f".{suffix}": "video" for suffix in VIDEO_SUFFIXES.split()},
}
MULTIPAGE_SUFFIXES = (".avif", ".png", ".tif", ".tiff", ".webp")
URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
HTTP_URL_PATTERN = re.compile(r"(?i)https?://")


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def is_list_file(source: str) -> bool:
    return source.lower().endswith((".txt", ".streams")) and os.path.isfile(source)


def get_media_type(path: str) -> MediaType | None:
    """Return the media type for the suffix of `path`, or None if unsupported. Multipage images count as videos."""
    suffix = get_suffix(path)
    return "video" if suffix in MULTIPAGE_SUFFIXES and has_multiple_pages(path) else MEDIA_TYPE_BY_SUFFIX.get(suffix)


def sniff_media_type(path: str) -> MediaType:
    """Detect the media type of a regular file from its content. Raises UsageError if it is not an image or video."""
    try:
        with open(path, "rb") as file:
            if find_decoder(file.read(64)):
                return "video" if has_multiple_pages(path) else "image"
        from .video.decoder import is_video_file

        if is_video_file(path):
            return "video"
    except OSError as error:
        raise UsageError(f"{path}: {describe_error(error)}") from error
    raise UsageError(f"{path}: not an image, a video or a list of them (.txt or .streams)")
