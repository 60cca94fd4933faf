"""Small images and their encoders, for the tests of image formats."""

import io

import cv2
import numpy as np
import tifffile

from tests.helpers import ROOT
from utils.sources.images.formats import decode_image
from utils.sources.images.pixels import RenderOptions

BGR_IMAGE = cv2.resize(
    cv2.imread(str(min((ROOT / "data/images").glob("*.jpg")))), (128, 96), interpolation=cv2.INTER_AREA
)
BGR_IMAGE[:2, :16], BGR_IMAGE[:2, 16:32] = 0, 255
RGB_IMAGE = np.ascontiguousarray(BGR_IMAGE[..., ::-1])
GRAY_IMAGE = cv2.cvtColor(BGR_IMAGE, cv2.COLOR_BGR2GRAY)
GRAY_BGR_IMAGE = cv2.cvtColor(GRAY_IMAGE, cv2.COLOR_GRAY2BGR)


def encode_with_pillow(image, format, **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def encode_with_opencv(values, suffix=".png"):
    return cv2.imencode(suffix, values)[1].tobytes()


def encode_tiff(values, **options):
    data = io.BytesIO()
    tifffile.imwrite(data, values, **options)
    return data.getvalue()


def decode_and_validate(data, **options):
    pixels, missing = decode_image(data, render_options=RenderOptions(**options))
    assert missing is None and pixels.flags.c_contiguous and pixels.flags.writeable
    return pixels


def compute_mean_difference(a, b):
    assert a.shape == b.shape and a.dtype == np.uint8
    return np.abs(a.astype(int) - b).mean()
