"""High-bit-depth images from cameras and thermal sensors."""

import struct
import zlib

import cv2
import numpy as np
import pytest

from detect import Detector
from tests.helpers import ONE_SQUARE, read_records, write_image
from tests.images import (
    BGR_IMAGE,
    GRAY_BGR_IMAGE,
    GRAY_IMAGE,
    RGB_IMAGE,
    compute_mean_difference,
    decode_and_validate,
    encode_tiff,
    encode_with_opencv,
)
from utils.sources.images.pixels import array_to_bgr


@pytest.mark.parametrize("hot_values", [[65535], [5000], [65535, 40000, 20000, 9000]])
def test_hot_pixels_do_not_affect_display_range(hot_values):
    image_16bit = BGR_IMAGE.astype(np.uint16) * 16
    image_16bit[-1, : len(hot_values)] = np.array(hot_values)[:, None]
    assert np.array_equal(decode_and_validate(encode_with_opencv(image_16bit))[:-1], BGR_IMAGE[:-1])


def test_full_range_image_keeps_high_byte():
    assert np.array_equal(decode_and_validate(encode_with_opencv(BGR_IMAGE.astype(np.uint16) * 257)), BGR_IMAGE)
    assert np.array_equal(
        decode_and_validate(encode_tiff((RGB_IMAGE // 2 + 60).astype(np.uint16) * 257)), BGR_IMAGE // 2 + 60
    )


@pytest.mark.parametrize(
    ("dtype", "black_level", "step"),
    [
        ("uint16", 28814, 8),
        ("uint16", 7000, 2),
        ("int16", -2000, 30),
        ("int32", 2_000_000_000, 1),
        ("float32", 15, 0.08),
        ("float32", -30, 0.4),
        ("float64", 288, 0.08),
        ("float16", 0, 0.0005),
    ],
)
def test_narrow_sensor_range_is_stretched(dtype, black_level, step):
    values = (black_level + step * GRAY_IMAGE.astype(float)).astype(dtype)
    assert compute_mean_difference(decode_and_validate(encode_tiff(values)), GRAY_BGR_IMAGE) < 1
    assert compute_mean_difference(array_to_bgr(values), GRAY_BGR_IMAGE) < 1


@pytest.mark.parametrize("fill", [0, -9999, 65535, -3.4e38, np.nan, np.inf])
def test_undeclared_no_data_does_not_affect_display_range(fill):
    values = np.pad(288 + GRAY_IMAGE.astype(np.float32) / 10, ((0, 200), (0, 0)), constant_values=fill)
    assert compute_mean_difference(decode_and_validate(encode_tiff(values))[:96], GRAY_BGR_IMAGE) < 1


@pytest.mark.parametrize("value", [0, 0.5, -7, 1e300, np.nan])
def test_constant_image_stays_constant(value):
    assert np.ptp(decode_and_validate(encode_tiff(np.full((3, 1), value)))) == 0


def insert_sbit_chunk(png, bits):
    chunk = b"sBIT" + bytes([bits])
    return png[:33] + struct.pack(">I", 1) + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def test_declared_bit_depth_prevents_stretching():
    dark = GRAY_IMAGE.astype(np.uint16) * 2
    for data in (
        encode_tiff(dark, extratags=[(281, "H", 1, 4095)]),
        b"P5 128 96 4095\n" + dark.astype(">u2").tobytes(),
        insert_sbit_chunk(encode_with_opencv(dark * 16), 12),
        insert_sbit_chunk(encode_with_opencv(dark), 12),
    ):
        assert compute_mean_difference(decode_and_validate(data), GRAY_BGR_IMAGE // 8) < 0.1


def test_thermal_data_is_stretched_despite_declared_bit_depth():
    counts = 7000 + GRAY_IMAGE.astype(np.uint16)
    assert (
        compute_mean_difference(
            decode_and_validate(b"P5 128 96 16383\n" + counts.astype(">u2").tobytes()), GRAY_BGR_IMAGE
        )
        < 1
    )


def test_value_range_applies_only_above_8_bits():
    assert (
        compute_mean_difference(
            decode_and_validate(encode_with_opencv(1000 + GRAY_IMAGE.astype(np.uint16)), value_range=(1000, 1512)),
            GRAY_BGR_IMAGE // 2,
        )
        == 0
    )
    assert np.array_equal(decode_and_validate(encode_with_opencv(BGR_IMAGE), value_range=(1000, 1512)), BGR_IMAGE)


def test_value_range_applies_in_cli_and_detector(run_detect_cli, square_weights):
    image_16bit = ONE_SQUARE.astype(np.uint16) + 1000
    write_image("deep.png", image_16bit)
    run_detect_cli("--source", "deep.png", "--value-range", 1000, 1512, "--save-json", "--conf-thres", 1)
    assert not read_records()[0]["detections"]
    assert np.array_equal(cv2.imread("runs/detect/exp/deep.png"), ONE_SQUARE // 2)
    for value_range, count in (((1000, 1255), 1), ((0, 65535), 0)):
        detector = Detector(square_weights, imgsz=128, device="cpu", value_range=value_range)
        assert [len(detections) for detections in detector([image_16bit, "deep.png"])] == [count, count]


def test_people_are_detected_in_real_high_bit_depth_files(testdata, yolov5n):
    detector = Detector(yolov5n, device="cpu", classes=[0])
    thermal_files = ["centikelvin.tif", "raw_counts.png", "celsius.tif"]
    color_files = [
        "rgb16_nodata65535.tif",
        "rgb16_planar.tif",
        "rgb8_zstd.tif",
        "rgbnir8.tif",
        "bands5_16.tif",
        "drone.dng",
    ]
    counts = {name: len(detector(testdata / "faults" / name)) for name in [*thermal_files, *color_files, "cutout.png"]}
    assert min(counts[name] for name in thermal_files) >= 10, counts
    assert {counts[name] for name in color_files} == {11} and counts["cutout.png"] == 1, counts
