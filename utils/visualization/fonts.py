"""Rasterizing text in any script with the fonts that are installed."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..core.errors import UsageError
from ..core.types import Array

FONT_DIRECTORIES = (
    "/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts",
    "/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts",
)  # fmt: skip
PREFERRED_FONT_FAMILIES = ("dejavusans.", "notosans-regular", "notosanscjk-regular", "arial", "msyh", "regular")
MISSING_GLYPH_PROBE = "\U0010fffd"  # absent from every font, so it renders as the missing-glyph symbol
BUILTIN_FONT = ""  # OpenCV 5's own font, which has Cyrillic and Chinese


def validate_font(path: str) -> None:
    try:
        _load_font(path, 12)
    except OSError as error:
        reason = "not a TrueType or OpenType font" if os.path.exists(path) else "no such file"
        raise UsageError(f"--font {path}: {reason}") from error


def compute_font_digest(path: str) -> str:
    return hashlib.sha256(Path(_load_font(path, 12).path).read_bytes()).hexdigest()  # Pillow also finds a font by name


@cache
def find_font(text: str, preferred: str | None) -> str | None:
    """Return the first font that has every glyph of `text`, trying `preferred` first, or None."""
    glyphs = {
        char
        for char in text
        if char.isalnum() or (char.isprintable() and not char.isspace() and char not in "\ufe0e\ufe0f")
    }
    for font in _iter_candidate_fonts(preferred):
        try:
            missing = rasterize_text(MISSING_GLYPH_PROBE, font, 16)
            if not any(np.array_equal(rasterize_text(glyph, font, 16), missing) for glyph in glyphs - {"?"}):
                return font
        except OSError:  # a bitmap font, or a corrupt one
            continue
    return None


@lru_cache(maxsize=1024)
def rasterize_text(text: str, font: str, font_size: int) -> Array:
    """Return the (height, width) uint8 coverage of `text`, from 0 to 255. `font_size` is in pixels."""
    if font == BUILTIN_FONT:
        scale = font_size / 27
        (width, height), descent = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
        coverage = np.zeros((height + descent + 2, width + 1), np.uint8)
        return cv2.putText(coverage, text, (0, height), cv2.FONT_HERSHEY_SIMPLEX, scale, 255, 1, cv2.LINE_AA)
    from PIL import Image, ImageDraw

    face = _load_font(font, font_size)
    left, top, right, bottom = face.getbbox(text)
    image = Image.new("L", (max(right - left, 0) + 4, max(bottom - top, 0) + 6))
    ImageDraw.Draw(image).text((2 - left, 3 - top), text, 255, face)
    return np.asarray(image)


@lru_cache(maxsize=16)
def _load_font(path: str, font_size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.truetype(path, font_size)


def _iter_candidate_fonts(preferred: str | None) -> Iterator[str]:
    if preferred:
        yield preferred
    yield from _list_system_fonts()
    if hasattr(cv2, "FontFace"):
        yield BUILTIN_FONT


@cache
def _list_system_fonts() -> list[str]:
    def get_sort_key(path: Path) -> tuple[list[bool], Path]:
        return [family not in path.name.lower() for family in PREFERRED_FONT_FAMILIES], path

    directories = (Path(os.path.expanduser(os.path.expandvars(directory))) for directory in FONT_DIRECTORIES)
    files = (
        path
        for directory in directories
        for path in directory.rglob("*.[oOtT][tT][cCfF]")
        if "LastResort" not in path.name
    )
    return list(map(str, sorted(files, key=get_sort_key)))
