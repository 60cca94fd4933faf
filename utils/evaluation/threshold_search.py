"""`--suggest`: the flags with the best F1, and what they gain on images that they were not tuned on."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..config.class_names import resolve_class_group, resolve_class_thresholds
from ..config.options import Options
from ..config.shell_quoting import format_class_argument, join_shell_arguments
from ..core.schema import Schema
from ..core.types import Array
from ..ops.iou import compute_overlap
from ..postprocess.filter_factory import build_detection_filter
from ..preprocess.model_interface import ModelConfigLike
from .text_tables import TERMINAL_WIDTH, truncate_middle
from .threshold_trials import ClassGroups, MatchResults, NmsEvaluator, NmsParams

CONF_THRESHOLD_GRID = tuple(round(0.05 * step, 2) for step in range(1, 19))  # finer steps would only fit noise
IOU_THRESHOLD_GRID = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
# In standard errors. Heuristics: each class is another chance to fit noise, so a change for one needs more.
MIN_Z_SCORE, MIN_CLASS_Z_SCORE = 1.0, 2.0
CONFUSION_IOU_THRESHOLD, MAX_CONFUSED_PAIRS = 0.5, 10  # boxes of two classes that overlap so much may be one object


class MatchCounts(NamedTuple):
    """Each is (images,)."""

    true_positives: Array
    detection_counts: Array
    label_counts: Array

    @property
    def f1(self) -> float:
        return float(2 * self.true_positives.sum() / max(self.detection_counts.sum() + self.label_counts.sum(), 1))

    def compute_f1_gains(self, baseline: "MatchCounts") -> Array:
        """Return each image's contribution to the F1 gain over `baseline`, as (images,)."""
        change = 2 * (self.true_positives - baseline.true_positives) - baseline.f1 * (
            self.detection_counts - baseline.detection_counts
        )
        return change / max(self.detection_counts.sum() + self.label_counts.sum(), 1)


class ThresholdSearch:
    """Greedy search for the confidence and NMS parameters with the best F1.

    A change is accepted only if its gain is significant relative to the variance between images. A small dataset
    therefore changes few parameters, and a rare class keeps the common threshold.
    """

    def __init__(self, evaluator: NmsEvaluator, initial_params: NmsParams) -> None:
        self._evaluator, self._initial_params = evaluator, initial_params
        self._label_counts = np.array(
            [(~cached_image.ground_truth.is_crowd).sum() for cached_image in evaluator.images]
        )
        # An export with NMS inside rules out the thresholds beyond its own.
        self._conf_thresholds = [
            threshold for threshold in CONF_THRESHOLD_GRID if threshold >= evaluator.model_config.embedded_conf_thres
        ]
        self._iou_thresholds = [
            threshold for threshold in IOU_THRESHOLD_GRID if threshold <= evaluator.model_config.embedded_iou_thres
        ]
        self._get_confused_pairs = cache(self._find_confused_pairs)

    def find_best_params(self, image_mask: Array) -> NmsParams:
        """Search on the images that the (images,) boolean `image_mask` selects."""
        nms_params = self._tune_conf_threshold(self._initial_params, image_mask)
        # The best confidence threshold depends on NMS, so it is tuned for each variant.
        nms_variants = [
            (iou, agnostic) for agnostic in (False, True) for iou in (nms_params.iou_thres, *self._iou_thresholds)
        ]
        alternatives = (nms_params._replace(iou_thres=iou, agnostic_nms=agnostic) for iou, agnostic in nms_variants)
        nms_params = self._select_improvement(
            nms_params,
            (self._tune_conf_threshold(params, image_mask) for params in alternatives),
            image_mask,
            MIN_Z_SCORE,
        )
        if nms_params.agnostic_nms:
            nms_params = nms_params._replace(nms_groups=())
        else:
            pairs = Counter(
                pair
                for image_index in np.flatnonzero(image_mask).tolist()
                for pair in self._get_confused_pairs(image_index)
            )
            for pair, _ in pairs.most_common(MAX_CONFUSED_PAIRS):
                grouped = nms_params._replace(nms_groups=_merge_groups(nms_params.nms_groups, pair))
                nms_params = self._select_improvement(nms_params, [grouped], image_mask, MIN_CLASS_Z_SCORE)
        return self._tune_class_thresholds(nms_params, image_mask)

    def compute_exact_counts(self, nms_params: NmsParams, image_mask: Array) -> MatchCounts:
        """Count matches of the detections that detect.py would give. Images outside `image_mask` count 0."""
        image_matches = [
            self._evaluator.match_image(image_index, nms_params) for image_index in np.flatnonzero(image_mask).tolist()
        ]
        matches = MatchResults(*map(np.concatenate, zip(*image_matches, strict=True)))
        return self._count_matches(matches, np.ones(len(matches.image_index), bool), image_mask)

    def _estimate_counts(self, nms_params: NmsParams, image_mask: Array) -> MatchCounts:
        """Approximate the counts from one NMS run at `min_score`: a box only suppresses lower-scoring ones."""
        matches = self._get_matches(nms_params)
        thresholds = np.full(len(self._evaluator.names), nms_params.conf_thres, np.float32)
        thresholds[[class_id for class_id, _ in nms_params.per_class_conf]] = [
            value for _, value in nms_params.per_class_conf
        ]
        return self._count_matches(matches, matches.confidence > thresholds[matches.class_id], image_mask)

    def _get_matches(self, nms_params: NmsParams) -> MatchResults:
        return self._evaluator.get_matches(nms_params._replace(conf_thres=self._evaluator.min_score, per_class_conf=()))

    def _count_matches(self, matches: MatchResults, keep_mask: Array, image_mask: Array) -> MatchCounts:
        true_positives = np.bincount(
            matches.image_index[keep_mask & matches.is_true_positive], minlength=len(image_mask)
        )
        detection_counts = np.bincount(matches.image_index[keep_mask], minlength=len(image_mask))
        return MatchCounts(true_positives * image_mask, detection_counts * image_mask, self._label_counts * image_mask)

    def _select_improvement(
        self, nms_params: NmsParams, alternatives: Iterable[NmsParams], image_mask: Array, min_z_score: float
    ) -> NmsParams:
        """Return the alternative whose gain minus `min_z_score` standard errors is highest, if positive.

        Returns `nms_params` otherwise.
        """
        baseline, best_params, max_gain = self._estimate_counts(nms_params, image_mask), nms_params, 1e-9
        for alternative in alternatives:
            gains = self._estimate_counts(alternative, image_mask).compute_f1_gains(baseline)
            if (gain_lower_bound := gains.sum() - min_z_score * np.linalg.norm(gains)) > max_gain:
                best_params, max_gain = alternative, gain_lower_bound
        return best_params

    def _tune_conf_threshold(self, nms_params: NmsParams, image_mask: Array) -> NmsParams:
        return self._select_improvement(
            nms_params,
            (nms_params._replace(conf_thres=threshold) for threshold in self._conf_thresholds),
            image_mask,
            MIN_Z_SCORE,
        )

    def _tune_class_thresholds(self, nms_params: NmsParams, image_mask: Array) -> NmsParams:
        matches = self._get_matches(nms_params)
        for class_id in np.unique(matches.class_id[image_mask[matches.image_index]]).tolist():
            tables = (dict(nms_params.per_class_conf) | {class_id: value} for value in self._conf_thresholds)
            alternatives = [nms_params._replace(per_class_conf=tuple(sorted(table.items()))) for table in tables]
            nms_params = self._select_improvement(nms_params, alternatives, image_mask, MIN_CLASS_Z_SCORE)
        return nms_params

    def _find_confused_pairs(self, image_index: int) -> list[tuple[int, int]]:
        """The pairs of classes that share an object, when each class is suppressed alone."""
        detections = self._evaluator.filter_detections(image_index, self._initial_params._replace(agnostic_nms=False))
        corners = detections.xyxy.T.astype(np.float64)
        overlapping = np.argwhere(compute_overlap(corners[:, :, None], corners[:, None]) > CONFUSION_IOU_THRESHOLD)
        return sorted({(a, b) for a, b in detections.class_id[overlapping].tolist() if a < b})


def _merge_groups(groups: ClassGroups, pair: tuple[int, int]) -> ClassGroups:
    intersecting_groups = [group for group in groups if set(group) & set(pair)]
    return tuple(
        sorted(
            [
                *(group for group in groups if group not in intersecting_groups),
                tuple(sorted(set(pair).union(*intersecting_groups))),
            ]
        )
    )


FOLD_COUNT = 5
HOLDOUT_BLOCK_COUNT = 20  # neighboring files are often frames of one scene, so they are held out together
MIN_SUGGESTION_IMAGES = 10  # two for each fold
SIGNIFICANCE_Z_SCORE = 1.645  # standard errors: chance alone gives such a gain one time in twenty


class Suggestion(NamedTuple):
    """F1 is in percent, at IoU 0.5, over all classes together."""

    weights: str
    image_count: int
    flags: list[str]  # empty unless the gain is significant
    baseline_f1: float | None = None  # None if there are too few images
    f1_held_out: float | None = None  # each image with settings that were tuned without it
    standard_error: float | None = None  # of the difference

    def format_lines(self) -> list[str]:
        title = f"Suggestion for {truncate_middle(self.weights, TERMINAL_WIDTH - 16)}:"
        if self.baseline_f1 is None or self.f1_held_out is None:
            return [
                title,
                f"No gain can be shown on {self.image_count} images: --suggest needs at least {MIN_SUGGESTION_IMAGES}.",
            ]
        scores = (
            f"F1 goes from {self.baseline_f1:.1f} to {self.f1_held_out:.1f} on images that were not tuned on "
            f"({self.f1_held_out - self.baseline_f1:+.1f}, standard error {self.standard_error:.1f})."
        )
        if not self.flags:
            return [title, scores, f"That is no gain that {self.image_count} images can show: keep your settings."]
        return [title, scores, "Give detect.py these flags:", f"  {join_shell_arguments(self.flags)}"]


SUGGESTION_SCHEMA = Schema(  # an entry of "suggestions" in results.json
    Suggestion,
    {
        "weights": "weights",
        "image_count": "images",
        "flags": "flags",
        "baseline_f1": "f1_before",
        "f1_held_out": "f1_held_out",
        "standard_error": "standard_error",
    },
)


def get_initial_params(options: Options, model_config: ModelConfigLike, names: Sequence[str]) -> NmsParams:
    """Return the parameters that detect.py would use with `options`."""
    detection_filter = build_detection_filter(options, model_config, names)
    by_class = resolve_class_thresholds(options.per_class_conf, names, "--per-class-conf")
    groups = [tuple(sorted(resolve_class_group(group, names, "--nms-groups"))) for group in options.nms_groups]
    iou = detection_filter.iou_thres if detection_filter.applies_nms else None
    return NmsParams(
        detection_filter.conf_thres, tuple(sorted(by_class.items())), iou, options.agnostic_nms, tuple(groups)
    )


def get_search_min_score(initial_params: NmsParams) -> float:
    return min(
        CONF_THRESHOLD_GRID[0], initial_params.conf_thres, *(value for _, value in initial_params.per_class_conf)
    )


def suggest_thresholds(weights: str, evaluator: NmsEvaluator, initial_params: NmsParams) -> Suggestion:
    """The gain is that of the search, by cross-validation. The flags then come from a search on all the images."""
    image_count = len(evaluator.images)
    if image_count < MIN_SUGGESTION_IMAGES:
        return Suggestion(weights, image_count, [])
    evaluator.images.sort(key=lambda cached_image: cached_image.result.source)
    search, all_images_mask = ThresholdSearch(evaluator, initial_params), np.ones(image_count, bool)
    folds = np.arange(image_count) * min(HOLDOUT_BLOCK_COUNT, image_count) // image_count % FOLD_COUNT
    held_out = [
        search.compute_exact_counts(search.find_best_params(folds != fold), folds == fold) for fold in range(FOLD_COUNT)
    ]
    baseline, tuned = (
        search.compute_exact_counts(initial_params, all_images_mask),
        MatchCounts(*np.sum(held_out, axis=0)),
    )
    gains = tuned.compute_f1_gains(baseline)
    standard_error = float(np.linalg.norm(gains - gains.mean()))
    best_params = (
        search.find_best_params(all_images_mask)
        if gains.sum() > SIGNIFICANCE_Z_SCORE * standard_error
        else initial_params
    )
    flags = [] if best_params == initial_params else params_to_flags(best_params, evaluator.names)
    return Suggestion(weights, image_count, flags, 100 * baseline.f1, 100 * tuned.f1, 100 * standard_error)


def params_to_flags(nms_params: NmsParams, names: Sequence[str]) -> list[str]:
    flags = ["--conf-thres", f"{nms_params.conf_thres:g}"]
    if nms_params.per_class_conf:
        flags += [
            "--per-class-conf",
            *(f"{_format_class_reference(x, names)}={value:g}" for x, value in nms_params.per_class_conf),
        ]
    if nms_params.iou_thres is not None:
        flags += ["--iou-thres", f"{nms_params.iou_thres:g}"]
    if nms_params.agnostic_nms:
        flags.append("--agnostic-nms")
    if nms_params.nms_groups:
        flags += [
            "--nms-groups",
            *(
                ",".join(_format_class_reference(class_id, names) for class_id in group)
                for group in nms_params.nms_groups
            ),
        ]
    return flags


def _format_class_reference(class_id: int, names: Sequence[str]) -> str:
    """Return the class name, or the id if the name is duplicated or stdout cannot encode it."""
    name, encoding = names[class_id], getattr(sys.stdout, "encoding", None) or "utf-8"
    is_encodable = name.encode(encoding, "replace").decode(encoding) == name
    return format_class_argument(class_id, name) if is_encodable and names.count(name) == 1 else str(class_id)
