"""Color conversion from video frames to BGR, and from BGR to YUV for output videos."""

import re
import threading
from functools import lru_cache, partial

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ...concurrency.ordered_map import ReserveMemory
from ...core.errors import InputError, describe_error
from ...core.types import Array
from ..device_sources import YuvSource
from ..frame import ColorInfo, PlanarImageLoader, YuvPlanes

BT709 = 1  # FFmpeg's code for its matrix, primaries and transfer alike
HDR_TRANSFERS = (16, 18)  # PQ and HLG
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
SDR_TRANSFERS = (1, 2, 4, 5, 6, 7, 13, 14, 15)  # FFmpeg rejects some of the others
STRIP_ROWS = 32  # small enough that a strip of a 4K frame stays in the CPU cache
_lookup_table_lock = threading.Lock()


def is_hdr_or_wide_gamut(video_frame: av.VideoFrame) -> bool:
    is_wide_gamut = video_frame.color_primaries in WIDE_PRIMARIES and video_frame.color_trc in SDR_TRANSFERS
    return is_wide_gamut or video_frame.color_trc in HDR_TRANSFERS


def get_sdr_transfer(transfer: int) -> int:
    return BT709 if transfer in HDR_TRANSFERS else transfer


def convert_to_sdr(converter: VideoReformatter, video_frame: av.VideoFrame) -> Array:
    """Convert an HDR or wide-gamut frame to (height, width, 3) BGR with BT.709 primaries, as OpenCV 5 does."""
    primaries = video_frame.color_primaries if video_frame.color_primaries in WIDE_PRIMARIES else BT709
    with _lookup_table_lock:
        table = _build_sdr_lookup_table(primaries, video_frame.color_trc)
    bgra = converter.reformat(video_frame, format="bgra", interpolation="BICUBIC", threads=1).to_ndarray()
    packed_colors = bgra.view("<u4")
    pixels = np.empty((video_frame.height, video_frame.width, 3), np.uint8)
    for top in range(0, video_frame.height, STRIP_ROWS):
        rows = slice(top, top + STRIP_ROWS)
        cv2.cvtColor(table.take(packed_colors[rows] & 0xFFFFFF).view(np.uint8), cv2.COLOR_BGRA2BGR, pixels[rows])
    return pixels


@lru_cache(maxsize=3)
def _build_sdr_lookup_table(primaries: int, transfer: int) -> Array:
    """Tabulate FFmpeg's conversion of every 8-bit color, as 64 MB of BGRA words.

    FFmpeg's converter is several times slower than a lookup, and takes seconds to initialize per thread and size.
    """
    converter = VideoReformatter()
    table = np.arange(1 << 24, dtype="<u4")
    for chunk in table.view(np.uint8).reshape(-1, 256, 256, 4):
        bgra_frame = av.VideoFrame.from_ndarray(chunk, "bgra")
        bgra_frame.color_primaries, bgra_frame.color_trc = primaries, transfer
        chunk[:] = converter.reformat(
            bgra_frame, dst_color_primaries=BT709, dst_color_trc=get_sdr_transfer(transfer), threads=1
        ).to_ndarray()
    return table


VIDEO_ROTATIONS = {90: cv2.ROTATE_90_COUNTERCLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_CLOCKWISE}
YUV_MATRICES = (1, 2, 4, 5, 6, 7, 9)  # FFmpeg's codes, from BT.709 to BT.2020
LIMITED_RANGE, FULL_RANGE = 1, 2
PLANAR_YUV_PATTERN = re.compile(r"yuv[aj]?4[0-4][0-4]p(?:(\d+)le)?")  # captures the bit depth, if over 8
_thread_converters = threading.local()


def make_frame_loader(video_frame: av.VideoFrame) -> PlanarImageLoader:
    return PlanarImageLoader(
        partial(video_frame_to_bgr, video_frame),
        "yuv",
        partial(get_yuv_source, video_frame),
        partial(video_frame_to_planes, video_frame),
    )


def get_yuv_source(video_frame: av.VideoFrame) -> YuvSource | None:
    """Return the planes of an unrotated 8-bit 4:2:0 SDR frame with even dimensions, or None for any other frame."""
    size, format_name = (video_frame.height, video_frame.width), video_frame.format.name
    is_yuv420 = format_name in ("yuv420p", "yuvj420p") and video_frame.colorspace in YUV_MATRICES
    if not is_yuv420 or size[0] % 2 or size[1] % 2 or video_frame.rotation or is_hdr_or_wide_gamut(video_frame):
        return None
    planes, is_full_range = (
        video_frame_to_planes(video_frame),
        format_name == "yuvj420p" or video_frame.color_range == FULL_RANGE,
    )
    return YuvSource(size, planes, video_frame.colorspace, is_full_range) if planes else None


def video_frame_to_bgr(video_frame: av.VideoFrame, reserve: ReserveMemory) -> tuple[Array, None]:
    """Convert to rotated (height, width, 3) uint8 BGR. Converters are cached per thread: setup costs 20 conversions."""
    reserve(5 * video_frame.width * video_frame.height)  # 3 bytes per pixel of BGR, and up to 2 of YUV
    converter = vars(_thread_converters).setdefault("converter", VideoReformatter())
    try:
        pixels = (
            convert_to_sdr(converter, video_frame)
            if is_hdr_or_wide_gamut(video_frame)
            else _reformat_to_bgr(converter, video_frame)
        )
    except av.FFmpegError as error:
        raise InputError(f"the frame's colors cannot be converted ({describe_error(error)})") from error
    return np.ascontiguousarray(_apply_rotation(pixels, video_frame)), None


def video_frame_to_planes(video_frame: av.VideoFrame) -> YuvPlanes | None:
    """Return 8-bit planes, or None unless the frame is planar YUV. They may alias decoder memory: do not modify."""
    layout = PLANAR_YUV_PATTERN.fullmatch(video_frame.format.name)
    if not layout or video_frame.planes[0].line_size < 0:  # negative stride: bottom-up rows
        return None
    bits, planes = int(layout[1] or 8), []
    for plane in video_frame.planes[:3]:
        values = np.frombuffer(plane, np.uint8 if bits == 8 else "<u2")
        values = values.reshape(plane.height, -1)[:, : plane.width]
        if bits > 8:
            values = cv2.convertScaleAbs(values, alpha=2.0 ** (8 - bits))
        planes.append(_apply_rotation(values, video_frame))
    return planes


def get_output_color_info(video_frame: av.VideoFrame) -> tuple[ColorInfo, Array | None]:
    """Return the color tags and luma table that make the encoded `video_frame_to_bgr` result match its source."""
    if is_hdr_or_wide_gamut(video_frame):
        return ColorInfo(BT709, BT709, get_sdr_transfer(video_frame.color_trc)), None
    if video_frame.colorspace not in YUV_MATRICES or video_frame.format.is_rgb or video_frame.format.has_palette:
        return ColorInfo(), None
    color_info = ColorInfo(video_frame.colorspace, video_frame.color_primaries, video_frame.color_trc)
    return color_info, _build_luma_table(video_frame)


class YuvConverter:
    """Converts (height, width, 3) uint8 BGR to limited-range yuv420p, which browsers support. Thread-safe."""

    def __init__(self, matrix: int, luma_table: Array | None = None) -> None:
        self._matrix, self._luma_table, self._thread_local = matrix, luma_table, threading.local()

    def __call__(self, pixels: Array) -> av.VideoFrame:
        thread_state = vars(self._thread_local)
        # FFmpeg's fast path from BGR rounds down, which tints gray green. The BGRA path does not.
        thread_state["bgra"] = cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA, thread_state.get("bgra"))
        bgra_frame = av.VideoFrame.from_numpy_buffer(thread_state["bgra"], "bgra")
        bgra_frame.colorspace, bgra_frame.color_range = self._matrix, FULL_RANGE
        frame = _reformat_to_yuv420(thread_state.setdefault("converter", VideoReformatter()), bgra_frame)
        if self._luma_table is not None:
            luma = np.frombuffer(frame.planes[0], np.uint8).reshape(frame.height, -1)
            cv2.LUT(luma, self._luma_table, luma)
        return frame


def _apply_rotation(values: Array, video_frame: av.VideoFrame) -> Array:
    rotation = VIDEO_ROTATIONS.get(round(video_frame.rotation) % 360)
    return values if rotation is None else cv2.rotate(values, rotation)


def _build_luma_table(reference: av.VideoFrame) -> Array | None:
    """Measure, on a gray ramp, how the OpenCV-compatible conversion darkens luma (about one level), and invert it."""
    if reference.format.name not in ("yuv420p", "yuvj420p") or reference.height % 2:  # others are rounded correctly
        return None
    levels = np.arange(256, dtype=np.uint8)
    planes = np.vstack([np.tile(levels, (4, 1)), np.full((2, 256), 128, np.uint8)])
    ramp = av.VideoFrame.from_ndarray(planes, reference.format.name)
    ramp.colorspace, ramp.color_range = reference.colorspace, reference.color_range
    expected = _reformat_to_yuv420(VideoReformatter(), ramp).to_ndarray()[0]
    actual = YuvConverter(reference.colorspace)(_reformat_to_bgr(VideoReformatter(), ramp)).to_ndarray()[0]
    is_unclipped = (actual > actual.min()) & (actual < actual.max())
    table = levels + np.median(expected[is_unclipped].astype(int) - actual[is_unclipped])
    return np.where(levels > actual.min(), table, levels).clip(0, 255).round().astype(np.uint8)


def _reformat_to_bgr(converter: VideoReformatter, video_frame: av.VideoFrame) -> Array:
    """Convert with the same swscale parameters as OpenCV."""
    converted = converter.reformat(video_frame, format="bgr24", interpolation="BICUBIC", threads=1)
    pixels: Array = converted.to_ndarray()
    # The decoder may still refer to a frame that needed no conversion.
    return pixels.copy() if converted is video_frame else pixels


def _reformat_to_yuv420(converter: VideoReformatter, video_frame: av.VideoFrame) -> av.VideoFrame:
    return converter.reformat(
        video_frame, format="yuv420p", dst_color_range=LIMITED_RANGE, interpolation="POINT", threads=1
    )
