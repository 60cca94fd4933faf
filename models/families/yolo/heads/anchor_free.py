"""Ultralytics' anchor-free heads, which regress the distances from a cell's center to each side of its box."""

import math
from dataclasses import replace

import numpy as np

from ....arrays import corners_to_xywh, get_array_module, sigmoid, softmax
from ....config import ULTRALYTICS_CONFIG
from ....errors import ModelError
from ....ops import Ops, SparseOps, Tensor
from ..module import PickledModule
from .base import AnchorPoints, GridHead, LogitGatherer
from .branches import HeadBranch, PrototypeBranch, SelectedCells

MAX_KEYPOINTS = 10_000  # a limit far above real models; a face mesh has 478
ANCHOR_FREE_CHILD_NAMES = {"cv2", "cv3", "cv4", "cv4_kpts", "cv4_sigma", "dfl", "proto", "flow_model"}


class AnchorFreeHead(GridHead):
    """The Detect head of YOLOv5u, v8, 11 and 26, or their Segment and Pose heads with boxes only."""

    base_config = ULTRALYTICS_CONFIG
    _task_branches: list[HeadBranch] | None = None  # the task-specific branch of each level

    def __init__(self, module: PickledModule) -> None:
        module.validate_structure(
            {name.removeprefix("one2one_") for name in module.children} <= ANCHOR_FREE_CHILD_NAMES,
            f"expected only the branches {', '.join(sorted(ANCHOR_FREE_CHILD_NAMES))}",
        )
        super().__init__(module)
        self.anchors = np.zeros((len(self.strides), 1, 2), np.float32)  # one sizeless anchor per cell
        self.needs_nms = "cv2" in module.children  # a fused YOLO26 has only its one-to-one head
        self._bin_count = module.get_int("reg_max", 256)
        self._box_branches = self._build_branches(module, "cv2", 4 * self._bin_count)
        self._class_branches = [branch.build_layer() for branch in self._get_level_modules(module, "cv3")]

    def _get_level_modules(self, module: PickledModule, name: str) -> list[PickledModule]:
        """Return the module of each level in the branch `name`, from the one-to-many or the one-to-one head."""
        name = name if self.needs_nms else f"one2one_{name}"
        levels = list(module.get_child(name, "torch.nn.ModuleList").children.values())
        module.validate_structure(
            len(levels) == len(self.strides), f"expected {len(self.strides)} levels, one per stride, got {len(levels)}"
        )
        return levels

    def _build_branches(
        self, module: PickledModule, name: str, output_channels: int, output_name: str | None = None
    ) -> list[HeadBranch]:
        """`output_name` is the child with the output layers, if the checkpoint stores them separately."""
        layers = [list(level.children.values()) for level in self._get_level_modules(module, name)]
        if output_name:
            layers = [
                [*stem, last] for stem, last in zip(layers, self._get_level_modules(module, output_name), strict=True)
            ]
        branches = list(map(HeadBranch, layers))
        module.validate_structure(
            all(branch.output_channels == output_channels for branch in branches),
            f"expected {output_channels} output channels in {name}",
        )
        return branches

    def select_cells(self, ops: SparseOps, level: int, x: Tensor, min_logit: Tensor) -> tuple[Tensor, Tensor]:
        class_logits = self._compute_class_logits(ops, level, x)
        selected = SelectedCells(ops, x, ops.channel_max(class_logits), min_logit)
        parts = [self._box_branches[level](ops, selected), ops.gather_cells(class_logits, selected.cells)]
        if self._task_branches:
            parts.append(self._task_branches[level](ops, selected))
        return selected.cells, ops.concat(parts)

    def compute_dense_scores(self, ops: Ops, level: int, x: Tensor) -> tuple[Tensor, LogitGatherer]:
        class_logits = self._compute_class_logits(ops, level, x)
        maps = [self._box_branches[level].compute_dense_logits(ops, x), class_logits]
        if self._task_branches:
            maps.append(self._task_branches[level].compute_dense_logits(ops, x))
        parts = list(map(ops.to_tokens, maps))
        return ops.channel_max(class_logits), lambda image_indices, cells: ops.concat(
            [part[image_indices, cells] for part in parts]
        )

    def _compute_class_logits(self, ops: Ops, level: int, x: Tensor) -> Tensor:
        class_logits = self._class_branches[level](ops, x)
        if ops.size(class_logits, 1) != self.class_count:
            raise ModelError(f"the head must output {self.class_count} class scores, got {ops.size(class_logits, 1)}")
        return class_logits

    def decode_logits(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        array_module, class_offset = get_array_module(logits), 4 * self._bin_count
        distances, extras_offset = logits[:, :class_offset], class_offset + self.class_count
        if self._bin_count > 1:
            bins = array_module.arange(self._bin_count, dtype=logits.dtype, device=logits.device)
            distances = (softmax(distances.reshape(-1, 4, self._bin_count)) * bins).sum(2)
        extras = self._decode_extras(logits[:, extras_offset:], anchor_points)
        boxes = self._decode_boxes(distances, anchor_points.cells + 0.5, extras) * anchor_points.strides
        objectness = array_module.ones_like(boxes[:, :1])
        return array_module.concatenate(
            [boxes, objectness, sigmoid(logits[:, class_offset:extras_offset]), extras], axis=1
        )

    def _decode_extras(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        return logits

    def _decode_boxes(self, distances: Tensor, centers: Tensor, extras: Tensor) -> Tensor:
        """Convert (n, 4) left, top, right and bottom distances to centers and sizes, all in cells."""
        return corners_to_xywh(centers - distances[:, :2], centers + distances[:, 2:])


class AnchorFreeMaskHead(AnchorFreeHead):
    """Segment and Segment26."""

    base_config = replace(ULTRALYTICS_CONFIG, task="segment")
    boxes_only_head = AnchorFreeHead

    def __init__(self, module: PickledModule) -> None:
        super().__init__(module)
        self.prototypes = PrototypeBranch(module)
        self._task_branches = self._build_branches(module, "cv4", self.prototypes.prototype_count)


class PoseHead(AnchorFreeHead):
    """Pose and Pose26."""

    base_config = replace(ULTRALYTICS_CONFIG, task="pose")
    boxes_only_head = AnchorFreeHead

    def __init__(self, module: PickledModule) -> None:
        super().__init__(module)
        keypoint_count, value_count = module.get_ints("kpt_shape", 2, MAX_KEYPOINTS)
        module.validate_structure(
            keypoint_count and value_count in (2, 3),
            f"kpt_shape must be (n, 2) or (n, 3), got {keypoint_count, value_count}",
        )
        self.base_config, self._keypoint_shape = (
            replace(self.base_config, keypoint_shape=(keypoint_count, value_count)),
            (keypoint_count, value_count),
        )
        self._is_yolo26 = module.class_name == "Pose26"
        self._task_branches = self._build_branches(
            module, "cv4", keypoint_count * value_count, "cv4_kpts" if self._is_yolo26 else None
        )

    def _decode_extras(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        step, points = self._keypoint_shape[1], sigmoid(logits)  # the sigmoid decodes visibility; x and y follow
        for axis in range(2):
            offsets = logits[:, axis::step] + 0.5 if self._is_yolo26 else logits[:, axis::step] * 2
            points[:, axis::step] = (offsets + anchor_points.cells[:, axis, None]) * anchor_points.strides
        return points


class OrientedBoxHead(AnchorFreeHead):
    """OBB and OBB26."""

    base_config = replace(ULTRALYTICS_CONFIG, task="obb")

    def __init__(self, module: PickledModule) -> None:
        super().__init__(module)
        self._is_yolo26 = module.class_name == "OBB26"
        self._task_branches = self._build_branches(module, "cv4", 1)

    def _decode_extras(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        return logits if self._is_yolo26 else (sigmoid(logits) - 0.25) * math.pi

    def _decode_boxes(self, distances: Tensor, centers: Tensor, extras: Tensor) -> Tensor:
        """`distances` are along the box's rotated axes."""
        array_module, left_top, right_bottom = get_array_module(distances), distances[:, :2], distances[:, 2:]
        shift, cos, sin = (right_bottom - left_top) / 2, array_module.cos(extras), array_module.sin(extras)
        shift_x, shift_y = shift[:, :1], shift[:, 1:]
        rotated_shift = array_module.concatenate([shift_x * cos - shift_y * sin, shift_x * sin + shift_y * cos], axis=1)
        return array_module.concatenate([centers + rotated_shift, left_top + right_bottom], axis=1)
