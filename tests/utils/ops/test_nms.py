import itertools
import math

import numpy as np
import pytest
import torch

from benchmarks.nms_baselines import BASELINE_NMS_FUNCTIONS
from utils.core.errors import NonFiniteError
from utils.general import clip_boxes, non_max_suppression, scale_boxes, xywh2xyxy, xyxy2xywh
from utils.ops.detection_filter import DetectionFilter


def make_prediction(*boxes, classes=3, dtype=np.float32):
    """Build a one-image prediction from (x1, y1, x2, y2, score, class) tuples."""
    table = np.array(boxes, np.float64)
    result = np.zeros((1, len(table), 5 + classes))
    result[0, :, :4], result[0, :, 4] = xyxy2xywh(table[:, :4]), 1
    result[0, np.arange(len(table)), 5 + table[:, 5].astype(int)] = table[:, 4]
    return result.astype(dtype)


def compute_reference_overlap(a, b, overlap, method):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    value = intersection and intersection / (sum(areas) - intersection if overlap == "iou" else min(areas))
    if method == "diou" and value:
        squared_distance = ((a[0] + a[2] - b[0] - b[2]) ** 2 + (a[1] + a[3] - b[1] - b[3]) ** 2) / 4
        value -= squared_distance / (
            (max(a[2], b[2]) - min(a[0], b[0])) ** 2 + (max(a[3], b[3]) - min(a[1], b[1])) ** 2
        )
    return value


def run_reference_nms(
    image,
    conf_thres,
    iou_thres,
    classes,
    agnostic,
    multi_label,
    max_det,
    groups,
    per_class_conf,
    per_class_iou,
    method,
    overlap,
):
    image = image.astype(np.float64 if image.dtype == np.float64 else np.float32)
    candidates = []
    for row in image:
        for class_id in range(len(row) - 5) if multi_label else [int(row[5:].argmax())]:
            if row[4] * row[5 + class_id] > per_class_conf.get(class_id, conf_thres) and (
                classes is None or class_id in classes
            ):
                candidates.append(
                    [
                        *(row[:2] - row[2:4] / 2).tolist(),
                        *(row[:2] + row[2:4] / 2).tolist(),
                        float(row[4] * row[5 + class_id]),
                        class_id,
                    ]
                )

    def is_same_group(a, b):
        return agnostic or a[5] == b[5] or any(a[5] in group and b[5] in group for group in groups)

    def is_suppressing(a, b):
        return is_same_group(a, b) and compute_reference_overlap(a, b, overlap, method) > per_class_iou.get(
            a[5], iou_thres
        )

    def decay_score(box, best):
        initial, total = box[6:] or (box[4], 0.0)
        iou = compute_reference_overlap(best, box, overlap, method) * is_same_group(best, box)
        total += iou * iou
        return [*box[:4], initial * math.exp(-total / 0.5), box[5], initial, total]

    kept, remaining = [], list(candidates)
    while remaining and len(kept) < max_det:
        best = remaining.pop(max(range(len(remaining)), key=lambda n: remaining[n][4]))
        if method == "soft":
            remaining = [decay_score(candidate, best) for candidate in remaining]
            remaining = [
                candidate for candidate in remaining if candidate[4] > per_class_conf.get(candidate[5], conf_thres)
            ]
        else:
            remaining = [candidate for candidate in remaining if not is_suppressing(best, candidate)]
        if method == "merge":
            cluster = np.array(
                [candidate for candidate in candidates if candidate is best or is_suppressing(best, candidate)]
            )
            best = [*np.average(cluster[:, :4], 0, cluster[:, 4]), *best[4:]]
        kept.append(best[:6])
    return np.array(kept).reshape(-1, 6)


@pytest.mark.parametrize("seed", range(160))
def test_nms_matches_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    count, classes = rng.choice([0, 1, 30, 150, 700]), rng.choice([1, 3, 6])
    dtype = rng.choice([np.float16, np.float32, np.float32, np.float64])
    prediction = rng.random((2, count, 5 + classes))
    prediction[..., :2] = prediction[..., :2] * rng.choice([10, 200, 2000]) + rng.choice([0, -300, 20_000])
    prediction[..., 2:4] = prediction[..., 2:4] ** rng.choice([0.2, 1, 6]) * rng.choice([20, 300])
    if seed % 3 == 0:  # ties in score, equal boxes, empty boxes, and overlaps exactly at the threshold
        prediction[..., :4], prediction[..., 4:] = (
            (prediction[..., :4] / 8).round() * 8,
            (prediction[..., 4:] * 4).round() / 4,
        )
    prediction = prediction.astype(dtype)
    options = {
        "conf_thres": float(rng.choice([0, 0.125, 0.5])),
        "iou_thres": float(rng.choice([0, 0.25, 0.5, 0.9, 1])),
        "classes": [None, None, [0]][rng.integers(3)],
        "agnostic": rng.random() < 0.3,
        "multi_label": rng.random() < 0.3 and count < 700,
        "max_det": int(rng.choice([1, 20, 10_000])),
        "groups": [[0, 2]] if classes > 2 and rng.random() < 0.4 else [],
        "per_class_conf": {0: 0.375} if rng.random() < 0.3 else {},
        "per_class_iou": {0: 0.125} if rng.random() < 0.3 else {},
        "method": rng.choice(["hard", "hard", "hard", "soft", "diou", "merge"]),
        "overlap": rng.choice(["iou", "iou", "ios"]),
    }
    original = prediction.copy()
    results = non_max_suppression(torch.from_numpy(prediction) if seed % 2 else prediction, **options)
    assert np.array_equal(prediction, original)
    for result, image in zip(results, prediction, strict=True):
        assert isinstance(result, torch.Tensor if seed % 2 else np.ndarray)
        is_exact = options["method"] in ("hard", "diou")
        np.testing.assert_allclose(
            result, run_reference_nms(image, **options), rtol=0 if is_exact else 1e-5, atol=0 if is_exact else 1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("residue", range(3))
def test_soft_nms_is_independent_of_numpy_exp_rounding(monkeypatch, residue):
    """NumPy's AVX-512 `exp` kernel rounds some values differently."""
    exp = np.exp
    monkeypatch.setattr(np, "exp", lambda x: np.where(x.view("i8") % 7 == residue, np.nextafter(exp(x), 0), exp(x)))
    test_nms_matches_reference_implementation(99)


@pytest.mark.parametrize("baseline", BASELINE_NMS_FUNCTIONS)
def test_nms_matches_baseline_per_class_implementations(baseline):
    rng = np.random.default_rng(0)
    top_left = rng.integers(0, 600, (3000, 2))
    table = np.column_stack(
        [top_left, top_left + rng.integers(10, 120, (3000, 2)), rng.permutation(3000) + 1, rng.integers(0, 20, 3000)]
    )
    table = (table / [1, 1, 1, 1, 4096, 1]).astype(np.float32)
    tensor = torch.from_numpy(table)
    kept = BASELINE_NMS_FUNCTIONS[baseline](tensor[:, :4], tensor[:, 4], tensor[:, 5].long(), 0.4567)
    assert 1000 < len(kept) < 3000
    assert np.array_equal(
        non_max_suppression(make_prediction(*table, classes=20), 0, 0.4567, max_det=3000)[0], table[kept]
    )


@pytest.mark.parametrize(
    ("boxes", "options", "expected_classes"),
    [
        ([(7680, 7680, 7780, 7780, 0.9, 0), (0, 0, 100, 100, 0.8, 1)], {}, [0, 1]),
        ([(0, 0, 100, 100, 0.9, 0), (-101, -101, -1, -1, 0.8, 1)], {}, [0, 1]),
        ([(0, 0, 2, 1, 0.9, 0), (0, 0, 1, 1, 0.8, 0)], {"iou_thres": 0.5}, [0, 0]),
        ([(0, 0, 9, 9, 1, 2), (0, 0, 9, 9, 1, 0), (0, 0, 9, 9, 1, 1)], {"agnostic": True}, [2]),
        ([(0, 0, 9, 9, 0.9, 0), (0, 0, 9, 9, 0.8, 1), (0, 0, 9, 9, 0.7, 2)], {"groups": [[0, 1]]}, [0, 2]),
        ([(0, 0, 9, 9, 0.9, 1), (0, 0, 9, 9, 0.8, 0)], {"classes": [0], "max_det": 1, "agnostic": True}, [0]),
        ([(0, 0, 9, 9, 0.4, 0), (20, 0, 29, 9, 0.4, 1)], {"per_class_conf": {0: 0.3, 1: 0.5}}, [0]),
        ([(0, 0, 100, 100, 0.9, 0), (10, 10, 40, 40, 0.8, 0)], {"overlap": "ios"}, [0]),
        # IoU 2/3, minus 20^2 / (120^2 + 100^2) for the distance between centers, is 0.6503.
        ([(0, 0, 100, 100, 0.9, 0), (20, 0, 120, 100, 0.8, 0)], {"method": "diou", "iou_thres": 0.651}, [0, 0]),
        ([(0, 0, 100, 100, 0.9, 0), (20, 0, 120, 100, 0.8, 0)], {"method": "diou", "iou_thres": 0.650}, [0]),
    ],
)
def test_nms_regression_cases(boxes, options, expected_classes):
    assert non_max_suppression(make_prediction(*boxes), **options)[0][:, 5].tolist() == expected_classes


def test_soft_and_merge_nms_match_published_formulas():
    pair = make_prediction((0, 0, 100, 100, 0.9, 0), (20, 0, 120, 100, 0.6, 0))
    assert non_max_suppression(pair, 0.2, method="soft")[0][:, 4] == pytest.approx(
        [0.9, 0.6 * math.exp(-((2 / 3) ** 2) / 0.5)]
    )
    assert non_max_suppression(pair, method="merge")[0][0] == pytest.approx([8, 0, 108, 100, 0.9, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_areas_do_not_overflow(dtype):
    pair = torch.from_numpy(make_prediction((0, 0, 300, 300, 0.9, 79), (2, 2, 302, 302, 0.8, 79), classes=80)).to(dtype)
    (result,) = non_max_suppression((pair, "training output"))
    assert result.dtype == torch.float32 and len(result) == 1


def test_small_duplicates_are_suppressed_with_1200_classes():
    assert (
        len(non_max_suppression(make_prediction((0, 0, 1, 1, 0.9, 1199), (0.3, 0, 1.3, 1, 0.8, 1199), classes=1200))[0])
        == 1
    )


def test_dense_batch_is_limited_only_by_max_det():
    boxes = [(x * 10, y * 10, x * 10 + 8, y * 10 + 8, 0.9, 0) for x, y in itertools.product(range(310), range(100))]
    batch = np.repeat(make_prediction(*boxes, classes=1), 4, axis=0)
    assert [len(rows) for rows in non_max_suppression(batch, max_det=40_000)] == [31_000] * 4
    assert [len(rows) for rows in non_max_suppression(batch)] == [300] * 4


def test_nms_scales_to_identical_boxes_and_long_chains():
    assert len(non_max_suppression(make_prediction(*[(0, 0, 9, 9, 0.9, 0)] * 100_000), max_det=10**6)[0]) == 1
    chain = make_prediction(*[(3 * n, 0, 3 * n + 10, 10, 0.9, 0) for n in range(50_000)])
    assert non_max_suppression(chain, max_det=10**6)[0][:, 0].tolist() == list(range(0, 150_000, 6))


def test_nms_includes_labels_and_scales_mask_coefficients():
    prediction = torch.tensor([[[50.0, 50, 20, 20, 0.5, 0.1, 0.9, 4, -2]]], requires_grad=True)
    (result,) = non_max_suppression(prediction, labels=[torch.tensor([[0.0, 200, 200, 10, 10]])], nm=2)
    np.testing.assert_allclose(result, [[195, 195, 205, 205, 1, 0, 0, 0], [40, 40, 60, 60, 0.45, 1, 2, -1]])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("column", [0, 3, 4, 5, 7])
def test_nan_raises_non_finite_error(column, multi_label):
    prediction = make_prediction((0, 0, 9, 9, 0.9, 0))
    prediction[0, 0, column] = np.nan
    with pytest.raises(NonFiniteError):
        non_max_suppression(prediction, multi_label=multi_label)


@pytest.mark.parametrize("options", [{"conf_thres": 1.5}, {"iou_thres": -1}, {"method": "x"}, {"groups": [[0, 9]]}])
def test_invalid_arguments_raise_value_error(options):
    with pytest.raises(ValueError, match="must be .*, got"):
        non_max_suppression(make_prediction((0, 0, 9, 9, 0.9, 0)), **options)


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_box_conversion_scaling_and_clipping(make_array):
    boxes = make_array([[10.0, 21.0, 50.0, 700.0]])
    assert xyxy2xywh(boxes).tolist() == [[30, 360.5, 40, 679]]
    assert xywh2xyxy(xyxy2xywh(boxes)).tolist() == boxes.tolist()
    assert scale_boxes((448, 640), boxes, (427, 640)).tolist() == [[10, 10.5, 50, 427]]
    clip_boxes(boxes, (100, 30))
    assert boxes.tolist() == [[10, 10.5, 30, 100]]


@pytest.mark.parametrize("seed", range(40))
def test_apply_batch_matches_per_image_apply(seed):
    rng = np.random.default_rng(seed)
    options = {"agnostic": seed % 2, "per_class_iou": {1: 0.2} if seed % 5 else None, "groups": [[0, 2]][: seed % 3]}
    detection_filter = DetectionFilter(
        4, 0.1, 0.45, method=rng.choice(["hard", "hard", "diou", "soft", "merge"]), **options
    )
    counts, max_det = rng.choice([0, 1, 12, 90], 9), rng.choice([5, 1001])
    images = [(rng.random((n, 4), "f4") * 50, rng.random(n, "f4"), rng.random((n, 4), "f4").round(1)) for n in counts]
    kept, image_ids = detection_filter.apply_batch(images, max_det)
    for index, columns in enumerate(images):
        for actual, expected in zip(kept, detection_filter.apply(*columns, max_det), strict=True):
            assert np.array_equal(actual[image_ids == index], expected)
