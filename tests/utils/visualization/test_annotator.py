import itertools
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.helpers import make_scene
from utils.config.options import Options
from utils.engine.result import Result
from utils.postprocess.detections import Detections
from utils.postprocess.masks import Mask
from utils.sources.frame import Frame, InputItem
from utils.visualization import label_layout, labels
from utils.visualization.annotator import Annotator
from utils.visualization.labels import DEFAULT_PALETTE, TextRenderer, get_track_color

NAMES = ["person", "bicycle", "car"]
IMAGE_SIZE = (480, 640)


def make_detections(boxes, **columns):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    columns = {"confidence": np.linspace(0.9, 0.3, len(boxes)), "class_id": np.zeros(len(boxes), int)} | columns
    return Detections(boxes, class_names=NAMES, **columns)


def make_random_detections(count, size=IMAGE_SIZE, sides=(20, 200), seed=0):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-10, size[::-1], (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(*sides, (count, 2))]).clip(0, size[::-1] * 2)
    return make_detections(boxes, class_id=rng.integers(0, 3, count))


def draw_image(detections, size=IMAGE_SIZE, names=NAMES, **options):
    image = make_scene(size=size)
    Annotator(Options(**options), names).draw_detections(image, detections)
    return image


def get_changed_mask(image):
    return (image != 110).any(2)


@pytest.fixture
def texts(monkeypatch):
    """Record the text and rectangle of each label or caption that is drawn."""
    drawn_texts, plan = [], TextRenderer.plan_label

    def record_label(self, image, text, rect, color):
        drawn_texts.append((text, rect))
        return plan(self, image, text, rect, color)

    monkeypatch.setattr(TextRenderer, "plan_label", record_label)
    return drawn_texts


def draw_frames(frames, texts, **results):
    """Draw `frames`, and return each frame's label rectangles by class name."""
    annotator, video, rects = Annotator(Options(hide_conf=True), NAMES), InputItem("v.mp4", "video"), []
    for detections in frames:
        texts.clear()
        annotator.draw_result(
            image := make_scene(size=IMAGE_SIZE), Result(Frame(video, None, is_last=False), detections, **results)
        )
        rects.append(dict(texts))
    return rects, image


@pytest.mark.parametrize(("count", "size"), [(20, IMAGE_SIZE), (1000, IMAGE_SIZE), (60, (1080, 1920)), (8, (40, 50))])
def test_labels_are_within_image_and_do_not_overlap(texts, count, size):
    for seed in range(5):
        texts.clear()
        draw_image(make_random_detections(count, size, seed=seed), size)
        coverage_counts = np.zeros(size, int)
        for _, (left, top, right, bottom) in texts:
            assert 0 <= left < right <= size[1] and 0 <= top < bottom <= size[0]
            coverage_counts[top:bottom, left:right] += 1
        assert coverage_counts.max() == 1
        assert len(texts) == count or count not in (20, 60)


def test_coincident_boxes_keep_all_labels(texts):
    draw_image(make_detections([(300, 200, 330, 230)] * 10))
    assert len({rect for _, rect in texts}) == 10


def test_text_and_lines_follow_size_of_image(texts):
    small = draw_image(make_detections([(100, 100, 300, 300)]))
    large = draw_image(make_detections([(625, 625, 1875, 1875)]), (3000, 4000))
    small_height, large_height = (rect[3] - rect[1] for _, rect in texts)
    assert 14 <= small_height <= 20 and 60 <= large_height <= 100
    assert get_changed_mask(small)[200, :200].sum() == 2 and get_changed_mask(large)[1200, :1200].sum() > 6


def test_crowded_image_has_legend_and_bounded_label_coverage(texts):
    image = draw_image(make_random_detections(500, sides=(10, 20)))
    assert [text for text, _ in texts[:3]] == NAMES and all(len(text) == 4 for text, _ in texts[3:])
    assert get_changed_mask(image).mean() < 0.15


@pytest.mark.parametrize("overlapping", [False, True])
def test_layout_cost_per_label_is_constant(monkeypatch, texts, overlapping):
    lookup_counter, is_free = itertools.count(), label_layout._OccupancyGrid.is_free
    monkeypatch.setattr(
        label_layout._OccupancyGrid, "is_free", lambda *arguments: next(lookup_counter) >= 0 and is_free(*arguments)
    )
    draw_frames(
        [make_detections([(300, 200, 330, 230)] * 1000) if overlapping else make_random_detections(1000)] * 2, texts
    )
    assert next(lookup_counter) < 2 * 1000 * 2 * len(label_layout.ADJACENT_ANCHORS)


@pytest.mark.parametrize("tracked", [False, True])
def test_anchors_are_stable_under_jitter_and_reordering(texts, tracked):
    rng, boxes = np.random.default_rng(0), np.array([(100, 100, 160, 300), (110, 104, 170, 300), (146, 98, 220, 300)])
    frames = []
    for _ in range(60):
        order = rng.permutation(3)
        moved = boxes[order] + rng.integers(-2, 3, (3, 4))
        frames.append(make_detections(moved, class_id=order, track_id=order if tracked else None))
    rects, _ = draw_frames(frames, texts)
    steps = [np.abs(np.subtract(a[name], b[name])).max() for a, b in itertools.pairwise(rects) for name in a]
    assert len(steps) == 3 * 59 and sum(step > 5 for step in steps) <= 3


def test_label_returns_to_preferred_anchor_after_hysteresis(texts):
    both = make_detections([(100, 100, 200, 300)] * 2, class_id=np.array([0, 1]))
    rects, _ = draw_frames([both] + [both[1]] * 30, texts)
    assert rects[10]["bicycle"] == rects[0]["bicycle"] and rects[-1]["bicycle"][:2] == rects[0]["person"][:2]


def test_tracks_have_distinct_colors_and_trails(texts):
    tracks = make_detections([(100, 100, 200, 300), (300, 100, 400, 300)], track_id=np.array([1, 2]))
    _, image = draw_frames([tracks], texts, trails={1: np.array([(150, 400), (150, 200)]), 2: np.array([(350, 200)])})
    colors = [tuple(image[y, x]) for x, y in ((100, 200), (150, 350), (300, 200))]
    assert colors == [get_track_color(1), get_track_color(1), get_track_color(2)] and colors[0] != colors[2]


def test_explicit_line_thickness_matches_yolov5():
    expected, blue = make_scene(size=IMAGE_SIZE), DEFAULT_PALETTE[0]
    cv2.rectangle(expected, (100, 100), (200, 300), blue, 3, cv2.LINE_AA)
    length, height = cv2.getTextSize("person 0.90", 0, 1, 2)[0]
    cv2.rectangle(expected, (100, 100), (100 + length, 97 - height), blue, -1, cv2.LINE_AA)
    cv2.putText(expected, "person 0.90", (100, 98), 0, 1, (255, 255, 255), 2, cv2.LINE_AA)
    assert np.array_equal(draw_image(make_detections([(100, 100, 200, 300)]), line_thickness=3), expected)


@pytest.mark.parametrize("thickness", [None, 3])
def test_mask_tints_each_of_its_parts_and_nothing_else(thickness):
    pixels = np.zeros((200, 300), bool)
    pixels[20:80, 20:80] = pixels[120:180, 200:280] = True
    box = make_detections([(100, 100, 400, 300)] * 2)
    masks = np.array([Mask(100, 100, pixels), Mask(100, 100, pixels[:0, :0])])
    tinted = draw_image(replace(box, masks=masks), line_thickness=thickness, hide_labels=True)
    unlabeled_image = draw_image(box, line_thickness=thickness, hide_labels=True)
    assert np.array_equal((tinted != unlabeled_image).any(2), masks[0].full(IMAGE_SIZE))


def test_many_masks_take_memory_of_one():
    size, disc = (1500, 2000), cv2.circle(np.zeros((500, 500), np.uint8), (250, 250), 240, 1, -1) > 0
    masks = np.array([Mask(10 * n, 5 * n, disc) for n in range(100)])
    image, annotator = make_scene(size=size), Annotator(Options(), NAMES)
    tracemalloc.start()
    annotator.draw_detections(image, make_detections([mask.box for mask in masks], masks=masks))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 2


@pytest.mark.parametrize(("count", "values"), [(1, 2), (5, 3), (17, 2), (17, 3), (21, 3)])
def test_keypoints_of_any_count(count, values):
    points = np.array([(30 + 28 * n, 200 + n % 2 * 100, 0.9) for n in range(count)], np.float32)[:, :values]
    points[3:4, 2:] = 0.2
    points[4:5] = np.nan
    image = get_changed_mask(draw_image(make_detections([(0, 0, 640, 480)], keypoints=points[None]), hide_labels=True))
    displayed = [image[200 + n % 2 * 100, 30 + 28 * n] for n in range(count)]
    assert displayed == [n != 4 and (n != 3 or values == 2) for n in range(count)]
    assert image[240:260, 10:-10].any() == (count == 17)  # a skeleton joins the two rows


@pytest.mark.parametrize("angle", [0, 30, 45, 90, 135])
def test_oriented_box_is_rotated_and_label_is_adjacent(texts, angle):
    corners = cv2.boxPoints(((320, 240), (300, 60), angle))
    image = get_changed_mask(draw_image(make_detections([*corners.min(0), *corners.max(0)], corners=corners[None])))
    [(_, (left, _, _, bottom))] = texts
    assert all(image[y, x] for x, y in corners.round().astype(int))
    assert abs(cv2.pointPolygonTest(corners, (left, bottom), True)) < 2


def test_classifier_lists_its_best_classes_and_draws_no_box(texts):
    classifications = make_detections([(0, 0, 640, 480)] * 3, class_id=np.array([2, 0, 1]), task="classify")
    assert not get_changed_mask(draw_image(classifications))[100:].any()
    assert [text for text, _ in texts] == ["car 0.90", "person 0.60", "bicycle 0.30"]
    assert not get_changed_mask(draw_image(classifications, hide_labels=True)).any()


@pytest.mark.parametrize("size", [(1, 1), (3, 700), (700, 3), IMAGE_SIZE])
@pytest.mark.parametrize("name", ["", "x" * 400, "кот", "a\nb"])
def test_edge_case_sizes_boxes_and_names(size, name):
    boxes = make_detections([(0, 0, 0, 0), (0, 0, *size[::-1]), (*size[::-1], *size[::-1])])
    assert get_changed_mask(draw_image(boxes, size, [name])).any()


@pytest.mark.parametrize("size", [IMAGE_SIZE, (12, 300), (200, 60)])
def test_cached_label_patches_equal_direct_rendering(size, monkeypatch):
    detections, names = make_random_detections(12, size), ["person", "jÅg|_", "человек"]
    actual = draw_image(detections, size, names)
    monkeypatch.setattr(labels, "MAX_PATCH_PIXELS", 0)
    np.testing.assert_array_equal(actual, draw_image(detections, size, names))


def test_batch_drawing_equals_drawing_each_image():
    sizes, box_counts = [IMAGE_SIZE, (100, 120), (1200, 1600), IMAGE_SIZE], [7, 0, 30, 1]
    batch = [make_random_detections(count, size, (5, 200)) for count, size in zip(box_counts, sizes, strict=True)]
    images = [make_scene(size=size) for size in sizes]
    results = [Result(Frame(InputItem("a.jpg", "image"), None), detections) for detections in batch]
    Annotator(Options(), NAMES).draw_results(list(zip(images, results, strict=True)))
    for image, detections, size in zip(images, batch, sizes, strict=True):
        np.testing.assert_array_equal(image, draw_image(detections, size))
