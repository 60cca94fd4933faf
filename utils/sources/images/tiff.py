"""Decoding TIFF and DNG files."""

import io
import logging
import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TIFF, TiffFile, TiffPage

from ...core.errors import InputError
from ...core.types import Array
from ..frame import DecodedImage
from .limits import (
    RAW_COMPRESSIONS,
    TIFF_RAW_NAMES,
    DecodeGuard,
    decode_with_opencv,
    format_unread_pages_warning,
    reject_raw_format,
    validate_image_size,
)
from .pixels import (
    RenderOptions,
    apply_exif_orientation,
    composite_over_white,
    compute_robust_range,
    convert_to_bgr,
    scale_to_uint8,
    select_bands,
)

# By CFAPattern, in which 0 is red, 1 green and 2 blue.
DEMOSAIC_CODES: dict[tuple[int, ...], int] = {
    (0, 1, 1, 2): cv2.COLOR_BayerRGGB2BGR,
    (1, 0, 2, 1): cv2.COLOR_BayerGRBG2BGR,
    (1, 2, 0, 1): cv2.COLOR_BayerGBRG2BGR,
    (2, 1, 1, 0): cv2.COLOR_BayerBGGR2BGR,
}
GAMMA = 2.2


def is_raw(tags: Any) -> bool:
    return tags.photometric in (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)


def can_develop(tags: Any) -> bool:
    return tags.photometric == PHOTOMETRIC.LINEAR_RAW or _get_cfa_pattern(tags) in DEMOSAIC_CODES


def develop_raw(values: Array, tags: Any, root_tags: Any) -> Array:
    """Develop (height, width, samples) sensor data to 8-bit gray or BGR. `root_tags` holds the white balance.

    This basic development is used only for a DNG with no rendered image of similar size.
    """
    if not can_develop(tags):
        raise InputError("the DNG has no Bayer pattern and no rendered image")
    if (table := _read_numeric_tag(tags, "LinearizationTable")) is not None:
        values = table.astype(np.uint16).take(values, mode="clip")
    if (area := _read_numeric_tag(tags, "ActiveArea")) is not None:
        top, left, bottom, right = area.astype(int)
        values = values[top:bottom, left:right]
    colors = _demosaic(values, tags) if tags.photometric == PHOTOMETRIC.CFA else values[..., 2::-1]
    return _apply_tone_mapping(colors.astype(np.float32, copy=False), tags, root_tags)


def _demosaic(values: Array, tags: Any) -> Array:
    step = np.float32(values.max() or 1) / 65535  # OpenCV needs integers, and HDR merges are floats
    levels = (values.clip(min=0) / step).astype(np.uint16)
    return cv2.cvtColor(levels, DEMOSAIC_CODES[_get_cfa_pattern(tags)]) * step


def _apply_tone_mapping(linear_values: Array, tags: Any, root_tags: Any) -> Array:
    if (black_level := _read_numeric_tag(tags, "BlackLevel")) is not None:
        linear_values -= black_level.mean()
    # Measured before the white balance, so that clipped highlights stay white.
    white_level = compute_robust_range(linear_values)[1]
    neutral = _read_numeric_tag(root_tags, "AsShotNeutral")
    if neutral is not None and len(neutral) == linear_values.shape[2] and neutral.min() > 0:
        linear_values *= neutral.max() / neutral[::-1]
    linear_values /= white_level if white_level > 0 else 1
    return scale_to_uint8(np.power(linear_values.clip(0, 1, out=linear_values), 1 / GAMMA, out=linear_values), 0, 1)


def _get_cfa_pattern(tags: Any) -> tuple[int, ...]:
    return tuple(tags.tags.valueof("CFAPattern", ()))


def _read_numeric_tag(tags: Any, name: str) -> Array | None:
    if (tag := tags.tags.get(name)) is None:
        return None
    numbers = np.array(tag.value, np.float32).ravel()
    is_fraction = tag.dtype in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL)
    return numbers[::2] / numbers[1::2].clip(min=1) if is_fraction else numbers


# tifffile logs anomalies without the file name. Those that affect the pixels are reported as errors instead.
logging.getLogger("tifffile").addHandler(logging.NullHandler())
NON_IMAGE_PHOTOMETRICS = (PHOTOMETRIC.MASK, PHOTOMETRIC.DEPTH_MAP, PHOTOMETRIC.SEMANTIC_MASK)
# A camera's full-size rendering is preferred: it omits only a few percent of sensor margin, and has the vendor's color.
RAW_AREA_WEIGHT = 0.9


class PageOffsets(NamedTuple):
    """File offsets of a page's IFD and of its transparency mask's IFD."""

    offset: int
    mask_offset: int | None = None


def open_tiff(file: BinaryIO) -> Any:
    """Without these flags, tifffile would load every page of an LSM, NDPI or ScanImage file at once."""
    return TiffFile(file, is_lsm=False, is_ndpi=False, is_scanimage=False)


def read_page_tags(tiff: Any, offset: int) -> Any:
    tiff.filehandle.seek(offset)
    return TiffPage(tiff, index=0)


def list_tiff_pages(tiff: Any, max_pages: int | None = None) -> tuple[list[PageOffsets], str | None]:
    """Return at least one page, without overviews, previews and masks, and an error if later pages are unreadable."""
    if not tiff.pages:
        raise ValueError("TIFF has no pages")
    _reject_proprietary_raw(tiff)
    pages: list[PageOffsets] = []
    error_message, size = None, None
    try:
        for tags in _iter_ifd_chain(tiff):
            if tags.is_mask:
                if pages and (tags.imagewidth, tags.imagelength) == size:
                    pages[-1] = pages[-1]._replace(mask_offset=tags.offset)
            elif not tags.is_reduced and tags.imagewidth:
                pages.append(PageOffsets(tags.offset))
                size = tags.imagewidth, tags.imagelength
            if len(pages) == max_pages:
                break
    except (ValueError, struct.error):
        error_message = f"the file is truncated or corrupt after page {max(len(pages), 1)}"
    if tiff.pages.first.is_dng or not pages:
        return [PageOffsets(_find_largest_page(tiff).offset)], None
    return pages, error_message


def _reject_proprietary_raw(tiff: Any) -> None:
    """Raise InputError for a NEF, ARW or similar file, whose first image is usually only a thumbnail."""
    first_page = tiff.pages.first
    make = str(first_page.tags.valueof("Make", "")).split()
    if first_page.is_dng or not make:
        return
    has_sensor_data = first_page.compression in RAW_COMPRESSIONS
    for offset in first_page.subifds or ():
        with suppress(ValueError, struct.error):  # a preview's directory may describe no image
            tags = read_page_tags(tiff, offset)
            has_sensor_data |= is_raw(tags) or tags.compression in RAW_COMPRESSIONS
    if has_sensor_data:
        reject_raw_format(TIFF_RAW_NAMES.get(make[0].upper(), make[0]))


def _iter_ifd_chain(tiff: Any) -> Iterator[Any]:
    """Follow the IFD links directly, since tifffile ends a broken chain without an error."""
    file, layout = tiff.filehandle, tiff.tiff
    offset, visited_offsets = tiff.pages.first.offset, set()
    while offset and offset not in visited_offsets:
        visited_offsets.add(offset)
        yield read_page_tags(tiff, offset) if len(visited_offsets) > 1 else tiff.pages.first
        file.seek(offset)
        (count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
        file.seek(offset + layout.tagnosize + count * layout.tagsize)
        (offset,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))


def _find_largest_page(tiff: Any) -> Any:
    """Search all IFDs and SubIFDs: a camera file starts with a thumbnail, and nests the full images under it."""
    offsets = [offset for tags in _iter_ifd_chain(tiff) for offset in (tags.offset, *(tags.subifds or ()))]

    def compute_effective_area(tags: Any) -> float:
        if tags.photometric in NON_IMAGE_PHOTOMETRICS or (is_raw(tags) and not can_develop(tags)):
            return 0
        return tags.imagewidth * tags.imagelength * (RAW_AREA_WEIGHT if is_raw(tags) else 1)

    return max((read_page_tags(tiff, offset) for offset in offsets), key=compute_effective_area)


GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
CLASSIC_COMPRESSIONS = "NONE CCITTRLE CCITT_T4 CCITT_T6 LZW OJPEG JPEG ADOBE_DEFLATE DEFLATE PACKBITS"
OPENCV_COMPRESSIONS = {COMPRESSION[name] for name in CLASSIC_COMPRESSIONS.split()}
OPENCV_MAX_BYTES = 2**31 - 1
ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
GIS_TAGS = ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag", "GDAL_METADATA", "GDAL_NODATA")


def decode_tiff(data: bytes, guard: DecodeGuard) -> DecodedImage:
    file = io.BytesIO(data)
    with open_tiff(file) as tiff:
        pages, error_message = list_tiff_pages(tiff)
        return decode_tiff_page(file, tiff, pages[0], guard), format_unread_pages_warning(len(pages)) or error_message


def decode_tiff_page(file: BinaryIO, tiff: Any, page: PageOffsets, guard: DecodeGuard) -> Array:
    """Decode one page to uint8 BGR: basic 8-bit pages with OpenCV, as YOLOv5 does, and the others with tifffile."""
    first_page = tiff.pages.first
    tags = first_page if page.offset == first_page.offset else read_page_tags(tiff, page.offset)
    if tags.imagedepth > 1:
        raise InputError("volumetric TIFF is not supported")
    pixel_bytes = tags.samplesperpixel * (tags.dtype.itemsize if tags.dtype else 4)
    validate_image_size(tags.tilewidth, tags.tilelength, pixel_bytes)
    guard.reserve_image(tags.imagewidth, tags.imagelength, pixel_bytes)
    is_basic = _is_opencv_compatible(tags) and not (page.mask_offset or guard.render_options.bands or first_page.is_dng)
    if (is_basic and tiff.filehandle.size <= OPENCV_MAX_BYTES) or not _has_supported_color_space(tags):
        return convert_to_bgr(_decode_page_with_opencv(file, tiff, page.offset), guard.render_options)

    values = _read_samples(tags)
    if is_raw(tags):
        pixels = convert_to_bgr(develop_raw(values, tags, first_page), guard.render_options)
    else:
        mask = _read_samples(read_page_tags(tiff, page.mask_offset))[..., 0] > 0 if page.mask_offset else None
        pixels = _render_samples(values, tags, mask, guard.render_options)
    return apply_exif_orientation(pixels, (first_page if first_page.is_dng else tags).tags.valueof("Orientation"))


def _count_color_bands(tags: Any) -> int:
    if tags.photometric in (*GRAY_PHOTOMETRICS, PHOTOMETRIC.PALETTE):
        return 1
    return 4 if tags.photometric == PHOTOMETRIC.SEPARATED else 3


def _is_opencv_compatible(tags: Any) -> bool:
    """Whether OpenCV decodes the page correctly. It flips each tile separately, and fails on some raw tiles."""
    is_reoriented = tags.tags.valueof("Orientation", 1) != 1
    return (
        tags.bitspersample in (1, 8)
        and tags.sampleformat == SAMPLEFORMAT.UINT
        and tags.samplesperpixel == _count_color_bands(tags)
        and tags.compression in OPENCV_COMPRESSIONS
        and not (tags.is_tiled and (is_reoriented or tags.compression == COMPRESSION.NONE))
    )


def _has_supported_color_space(tags: Any) -> bool:
    """tifffile converts only JPEG's color space. Others, such as Lab, are decoded by OpenCV."""
    if tags.photometric == PHOTOMETRIC.YCBCR:
        return tags.compression in TIFF.IMAGE_COMPRESSIONS
    return tags.photometric in (
        *GRAY_PHOTOMETRICS,
        PHOTOMETRIC.RGB,
        PHOTOMETRIC.PALETTE,
        PHOTOMETRIC.SEPARATED,
    ) or is_raw(tags)


def _decode_page_with_opencv(file: BinaryIO, tiff: Any, offset: int) -> Array:
    """OpenCV reads only the first page, so pass it a private view whose header points to the page at `offset`."""
    if isinstance(file, io.BytesIO) and offset == tiff.pages.first.offset:
        return decode_with_opencv(file.getvalue())
    view = file.getbuffer() if isinstance(file, io.BytesIO) else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    struct.pack_into(tiff.tiff.offsetformat, view, 8 if tiff.is_bigtiff else 4, offset)
    return decode_with_opencv(view)


def _read_samples(tags: Any) -> Array:
    """Return (height, width, bands) samples, for both planar and interleaved storage."""
    if tags.compression not in TIFF.DECOMPRESSORS:
        raise InputError(f"TIFF compression ({getattr(tags.compression, 'name', tags.compression)}) is not supported")
    if tags.dtype is None or tags.dtype.kind not in "biuf":
        raise InputError(f"unsupported TIFF sample type: expected integers or floats, got {tags.dtype or 'unknown'}")
    if max(map(sum, zip(tags.dataoffsets, tags.databytecounts, strict=True))) > tags.parent.filehandle.size:
        raise InputError("the image is truncated")
    planes = tags.asarray(squeeze=False, maxworkers=1)[:, 0]
    return np.moveaxis(planes[..., 0], 0, 2) if len(planes) > 1 else planes[0]


def _render_samples(values: Array, tags: Any, mask: Array | None, render_options: RenderOptions) -> Array:
    alpha, alpha_band = _extract_alpha(values, tags, render_options.bands)
    if mask is not None:
        alpha = scale_to_uint8(mask, 0, 1) if alpha is None else alpha * mask
    white_level = _get_declared_white_level(tags)
    if render_options.bands:
        colors = select_bands(values, render_options.bands)
    elif tags.photometric == PHOTOMETRIC.PALETTE:
        palette = tags.colormap[::-1].T
        palette = palette >> 8 if palette.max() > 255 else palette  # some encoders store 8 bits
        colors, white_level = palette.astype(np.uint8).take(values[..., 0], axis=0, mode="clip"), None
    elif tags.photometric == PHOTOMETRIC.SEPARATED:
        inverted_cmyk = 255 - scale_to_uint8(values[..., :4], 0, _get_full_scale(tags))
        colors, white_level = (
            cv2.multiply(inverted_cmyk[..., 2::-1], inverted_cmyk[..., [3, 3, 3]], scale=1 / 255),
            None,
        )
    else:
        band_count = values.shape[2] - 1 if alpha_band else values.shape[2]
        colors = select_bands(values, (1, 2, 3) if band_count >= 3 else (1,))
    pixels = convert_to_bgr(
        colors, render_options, white_level, tags.nodata if "GDAL_NODATA" in tags.tags else None, alpha
    )
    if tags.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = 255 - pixels
    return pixels if alpha is None else composite_over_white(pixels, alpha, EXTRASAMPLE.ASSOCALPHA in tags.extrasamples)


def _extract_alpha(values: Array, tags: Any, bands: tuple[int, ...] | None) -> tuple[Array | None, int | None]:
    """Return the uint8 alpha and its one-based band number, or (None, None)."""
    extras = enumerate(tags.extrasamples, values.shape[2] - len(tags.extrasamples) + 1)
    band = next((band for band, sample_type in extras if sample_type in ALPHA_SAMPLE_TYPES), None)
    if band is None or band in (bands or ()):
        return None, None
    alpha = values[..., band - 1]
    if not (bands or any(name in tags.tags for name in GIS_TAGS)):
        return scale_to_uint8(alpha, 0, _get_full_scale(tags)), band
    # GDAL tags any fourth 8-bit band as alpha, even near infrared. True alpha is mostly transparent or opaque.
    opaque_value = alpha.max()
    if opaque_value not in (1, 255, _get_full_scale(tags)) or 2 * np.count_nonzero(
        alpha == opaque_value
    ) < np.count_nonzero(alpha):
        return None, None
    return scale_to_uint8(alpha, 0, float(opaque_value)), band


def _get_full_scale(tags: Any) -> float:
    if tags.dtype.kind == "i":
        return np.iinfo(tags.dtype).max
    return 1 if tags.dtype.kind == "f" else 2**tags.bitspersample - 1


def _get_declared_white_level(tags: Any) -> float | None:
    """Return the white level from the tags. The dtype does not imply one: sensors of any depth use 16 bits."""
    if tags.dtype.kind != "u":
        return None
    if isinstance(tags.bitspersample, int) and tags.bitspersample < 8 * tags.dtype.itemsize:
        return 2**tags.bitspersample - 1
    max_value = int(np.max(tags.tags.valueof("MaxSampleValue", 0)))
    is_full_scale = max_value.bit_count() == max_value.bit_length()  # otherwise it is only this image's maximum
    return max_value if is_full_scale and 255 <= max_value < np.iinfo(tags.dtype).max else None
