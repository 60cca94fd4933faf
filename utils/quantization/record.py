"""An int8 calibration, as stored in the cache and in a run directory."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core.errors import UsageError, describe_error
from ..core.schema import Schema
from ..core.text import format_count
from ..ops.iou import compute_area, compute_overlap
from ..ops.rotated import compute_rotated_overlap
from ..postprocess.detections import Detections
from ..postprocess.masks import Mask
from ..preprocess.model_interface import ModelLike

# Protocols for models/quantization.py, which `utils` cannot import. mypy checks conformance in detect.py.


class CacheFileLike(Protocol):
    def read(self) -> memoryview | None: ...
    def write(self, data: bytes) -> None: ...


class CalibrationRecorderLike(ModelLike, Protocol):
    def generate_plans(self, headroom: int, on_progress: Callable[[float], object]) -> Iterator[tuple[str, float]]: ...


class QuantizableModelLike(ModelLike, Protocol):
    """A model that was loaded with `int8`."""

    def to_fp32(self) -> ModelLike: ...
    def create_recorder(self) -> CalibrationRecorderLike: ...
    def to_int8(self, plans: str) -> ModelLike: ...
    def get_cache_file(self, key: object) -> CacheFileLike: ...


MIN_REFERENCE_SCORE = 0.4  # heuristic: far enough above the threshold that a lost box is not a rounding effect
MIN_MATCH_SCORE = 0.25  # the default threshold
AGREEMENT_IOU_THRESHOLD = 0.5  # as for AP50, also of masks and oriented boxes
# Mean distance over the square root of the box's area. COCO's OKS of 0.5 allows about this for people.
MAX_KEYPOINT_DISTANCE = 0.1
MIN_COMPARED_VISIBILITY = 0.5  # the position of a less visible keypoint is unreliable


class DetectionAgreement(NamedTuple):
    """How many of a reference model's confident boxes another model also detects."""

    matched_count: int
    reference_count: int

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Detections, Detections]]) -> "DetectionAgreement":
        """Count over each image's (reference, other) detections. A box matches if one of its class overlaps it.

        Masks, keypoints or oriented boxes must match too. A classifier's boxes are all the full image.
        """
        matched_count = reference_count = 0
        for reference, other in pairs:
            expected, actual = (
                reference[reference.confidence > MIN_REFERENCE_SCORE],
                other[other.confidence > MIN_MATCH_SCORE],
            )
            overlaps = compute_overlap(expected.xyxy.T[:, :, None], actual.xyxy.T[:, None]) >= AGREEMENT_IOU_THRESHOLD
            matches = np.argwhere(overlaps & (expected.class_id[:, None] == actual.class_id)).tolist()
            matched_count += len({row for row, match in matches if _has_matching_shape(expected[row], actual[match])})
            reference_count += len(expected)
        return cls(matched_count, reference_count)

    def __str__(self) -> str:
        percentage = f" ({self.matched_count / self.reference_count:.1%})" if self.reference_count else ""
        return f"{self.matched_count} of fp32's {self.reference_count} boxes above {MIN_REFERENCE_SCORE}{percentage}"


def _has_matching_shape(a: Detections, b: Detections) -> bool:
    """Return whether the masks, oriented boxes or keypoints of two single detections match."""
    if a.masks is not None and b.masks is not None:
        union_area = Mask.union([a.masks[0], b.masks[0]]).area
        return bool(a.masks[0].area + b.masks[0].area - union_area >= AGREEMENT_IOU_THRESHOLD * union_area)
    if a.corners is not None and b.corners is not None:
        return bool(compute_rotated_overlap(a.corners[0], b.corners[0]) >= AGREEMENT_IOU_THRESHOLD)
    if a.keypoints is not None and b.keypoints is not None:
        visible = (a.keypoints[0, :, 2:] > MIN_COMPARED_VISIBILITY).all(1)
        distances = np.linalg.norm((a.keypoints - b.keypoints)[0, visible, :2], axis=1)
        return bool(distances.sum() <= MAX_KEYPOINT_DISTANCE * np.sqrt(compute_area(a.xyxy[0])) * len(distances))
    return True


CALIBRATION_FILENAME = "calibration.json"
CALIBRATION_FORMAT_VERSION = 1
MAX_CALIBRATION_BYTES = 16 << 20  # real ones are tens of kilobytes


class Calibration(NamedTuple):
    source: str  # with credentials redacted
    image_labels: list[str]  # the file or URL of each calibration image
    validation_set: str  # a description of the validation images
    agreement: DetectionAgreement
    float_fraction: float  # of the activations
    plans: str  # JSON that only `models` reads

    @property
    def id(self) -> str:
        return hashlib.sha256(self.plans.encode()).hexdigest()[:12]

    def to_summary(self) -> dict[str, Any]:
        """Return the fields that run.json stores."""
        return {"id": self.id, "source": self.source, **AGREEMENT_SCHEMA.serialize(self.agreement)}

    def __str__(self) -> str:
        text = f"int8 calibration {self.id}, from {self.source} ({format_count(len(self.image_labels), 'image')})"
        if self.float_fraction:
            text += f", with the most sensitive {self.float_fraction:.0%} of the layers in float"
        return f"{text}: on {self.validation_set} it kept {self.agreement}" if self.agreement.reference_count else text

    def encode(self) -> bytes:
        stored = CALIBRATION_SCHEMA.serialize(self) | {
            "agreement": AGREEMENT_SCHEMA.serialize(self.agreement),
            "plans": json.loads(self.plans),
        }
        return json.dumps({"format": CALIBRATION_FORMAT_VERSION, "id": self.id, **stored}).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> "Calibration":
        stored = json.loads(data)
        if stored["format"] != CALIBRATION_FORMAT_VERSION:
            raise ValueError(f"expected format {CALIBRATION_FORMAT_VERSION}, got format {stored['format']}")
        values = {key: stored[key] for key in CALIBRATION_SCHEMA.stored_keys.values()}
        values |= {
            "images": list(map(str, stored["images"])),
            "agreement": AGREEMENT_SCHEMA.deserialize(stored["agreement"]),
            "plans": json.dumps(stored["plans"]),
        }
        calibration = CALIBRATION_SCHEMA.deserialize(values)
        if calibration.id != stored["id"]:
            raise ValueError(f"the ranges have been changed: expected id {stored['id']}, got {calibration.id}")
        return calibration

    @classmethod
    def from_file(cls, path: Path) -> "Calibration":
        try:
            with open(path, "rb") as file:
                return cls.decode(file.read(MAX_CALIBRATION_BYTES))
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            reason = f"missing key {error}" if isinstance(error, KeyError) else describe_error(error)
            raise UsageError(f"{path}: the file cannot be read as a calibration ({reason})") from error


AGREEMENT_SCHEMA = Schema(DetectionAgreement, {"matched_count": "kept", "reference_count": "confident"})
CALIBRATION_SCHEMA = Schema(
    Calibration,
    {
        "source": "source",
        "image_labels": "images",
        "validation_set": "checked_on",
        "agreement": "agreement",
        "float_fraction": "float_share",
        "plans": "plans",
    },
)
