"""The `tracker` keyword: a built-in name, or a YAML file with ultralytics' parameter names."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...config.text_files import read_yaml
from ...core.errors import UsageError

DEFAULT_TRACKER = "ultralytics-tracker.yaml"


class EvidenceRule(NamedTuple):
    """Replaces ByteTrack's confirmation at the second frame. A track's evidence is a decaying sum of confidences.

    A confirmed track is reported while its evidence is not negative.
    """

    decay: float  # per frame
    neutral_score: float  # subtracted from each confidence
    min_to_confirm: float
    immediate_score: float  # one detection with this confidence confirms a track


@dataclass(frozen=True)
class TrackerConfig:
    """The defaults are those of `bytetrack.yaml` in ultralytics 8.4.279."""

    tracker_type: str = "bytetrack"
    track_high_thresh: float = 0.25  # the minimum confidence for the first association
    track_low_thresh: float = 0.1  # and for the second
    new_track_thresh: float = 0.25
    track_buffer: float = 30  # frames for which a lost track is kept
    match_thresh: float = 0.8  # the maximum cost in the first association
    fuse_score: bool = True  # multiply IoU by confidence
    gmc_method: str = "none"
    # A file cannot set the remaining fields.
    class_mismatch_weight: float = 1.0  # multiplies the IoU of a track and a detection of another class
    max_tentative_cost: float = 0.7  # the maximum cost for an unconfirmed track
    evidence_rule: EvidenceRule | None = None

    @property
    def is_default(self) -> bool:
        return self == BUILTIN_CONFIGS[DEFAULT_TRACKER]


BUILTIN_CONFIGS = {
    "bytetrack.yaml": TrackerConfig(),
    "botsort.yaml": TrackerConfig("botsort", gmc_method="sparseOptFlow"),
    # ultralytics' default is an algorithm of its own. These values were fitted to its output on four clips.
    DEFAULT_TRACKER: TrackerConfig(
        "botsort",
        track_high_thresh=0.1,
        new_track_thresh=0.45,
        track_buffer=90,
        fuse_score=False,
        gmc_method="sparseOptFlow",
        class_mismatch_weight=0.5,
        max_tentative_cost=0.5,
        evidence_rule=EvidenceRule(decay=0.8, neutral_score=0.5, min_to_confirm=0.6, immediate_score=0.9),
    ),
}
MAX_VALUE_BY_PARAMETER = {
    "track_high_thresh": 1, "track_low_thresh": 1, "new_track_thresh": 1, "match_thresh": 1, "track_buffer": math.inf,
}  # fmt: skip
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
CHOICES_BY_PARAMETER: dict[str, dict[str, Any]] = {
    "tracker_type": {"bytetrack": "bytetrack", "botsort": "botsort"},
    "fuse_score": BOOLEANS,
    "gmc_method": {"sparseoptflow": "sparseOptFlow", "none": "none", "null": "none", "": "none"},
    "with_reid": {text: value for text, value in BOOLEANS.items() if not value},
}
REID_PARAMETERS = ("proximity_thresh", "appearance_thresh", "model")  # unused while `with_reid` is False


def load_tracker_config(tracker: Any) -> TrackerConfig:
    """An existing file takes precedence over a built-in name. Parameters that it omits keep its type's defaults.

    Raises:
        UsageError: `tracker` is neither, or its file has an invalid or unsupported parameter.
    """
    if not os.path.isfile(path := str(tracker)):
        if config := BUILTIN_CONFIGS.get(path.removesuffix(".yaml") + ".yaml"):
            return config
        raise UsageError(f"tracker must be an existing YAML file or one of {', '.join(BUILTIN_CONFIGS)}, got {path!r}")
    content = {"tracker_type": None} | read_yaml(path, is_config=True)
    values = {name: _parse_parameter(path, name, text) for name, text in content.items() if name not in REID_PARAMETERS}
    values.pop("with_reid", None)
    if values["tracker_type"] == "bytetrack":  # ByteTrack has no camera motion compensation
        values.pop("gmc_method", None)
    return replace(BUILTIN_CONFIGS[f"{values['tracker_type']}.yaml"], **values)


def _parse_parameter(path: str, name: str, text: Any) -> Any:
    if choices := CHOICES_BY_PARAMETER.get(name):
        if (key := str(text).lower()) in choices:
            return choices[key]
        expected = " or ".join(dict.fromkeys(map(str, choices.values())))
        raise UsageError(f"{path}: {name} must be {expected}, got {text!r}: no other value is supported")
    if name not in MAX_VALUE_BY_PARAMETER:
        supported = ", ".join([*CHOICES_BY_PARAMETER, *MAX_VALUE_BY_PARAMETER])
        raise UsageError(f"{path}: the parameter {name!r} is not supported: expected one of {supported}")
    try:
        value = float(text)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 <= value <= MAX_VALUE_BY_PARAMETER[name]:
        raise UsageError(f"{path}: {name} must be a number from 0 to {MAX_VALUE_BY_PARAMETER[name]}, got {text!r}")
    return value
