"""Which frames `--skip-still` infers, on real images through real codecs."""

from fractions import Fraction

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, write_video
from utils.analytics.motion import mark_unchanged
from utils.concurrency.ordered_map import skip_reservation
from utils.core.errors import InputError
from utils.sources.frame import Frame, InputItem
from utils.sources.images.multipage import read_pages
from utils.sources.images.pixels import RenderOptions
from utils.sources.reader import apply_stride
from utils.sources.video.decoder import read_video

IMAGE = cv2.imread(str(ROOT / "data/images/coffee.jpg"))
BACKGROUND = cv2.resize(IMAGE, (640, 360))
WHITE, BLACK = (255, 255, 255), (0, 0, 0)


def add_noise(images, level=4):
    height, width = images[0].shape[:2]
    noise = np.random.default_rng(0).standard_normal((height + 3 * len(images), width, 3), np.float32) * level
    return [cv2.add(x, noise[3 * index :][:height], dtype=cv2.CV_8U) for index, x in enumerate(images)]


def encode_and_decode(images, stride=1, **options):
    path = str(write_video("clip.mkv" if "codec" in options else "clip.mp4", images, **options))
    return list(apply_stride(read_video(InputItem(path, "video"), path, stride, 1), stride))


def make_live_frames(images, rate=30):
    """Return frames as a webcam delivers them."""
    item = InputItem("0", "stream")
    return [
        Frame(
            item,
            lambda reserve, x=x: (x, None),
            is_last=False,
            time=index / rate,
            display_interval=(index / rate, (index + 1) / rate),
        )
        for index, x in enumerate(images)
    ]


def list_inferred_indices(frames):
    return [index for index, frame in enumerate(mark_unchanged(frames)) if not frame.is_unchanged]


def draw_timestamp(image, seconds, position=(10, 30), text_color=WHITE, background_color=BLACK):
    image, (left, bottom) = image.copy(), position
    if background_color:
        cv2.rectangle(image, (left - 4, bottom - 20), (left + 140, bottom + 6), background_color, cv2.FILLED)
    return cv2.putText(image, f"12:41:{seconds:06.3f}", position, cv2.FONT_HERSHEY_SIMPLEX, 0.7, text_color, 2)


def draw_person(image, left, top, contrast=80, waving=False):
    """Draw a person who is 20 pixels high."""
    shape = np.zeros(image.shape[:2], np.uint8)
    cv2.circle(shape, (left + 4, top + 2), 2, 1, cv2.FILLED)
    cv2.rectangle(shape, (left, top + 5), (left + 7, top + 19), 1, cv2.FILLED)
    cv2.line(shape, (left + 8, top + 6), (left + 12, top if waving else top + 12), 1, 2)
    step = contrast if image[top + 10, max(left, 0)].mean() < 128 else -contrast
    return cv2.add(image, (step, step, step, 0), image.copy(), shape)


@pytest.mark.parametrize("level", [0, 4, 10])
def test_noise_and_key_frames_are_not_change(level):
    assert list_inferred_indices(encode_and_decode(add_noise([BACKGROUND] * 35, level), preset="veryfast", g="8")) == [
        0,
        30,
    ]


@pytest.mark.parametrize(
    ("position", "text_color", "background_color"),
    [
        ((10, 30), WHITE, BLACK),
        ((490, 350), BLACK, WHITE),
        ((250, 354), WHITE, None),
        ((490, 30), (0, 255, 255), BLACK),
    ],
)
def test_timestamp_overlay_is_ignored(position, text_color, background_color):
    images = [
        draw_timestamp(BACKGROUND, 9.8 + index / 30, position, text_color, background_color) for index in range(12)
    ]
    assert list_inferred_indices(encode_and_decode(add_noise(images), preset="veryfast")) == [0]


def test_large_or_central_text_is_change():
    central = [draw_timestamp(BACKGROUND, index / 30, (250, 180)) for index in range(3)]
    large = [cv2.resize(draw_timestamp(BACKGROUND, index / 30)[:120, :213], (640, 360)) for index in range(3)]
    assert (
        list_inferred_indices(make_live_frames(central)) == list_inferred_indices(make_live_frames(large)) == [0, 1, 2]
    )


@pytest.mark.parametrize("position", [(900, 500), (0, 1060), (1912, 0), (156, 12), (100, 38)])
def test_small_low_contrast_person_entering_1080p_is_change(position):
    images = [draw_timestamp(cv2.resize(IMAGE, (1920, 1080)), index / 30) for index in range(3)]
    images[2] = draw_person(images[2], *position, contrast=16)
    assert list_inferred_indices(make_live_frames(add_noise(images, 3))) == [0, 2]


def test_person_passing_timestamp_overlay_is_change():
    images = [
        draw_person(draw_timestamp(BACKGROUND, index / 30), 100 + 2 * index, 37, contrast=40) for index in range(30)
    ]
    assert np.diff([*list_inferred_indices(encode_and_decode(add_noise(images), preset="veryfast")), 30]).max() <= 2


@pytest.mark.parametrize("position", [(600, 10), (165, 12), (20, 335)])
def test_person_moving_in_one_position_is_not_timestamp_overlay(position):
    images = [
        draw_person(draw_timestamp(BACKGROUND, index / 30), *position, contrast=160, waving=index % 2)
        for index in range(40)
    ]
    assert list_inferred_indices(make_live_frames(add_noise(images))) == list(range(40))


def test_slow_pan_accumulates():
    moves = (np.float32([[1, 0, index / 10], [0, 1, 0]]) for index in range(28))
    images = [cv2.warpAffine(BACKGROUND, move, (640, 360), borderMode=cv2.BORDER_REFLECT) for move in moves]
    gaps = np.diff([*list_inferred_indices(encode_and_decode(add_noise(images), preset="veryfast")), 28])
    assert 2 <= gaps.max() <= 10  # under a pixel


def test_lighting_change_is_not_noise():
    assert list_inferred_indices(make_live_frames([BACKGROUND, cv2.add(BACKGROUND, (8, 8, 8, 0))])) == [0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rotation": 90},
        {"pixel_format": "yuv420p10le"},
        *(
            {"codec": "ffv1", "pixel_format": pixel_format}
            for pixel_format in ("yuv422p", "yuv444p12le", "yuv410p", "bgr0")
        ),
    ],
)
def test_chroma_only_change_is_detected_in_every_format(options):
    red, green = BACKGROUND[:94, :150].copy(), BACKGROUND[:94, :150].copy()
    red[40:60, 40:52], green[40:60, 40:52] = (60, 60, 200), (60, 131, 60)  # both are gray 102
    frames = encode_and_decode([red, red, green, green], **options)
    assert list_inferred_indices(frames) == [0, 2]
    assert frames[1].image_size == frames[1].load(skip_reservation)[0].shape[:2]


def test_timestamp_overlay_is_ignored_in_rotated_video():
    images = [cv2.rotate(draw_timestamp(BACKGROUND, index / 30), cv2.ROTATE_90_CLOCKWISE) for index in range(4)]
    assert list_inferred_indices(encode_and_decode(images, rotation=90, preset="veryfast")) == [0]


def test_pages_of_odd_size():
    pages = [Image.fromarray(frame[:91, :151]) for frame in (BACKGROUND, BACKGROUND, draw_person(BACKGROUND, 50, 50))]
    pages[0].save("pages.tif", save_all=True, append_images=pages[1:])
    frames = list(
        apply_stride(read_pages(InputItem("pages.tif", "video"), "pages.tif", 1, RenderOptions(None, None)), 1)
    )
    assert list_inferred_indices(frames) == [0, 2]
    assert frames[1].image_size == (91, 151)


@pytest.mark.parametrize(("rate", "gap"), [(30, 30), (Fraction(30000, 1001), 29), (2.5, 2), (0.5, 1)])
def test_inference_runs_at_least_once_per_second(rate, gap):
    assert list_inferred_indices(make_live_frames([BACKGROUND[:32, :32]] * 61, float(rate))) == list(range(0, 61, gap))


def test_reuse_limit_uses_source_time_at_any_stride():
    assert list_inferred_indices(encode_and_decode([BACKGROUND[:32, :32]] * 70, stride=10)) == [0, 3, 6]


def test_sources_are_independent_and_still_images_are_not_decoded():
    image_item = InputItem("a.jpg", "image")
    image_frames = [
        Frame(image_item, lambda reserve: pytest.fail("a still image was decoded"), is_last=False) for _ in range(2)
    ]
    first, second = make_live_frames([BACKGROUND] * 2), make_live_frames([BACKGROUND[::-1].copy()] * 2)
    assert list_inferred_indices([first[0], second[0], *image_frames, first[1], second[1]]) == [0, 1, 2, 3]


def test_resized_and_tiny_frames_are_inferred():
    flat = np.zeros((65, 65, 3), np.uint8)
    assert list_inferred_indices(make_live_frames([flat, flat[:64], flat[:64], flat[:1, :1], flat[:1, :1]])) == [
        0,
        1,
        3,
        4,
    ]


def test_unreadable_and_corrupt_frames_are_not_skipped():
    def fail(reserve):
        raise InputError("it is broken")

    frames = make_live_frames([BACKGROUND] * 7)
    frames[1].load, frames[3].load, frames[5].load = fail, None, lambda reserve: (BACKGROUND, "the image is truncated")
    assert list_inferred_indices(frames) == list(range(7))
    assert frames[5].load(skip_reservation)[1] == "the image is truncated"


def test_reference_frame_is_dropped_after_last_frame():
    frames = make_live_frames([BACKGROUND] * 3)
    frames[1].is_last = True
    assert list_inferred_indices(frames) == [0, 2]
