"""`--skip-still`: detects unchanged frames.

A frame is downsampled to cells and compared with the last inferred frame, so that slow drift accumulates. Pixel
arithmetic is integer only, so that the decision does not depend on a CPU's floating-point rounding.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np

from ..core.types import Array
from ..sources.frame import Frame, InputItem, read_planes

# Timestamp overlays are recognized by appearance alone. A learned mask of frequently changing cells would also hide a
# person who moves in one position.

# Tuned on overlays of several fonts, sizes and colors, against small people pasted on the same images.
OVERLAY_BORDER_FRACTION = 0.2  # of the image's height or width, from its edges
# The maximum text height is the greater of the first two.
MAX_TEXT_HEIGHT_FRACTION, MAX_TEXT_HEIGHT_PIXELS, MIN_TEXT_HEIGHT_PIXELS = 0.06, 32, 6
MIN_TEXT_CONTRAST = 64  # levels between foreground and background
MIN_STROKE_COUNT = 7  # in the row with the most strokes; 12:41:07 has ten or more
MIN_BLANK_ROWS, TEXT_MARGIN_ROWS = 2, 4  # at least 2 of the 4 rows above a line, and below it, are nearly blank
MAX_GLYPH_GAP_RATIO = 0.6  # between a word's letters, as a fraction of their height
MAX_CHANGED_PATCHES = 6  # in one frame


def is_timestamp_change(change_mask: Array, cell_size: int, previous: Array, current: Array) -> bool:
    """Whether all of `change_mask`, a uint8 mask of cells of `cell_size` pixels, is small text near an edge.

    `previous` and `current` are (height, width) uint8 brightness.
    """
    height, width = previous.shape
    max_text_height = max(round(MAX_TEXT_HEIGHT_FRACTION * height), MAX_TEXT_HEIGHT_PIXELS)
    border_rows, border_columns = (
        round(OVERLAY_BORDER_FRACTION * height / cell_size),
        round(OVERLAY_BORDER_FRACTION * width / cell_size),
    )
    if cv2.hasNonZero(change_mask[border_rows:-border_rows, border_columns:-border_columns]):
        return False
    patches = _find_changed_patches(change_mask, max_text_height // cell_size)
    if len(patches) > MAX_CHANGED_PATCHES:
        return False
    for rows, columns in patches:
        if (rows.stop - rows.start - 3) * cell_size > max_text_height:
            return False
        # The changing digits come last, so the rest of the line is to their left.
        context = (
            _expand_slice(rows, max_text_height // cell_size),
            slice(max(columns.start - 3 * max_text_height // cell_size, 0), columns.stop + 1),
        )
        mask = np.zeros_like(change_mask[context])
        mask[_to_relative_slice(rows, context[0]), _to_relative_slice(columns, context[1])] = change_mask[rows, columns]
        top, left = context[0].start * cell_size, context[1].start * cell_size
        window = np.s_[top : top + mask.shape[0] * cell_size, left : left + mask.shape[1] * cell_size]
        old, new = previous[window], current[window]
        if not (
            _is_light_text(mask, cell_size, old, new, max_text_height)
            or _is_light_text(mask, cell_size, ~old, ~new, max_text_height)
        ):
            return False
    return True


def _is_light_text(change_mask: Array, cell_size: int, previous: Array, current: Array, max_text_height: int) -> bool:
    """Return whether both windows contain a line of light text on a dark background that accounts for the change."""
    left, top, width, height = (cell_size * value for value in cv2.boundingRect(change_mask))
    box = np.s_[max(top - cell_size, 0) : top + height, max(left - cell_size, 0) : left + width]
    lightest, darkest = int(max(previous[box].max(), current[box].max())), int(current[box].min())
    if lightest - darkest < MIN_TEXT_CONTRAST:
        return False
    level = lightest - (lightest - darkest) // 3
    old, new = (cv2.threshold(pixels, level, 1, cv2.THRESH_BINARY)[1] for pixels in (previous, current))
    line = _find_text_line(new, top + (height - cell_size) // 2)
    if line is None or not MIN_TEXT_HEIGHT_PIXELS <= line.stop - line.start <= max_text_height:
        return False
    changed_text = np.zeros_like(new)
    changed_text[line] = (old[line] != new[line]) & _find_text_columns(old[line]) & _find_text_columns(new[line])
    # A cell is averaged with its neighbors, and compression blurs a stroke slightly.
    dilated = cv2.dilate(changed_text, np.ones((3 * cell_size + 1, 4 * cell_size + 1), np.uint8))[
        ::cell_size, ::cell_size
    ]
    return not (change_mask > dilated).any()


def _find_text_columns(line: Array) -> Array:
    """Return 1 for each column of `line` in a word of many strokes, which excludes a person beside the overlay."""
    is_text, tolerance = np.zeros(line.shape[1], np.uint8), len(line) // 3  # a 1 is narrower than the digit it replaces
    for word in _find_runs(line.max(axis=0), round(MAX_GLYPH_GAP_RATIO * len(line))):
        if _count_strokes(line[:, word]).max() >= MIN_STROKE_COUNT:
            is_text[_expand_slice(word, tolerance)] = 1
    return is_text


def _count_strokes(foreground: Array) -> Array:
    """Return the number of strokes that each row crosses."""
    counts: Array = np.count_nonzero(foreground[:, 1:] > foreground[:, :-1], axis=1) + foreground[:, 0]
    return counts


def _find_text_line(foreground: Array, row: int) -> slice | None:
    """The rows of the line of text that crosses `row`: many strokes side by side, with few above and below."""
    strokes = _count_strokes(foreground)
    nearby = _expand_slice(slice(row, row + 1), MIN_TEXT_HEIGHT_PIXELS)
    peak_row = nearby.start + int(strokes[nearby].argmax())
    max_strokes = strokes[peak_row]
    if max_strokes < MIN_STROKE_COUNT:
        return None
    line = next(run for run in _find_runs(3 * strokes > max_strokes, 1) if run.stop > peak_row)
    is_blank = (5 * strokes <= max_strokes) & (4 * foreground.sum(axis=1) <= foreground.shape[1])
    above, below = is_blank[: line.start][-TEXT_MARGIN_ROWS:], is_blank[line.stop :][:TEXT_MARGIN_ROWS]
    # The image border may truncate a margin.
    return line if all(margin.sum() >= min(MIN_BLANK_ROWS, len(margin)) for margin in (above, below)) else None


def _find_changed_patches(change_mask: Array, max_gap: int) -> list[tuple[slice, slice]]:
    """The rows and columns of each patch of cells. Those within `max_gap` of each other along a row are one."""
    patches = []
    for band in _find_runs(change_mask.max(axis=1), 1):
        for columns in _find_runs(change_mask[band].max(axis=0), max_gap):
            for rows in _find_runs(change_mask[band, columns].max(axis=1), 1):
                patches.append((slice(band.start + rows.start, band.start + rows.stop), columns))
    return patches


def _find_runs(flags: Array, max_gap: int) -> list[slice]:
    """Return the runs in `flags` (bytes of 0 or 1) in which consecutive ones are at most `max_gap` apart."""
    pattern = rb"\x01(?:\x00{0,%d}\x01)*" % (max_gap - 1)  # on arrays this short, NumPy's calls cost more
    return [slice(*run.span()) for run in re.finditer(pattern, flags.tobytes())]


def _expand_slice(span: slice, margin: int) -> slice:
    return slice(max(span.start - margin, 0), span.stop + margin)


def _to_relative_slice(span: slice, outer: slice) -> slice:
    return slice(span.start - outer.start, span.stop - outer.start)


MAX_REUSE_SECONDS = 1.0001  # one second, plus a tolerance for timestamp rounding
MOTION_CELL_SIZE = 4  # pixels; a person 20 high is 8 wide, and so fills the 2x2 cells that are averaged
# Levels of 255, fitted to the highest peaks in images with noise of 0 to 12 levels, as H.264 at CRF 18 to 32.
MIN_NOISE_THRESHOLD, MAX_NOISE_THRESHOLD = 4, 14
# The peak grows with the square root of the mean, since an encoder keeps noise in few blocks.
NOISE_PEAK_OFFSET, NOISE_PEAK_SCALE = 2, 6.5
# One for each of `_FrameSample.cells`. Single cells are noisier, and chroma is quantized coarsely.
NOISE_THRESHOLD_FACTORS = (2, 1, 1.5, 1.5)
NOISE_CLIP = 6  # limits the effect of real motion on the noise estimate
NOISE_SAMPLE_ROWS = 24  # enough for a stable mean


class _FrameSample(NamedTuple):
    time: float
    luma: Array
    cells: list[Array]  # Y, for small motion; then Y, U and V averaged over 2x2 cells, for low-contrast changes


def mark_unchanged(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Set `is_unchanged` and `image_size` on each frame that matches the last unmarked frame of its source."""
    references: dict[InputItem, _FrameSample] = {}
    for frame in frames:
        reference = references.pop(frame.input, None)
        if frame.input.media_type != "image" and (sample := _sample_frame(frame)):
            end = max(sample.time, frame.display_interval[1])  # the next frame may arrive after the reuse limit
            if reference and end - reference.time <= MAX_REUSE_SECONDS and _is_unchanged(reference, sample):
                frame.is_unchanged, frame.image_size = True, (sample.luma.shape[0], sample.luma.shape[1])
                sample = reference
            if not frame.is_last:
                references[frame.input] = sample
        yield frame


def _sample_frame(frame: Frame) -> _FrameSample | None:
    """None if the frame is unreadable, or too small to measure noise in."""
    planes = read_planes(frame)
    if planes is None or frame.time is None or min(planes[0].shape) < 4 * MOTION_CELL_SIZE:
        return None
    rows, columns = (side // MOTION_CELL_SIZE for side in planes[0].shape)
    cells = [_downsample_plane(plane, rows, columns) for plane in planes]
    return _FrameSample(frame.time, planes[0], [cells[0], *(cv2.blur(plane, (2, 2)) for plane in cells)])


def _downsample_plane(plane: Array, rows: int, columns: int) -> Array:
    """(rows, columns) uint8: the mean of each cell."""
    cell_height, cell_width = plane.shape[0] // rows, plane.shape[1] // columns
    plane = plane[: rows * cell_height, : columns * cell_width]
    if cell_height == cell_width == 4:  # two 2x downscales are much faster in OpenCV than one 4x
        plane = cv2.resize(plane, (2 * columns, 2 * rows), interpolation=cv2.INTER_AREA)
    return cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA)


def _is_unchanged(previous: _FrameSample, current: _FrameSample) -> bool:
    if previous.luma.shape != current.luma.shape:
        return False
    changed = np.zeros_like(previous.cells[0])
    for old, new, factor in zip(previous.cells, current.cells, NOISE_THRESHOLD_FACTORS, strict=True):
        threshold = round(factor * _estimate_noise_threshold(old, new))
        changed |= cv2.threshold(cv2.absdiff(old, new), threshold, 1, cv2.THRESH_BINARY)[1]
    return not cv2.hasNonZero(changed) or is_timestamp_change(changed, MOTION_CELL_SIZE, previous.luma, current.luma)


def _estimate_noise_threshold(previous: Array, current: Array) -> float:
    """Return the maximum cell change that noise explains. It is measured per frame pair, so it rises at key frames."""
    step = max(len(previous) // NOISE_SAMPLE_ROWS, 1)
    change = cv2.subtract(current[::step], previous[::step], dtype=cv2.CV_16S)
    # A lighting change shifts neighboring cells equally, and so cancels out.
    gradient = np.minimum(cv2.absdiff(change[:, 2:], change[:, :-2]), NOISE_CLIP)
    peak = NOISE_PEAK_OFFSET + NOISE_PEAK_SCALE * math.sqrt(cv2.sumElems(gradient)[0] / gradient.size)
    return min(max(peak, MIN_NOISE_THRESHOLD), MAX_NOISE_THRESHOLD)
