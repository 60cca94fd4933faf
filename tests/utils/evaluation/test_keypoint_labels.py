"""Label rows that read both as polygons and as boxes with keypoints."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import write_image
from utils.core.errors import UsageError
from utils.evaluation.dataset import read_dataset


def read_rows(rows, extra_yaml=""):
    write_image("images/a.png")
    Path("labels").mkdir(exist_ok=True)
    Path("labels/a.txt").write_text("".join(f"0 {' '.join(map(str, np.ravel(row)))}\n" for row in rows))
    Path("data.yaml").write_text("val: images\nnames: [red]\n" + extra_yaml)
    (ground_truth,) = read_dataset("data.yaml", None, None, "val").ground_truths.values()
    return ground_truth


@pytest.mark.parametrize("keypoint_count", [1, 2, 4, 17])
def test_two_value_keypoints_need_kpt_shape(keypoint_count):
    generator = np.random.default_rng(keypoint_count)
    centers, sizes = generator.uniform(0.3, 0.7, (20, 1, 2)), generator.uniform(0.1, 0.5, (20, 1, 2))
    keypoints = centers + sizes * generator.uniform(-0.5, 0.5, (20, keypoint_count, 2))
    keypoints[::5, 0] = 0
    rows = np.concatenate([centers, sizes, keypoints], axis=1)
    with pytest.raises(UsageError, match=rf"a.txt.*kpt_shape: \[{keypoint_count}, 2\]"):
        read_rows(rows)
    assert read_rows(rows, f"kpt_shape: [{keypoint_count}, 2]").keypoints.shape == (20, keypoint_count, 3)


def test_oriented_boxes_and_varied_polygons_are_accepted():
    square = [0.4, 0.4, 0.5, 0.4, 0.5, 0.5, 0.4, 0.5]
    assert len(read_rows([square]).class_ids) == 1
    assert len(read_rows([square, [*square, 0.45, 0.45]]).class_ids) == 2
