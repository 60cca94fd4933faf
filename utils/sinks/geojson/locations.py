"""An image's location on Earth, and the projection of its pixel coordinates to WGS 84.

A location is JSON-serializable. It has either a `point` as [longitude, latitude], or a raster's `crs` as WKT, its
`orientation`, and either an affine `transform` or ground control points (`gcps`) as [row, column, x, y].
"""

import os
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.errors import NotGeoreferencedWarning
from rasterio.transform import Affine, get_transformer
from rasterio.warp import transform_geom

from ...core.types import Array, Size
from ...sources.frame import Frame, InputItem, SnapshotInput, TiffTag
from ...sources.images.geotiff import encode_geotiff
from ...sources.images.metadata import get_frame_metadata
from ...sources.images.pixels import ORIENTATION_TAG
from ..label_formats import round_to_list

Location = dict[str, Any]
Geometry = dict[str, Any]
GPS_DECIMALS, RASTER_DECIMALS = 7, 9  # of a degree: about 1 cm and 0.1 mm
MIN_WRAP_DEGREES = 270  # a larger difference in longitude within one shape is a wrap at the antimeridian

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)  # such images are reported together, by name


def get_image_item(frame: Frame) -> InputItem:
    """Return the frame's input or, with `--fps`, its own image."""
    images = frame.input.sequence_images
    return images[frame.index] if images and frame.index is not None else frame.input


def read_location(frame: Frame) -> Location | None:
    """Return the frame's georeferencing, or else its GPS position, or None."""
    metadata, item = get_frame_metadata(frame), get_image_item(frame)
    if metadata.geotiff_tags is not None:
        with suppress(Exception):  # GDAL raises private types for an unusable coordinate system
            if location := _read_raster_location(item, metadata.geotiff_tags, metadata.orientation):
                return location
    return {"point": round_to_list(metadata.gps_position[::-1], GPS_DECIMALS)} if metadata.gps_position else None


def _read_raster_location(item: InputItem, tags: tuple[TiffTag, ...], orientation: int) -> Location | None:
    with ExitStack() as stack:
        # With a path, GDAL also reads sidecar files. It accepts only UTF-8 paths.
        if item.label.isprintable() and os.path.isfile(item.label) and not isinstance(item, SnapshotInput):
            dataset = stack.enter_context(rasterio.open(Path(item.label), driver="GTiff"))
        else:
            file = stack.enter_context(rasterio.MemoryFile(bytes(encode_geotiff(np.zeros((1, 1, 3), np.uint8), tags))))
            dataset = stack.enter_context(file.open(driver="GTiff"))
        (gcps, gcp_crs), crs, transform = dataset.gcps, dataset.crs, dataset.transform
    location: Location = {
        "orientation": next((int(tag.value) for tag in tags if tag.code == ORIENTATION_TAG), orientation)
    }
    if crs and not transform.is_identity:
        location |= {"crs": crs.to_wkt(), "transform": list(transform[:6])}
    elif gcps and gcp_crs:
        location |= {"crs": gcp_crs.to_wkt(), "gcps": [[gcp.row, gcp.col, gcp.x, gcp.y] for gcp in gcps]}
    else:
        return None
    project_shapes([[[[[0, 0], [1, 0], [1, 1], [0, 0]]]]], (1, 1), location)  # raises for a local coordinate system
    return location


def project_shapes(shapes: list[Any], size: Size, location: Location) -> list[Geometry]:
    """Return a GeoJSON geometry in WGS 84 for each of `shapes`.

    Args:
        shapes: The coordinates of MultiPolygons, in pixels of the decoded image. A `point` location ignores them.
        size: The decoded image's (height, width).
        location: The image's location.
    """
    if "point" in location:
        return [{"type": "Point", "coordinates": location["point"]}] * len(shapes)
    gcps = [GroundControlPoint(*gcp) for gcp in location.get("gcps", ())]
    with rasterio.Env(), get_transformer(gcps or Affine(*location["transform"]))() as transformer:

        def convert_ring(ring: Any) -> Any:
            columns, rows = _undo_orientation(np.array(ring, np.float64), size, location["orientation"])
            return np.column_stack(transformer.xy(rows, columns, offset="ul")).tolist()

        geometries = [
            {"type": "MultiPolygon", "coordinates": [list(map(convert_ring, polygon)) for polygon in shape]}
            for shape in shapes
        ]
        return list(map(_normalize_geometry, transform_geom(location["crs"], "EPSG:4326", geometries)))


def _undo_orientation(points: Array, size: Size, orientation: int) -> tuple[Array, Array]:
    """Convert (n, 2) x and y in the decoded image to columns and rows of the stored one."""
    x = size[1] - points[:, 0] if orientation in (2, 3, 6, 7) else points[:, 0]
    y = size[0] - points[:, 1] if orientation in (3, 4, 7, 8) else points[:, 1]
    return (y, x) if orientation in (5, 6, 7, 8) else (x, y)


def _normalize_geometry(geometry: Geometry) -> Geometry:
    """Round the coordinates, and wind exteriors counterclockwise and holes clockwise, as RFC 7946 requires.

    Longitudes start within 180 degrees of zero, and stay continuous across the antimeridian.
    """
    parts = [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    polygons, first_longitude = [], parts[0][0][0][0]
    for polygon in parts:
        rings = []
        for index, ring in enumerate(map(np.array, polygon)):
            offsets = ring[:, 0] - first_longitude
            is_wrapped = (abs(offsets) > MIN_WRAP_DEGREES) & (abs(offsets) < 360)
            ring[:, 0] -= 360 * (np.sign(offsets) * is_wrapped + round(first_longitude / 360))
            x, y = (ring - ring[0]).T
            is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
            rings.append(round_to_list(ring if is_counterclockwise == (index == 0) else ring[::-1], RASTER_DECIMALS))
        polygons.append(rings)
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}
