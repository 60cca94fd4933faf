"""Instance masks."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from ..core.types import Array, Size

# Contours in a 640-pixel image stay below this. Longer ones are mostly aliasing, and are simplified to within a pixel.
MAX_EXACT_CONTOUR_POINTS = 1000
CONTOUR_JOIN_SAMPLES = 256  # points per contour that are tried as endpoints of a connecting edge


class Mask:
    """One object's mask at the image's resolution. Only the pixels inside `box` are stored, compressed."""

    def __init__(self, left: int, top: int, pixels: Array) -> None:
        """`pixels` is (height, width) bool, with its origin at column `left` and row `top` of the image."""
        self.box = left, top, left + pixels.shape[1], top + pixels.shape[0]
        self.area = int(np.count_nonzero(pixels))
        self._compressed = zlib.compress(np.packbits(pixels, axis=1).tobytes(), 1)

    @classmethod
    def union(cls, masks: Sequence["Mask"]) -> "Mask":
        lefts, tops, rights, bottoms = zip(*(mask.box for mask in masks), strict=True)
        left, top = min(lefts), min(tops)
        pixels = np.zeros((max(bottoms) - top, max(rights) - left), bool)
        for mask in masks:
            x1, y1, x2, y2 = mask.box
            pixels[y1 - top : y2 - top, x1 - left : x2 - left] |= mask.pixels()
        return cls(left, top, pixels)

    def __repr__(self) -> str:
        return f"Mask(box={self.box}, area={self.area})"

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of `box`: `image[mask.slices][mask.pixels()]` is the object."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def pixels(self) -> Array:
        """Return the (height, width) bool pixels inside `box`."""
        return np.unpackbits(self._decompress_bits(), axis=1, count=self.box[2] - self.box[0]).view(bool)

    def full(self, size: Size) -> Array:
        """Return the (height, width) bool mask for a full image of `size`."""
        full_mask = np.zeros(size, bool)
        full_mask[self.slices] = self.pixels()
        return full_mask

    @cached_property
    def polygons(self) -> list[Array]:
        """The contour of each connected component, largest first, as (3 or more, 2) int32 x and y. Holes are filled.

        Points are boundary pixels in image coordinates, so `cv2.fillPoly` reproduces the component.
        """
        if not self.area:
            return []
        pixels = self.pixels().view(np.uint8)
        contours = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=self.box[:2])[0]
        simplified = (
            cv2.approxPolyDP(contour, 1, True) if len(contour) > MAX_EXACT_CONTOUR_POINTS else contour
            for contour in contours
        )
        contours_by_area = [contour.reshape(-1, 2) for contour in sorted(simplified, key=cv2.contourArea, reverse=True)]
        # a dot or a line
        return [contour if len(contour) >= 3 else contour[[0, -1, 0]] for contour in contours_by_area]

    def polygon(self) -> Array:
        """Return `polygons` as one (n, 2) polygon, connected by zero-width edges, as label files require."""
        return join_polygons(self.polygons)

    def rle(self, size: Size) -> dict[str, Any]:
        """Return COCO's compressed run-length encoding, for an image of `size` (height, width)."""
        (height, width), (left, top) = size, self.box[:2]
        # Runs are column-major, so a run ends where a pixel differs from the one above it.
        bits = np.pad(self._decompress_bits(), ((1, 1), (0, 0)))
        changed: Array = bits[1:] ^ bits[:-1]
        rows, byte_columns = changed.nonzero()
        change, bit = np.unpackbits(changed[rows, byte_columns][:, None], axis=1).nonzero()
        offsets = (left + 8 * byte_columns[change] + bit) * height + top + rows[change]
        ends, counts = np.unique(offsets, return_counts=True)
        ends = ends[(counts == 1) & (ends < height * width)]  # a run may continue into the next column
        return {"size": [height, width], "counts": _encode_coco_counts(np.diff(ends, prepend=0, append=height * width))}

    def _decompress_bits(self) -> Array:
        left, top, right, bottom = self.box
        return np.frombuffer(zlib.decompress(self._compressed), np.uint8).reshape(bottom - top, (right - left + 7) // 8)


def join_polygons(polygons: Sequence[Array]) -> Array:
    """Join (points, 2) int32 polygons into one, by the shortest zero-width edges."""
    joined, *remaining = polygons or [np.zeros((0, 2), np.int32)]
    for polygon in remaining:
        exit_index, entry_index = _find_nearest_points(joined, polygon)
        joined = np.concatenate(
            [joined[: exit_index + 1], polygon[entry_index:], polygon[: entry_index + 1], joined[exit_index:]]
        )
    return joined


def _find_nearest_points(a: Array, b: Array) -> tuple[int, int]:
    step_a, step_b = len(a) // CONTOUR_JOIN_SAMPLES + 1, len(b) // CONTOUR_JOIN_SAMPLES + 1
    (xa, ya), (xb, yb) = a[::step_a].T.astype(np.int64), b[::step_b].T.astype(np.int64)
    distances = (xa[:, None] - xb) ** 2 + (ya[:, None] - yb) ** 2
    index_a, index_b = divmod(int(distances.argmin()), len(xb))
    return index_a * step_a, index_b * step_b


def _encode_coco_counts(run_lengths: Array) -> str:
    """Encode each run minus the run two before it, in signed 5-bit groups with a sixth continuation bit."""
    values = run_lengths.astype(np.int64)
    values[3:] -= run_lengths[1:-2]
    shifted = values[:, None] >> np.arange(0, 40, 5)
    has_continuation = (shifted < -16) | (shifted > 15)
    is_written = np.column_stack([np.ones(len(values), bool), has_continuation[:, :-1]])
    characters = (shifted & 31) + 32 * has_continuation + ord("0")
    return str(characters[is_written].astype(np.uint8).tobytes(), "ascii")
