"""Reading and writing the TIFF tags that georeference a raster."""

import io
from typing import BinaryIO

import tifffile

from ...core.types import Array
from ..frame import TiffTag
from .pixels import ORIENTATION_TAG, apply_exif_orientation
from .tiff import open_tiff

# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GeoDoubleParams, GeoAsciiParams and GDAL's RPCs
GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # each of the others is its own inverse


def read_geotiff_tags(file: BinaryIO) -> tuple[TiffTag, ...]:
    """Return the first page's georeferencing tags and, if it has any, its orientation tag."""
    file.seek(0)
    with open_tiff(file) as tiff:
        page_tags = tiff.pages.first.tags
        if not any(code in page_tags for code in GEOTIFF_TAGS):
            return ()
        tags = [page_tags[code] for code in (ORIENTATION_TAG, *GEOTIFF_TAGS) if code in page_tags]
        # Text is copied as stored, since GeoKeyDirectory has offsets into it.
        return tuple(
            TiffTag(
                tag.code, tag.dtype, tag.count, tag.astuple()[3] if tag.dtype == tifffile.DATATYPE.ASCII else tag.value
            )
            for tag in tags
        )


def encode_geotiff(image: Array, tags: tuple[TiffTag, ...]) -> memoryview:
    """Encode a decoded (height, width, 3) uint8 BGR image as a little-endian TIFF with `tags`.

    Georeferencing refers to the stored rows and columns, so an orientation in `tags` is undone first.
    """
    orientation = next((tag.value for tag in tags if tag.code == ORIENTATION_TAG), 1)
    if orientation != 1:
        image = apply_exif_orientation(image.copy(), INVERSE_ORIENTATIONS.get(orientation, orientation))
    tifffile.imwrite(
        file := io.BytesIO(),
        image[..., ::-1],
        byteorder="<",
        photometric="rgb",
        compression="lzw",
        predictor=True,
        extratags=[(*tag, True) for tag in tags],
        metadata=None,
        software=False,
        maxworkers=1,
    )
    return file.getbuffer()
