"""The setup of saved candidates: the model, and the options that determined its input."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ..config.options import Options, format_flag
from ..core.errors import UsageError
from ..core.schema import Schema
from ..preprocess.letterbox import resolve_input_size
from ..preprocess.model_interface import AcceleratorLike, ModelConfigLike
from ..sources.discovery import expand_home, normalize_source_name
from ..sources.media_types import is_list_file
from .config_schema import deserialize_model_config, serialize_model_config

CANDIDATES_FORMAT_VERSION = 1
REPLAY_FIXED_OPTIONS = (
    "imgsz", "augment", "half", "int8", "calibrate", "dnn", "decoder_layers", "tile", "tile_overlap", "bands",
    "value_range", "vid_stride", "skip_still", "recursive", "task", "fps",
)  # fmt: skip
TIME_RANGE_OPTIONS = ("start", "end")  # stored only if they are given, so that earlier setups keep their ids
# `ModelConfig` fields that differ between releases for the same weights, and do not change the candidates
THRESHOLD_FIELDS = ("conf_thres", "iou_thres", "embedded_conf_thres", "embedded_iou_thres")


class CandidateSetup(NamedTuple):
    """The contents of candidates/SETUP.json, as plain data."""

    model_config: dict[str, Any]
    options: dict[str, Any]
    weight_digests: dict[str, str]  # each file's SHA-256
    source: str
    is_from_list: bool  # unused by a replay, but a field of format 1
    min_score: float  # the lowest threshold that a replay may use

    @classmethod
    def from_model(
        cls,
        model_config: ModelConfigLike,
        weight_digests: Mapping[Path, str],
        options: Options,
        names: Sequence[str],
        min_score: float,
    ) -> "CandidateSetup":
        return cls(
            serialize_model_config(model_config, names),
            _get_fixed_options(options, model_config),
            {os.path.abspath(path): digest for path, digest in weight_digests.items()},
            normalize_source_name(options.source),
            is_list_file(expand_home(options.source)),
            min_score,
        )

    def encode(self) -> bytes:
        return json.dumps({"format": CANDIDATES_FORMAT_VERSION, **SETUP_SCHEMA.serialize(self)}).encode()

    def is_compatible_with(self, other: "CandidateSetup") -> bool:
        """Return whether both setups have the same model and the same preprocessing."""
        same_weights = list(self.weight_digests.values()) == list(other.weight_digests.values())
        masked = dict.fromkeys(THRESHOLD_FIELDS)
        return same_weights and (self.model_config | masked, self.options) == (
            other.model_config | masked,
            other.options,
        )


# The key order is part of the format, since the setup's bytes are hashed into file names.
SETUP_SCHEMA = Schema(
    CandidateSetup,
    {
        "model_config": "spec",
        "options": "options",
        "weight_digests": "weights",
        "source": "source",
        "is_from_list": "from_list",
        "min_score": "confidence",
    },
)


def compute_setup_id(data: bytes) -> str:
    """Return a hash of a setup's bytes. It names the files, so runs that share a directory cannot collide."""
    return hashlib.sha256(data).hexdigest()[:8]


class SavedModel:
    """A `ModelLike` that has a configuration and cannot run inference."""

    description = "saved candidates"
    batch_size = 1
    accelerator: AcceleratorLike | None = None

    def __init__(self, setup: CandidateSetup, config_type: type[ModelConfigLike]) -> None:
        self.config = deserialize_model_config(setup.model_config, config_type)
        self.weight_digests = {Path(path): digest for path, digest in setup.weight_digests.items()}
        self.source = setup.source
        self.sidecar_digests = {"setup": compute_setup_id(setup.encode())}

    def load(self, options: Options, concurrency: int) -> "SavedModel":
        """Return this model. The signature is that of a `ModelLoader`."""
        return self

    def get_session_count(self, concurrency: int) -> int:
        return 1

    def open_sessions(self, session_count: int) -> list[NoReturn]:
        return []


def resolve_replay_options(
    options: Options, explicit_options: Collection[str], setup: CandidateSetup, model_config: ModelConfigLike
) -> Options:
    """Return `options` with the saved run's values of `REPLAY_FIXED_OPTIONS`.

    Raises:
        UsageError: One of `explicit_options` differs from its saved value, or a confidence threshold is below the saved
            one.
    """
    run_directory, requested = options.replay, _get_fixed_options(options, model_config)
    fixed: dict[str, Any] = setup.options | _resolve_time_range(options, setup)
    # The model sees the same frames at any rate, unless it skips some. Saved times select a sequence's frames.
    has_time_range = bool(fixed["fps"]) and any(map(fixed.get, TIME_RANGE_OPTIONS))
    if options.fps and not (fixed["skip_still"] or has_time_range):
        fixed["fps"] = options.fps
    for name in REPLAY_FIXED_OPTIONS:
        if name in explicit_options and requested[name] != (saved := fixed[name]):
            saved_with = f"with {format_flag(name)} {' '.join(map(str, saved if isinstance(saved, list) else [saved]))}"
            saved_with = (
                f"without {format_flag(name)}" if saved is None or saved is False else saved_with.removesuffix(" True")
            )
            raise UsageError(
                f"{format_flag(name)} would change the model's input: {run_directory} was saved {saved_with}"
            )
    if "weights" in explicit_options and not _matches_saved_weights(options.weights, setup.weight_digests):
        raise UsageError(f"--weights differ from those that {run_directory} was saved with; --replay needs none")
    thresholds = [
        ("--conf-thres", options.conf_thres),
        *(("--per-class-conf", threshold) for _, threshold in options.per_class_conf),
    ]
    for name, value in thresholds:
        if value is not None and value < setup.min_score:
            raise UsageError(
                f"{name} {value:g} is below the {setup.min_score:g} that {run_directory} was saved with: "
                "run the model again with --save-candidates and a lower --conf-thres"
            )
    min_score = max(model_config.conf_thres, setup.min_score) if options.conf_thres is None else options.conf_thres
    model_free_options: dict[str, Any] = {
        "int8": False,
        "calibrate": None,
        "task": None,
        "device": "cpu",
        "batch_size": None,
    }
    source = options.source if "source" in explicit_options else setup.source
    return replace(options, **(fixed | model_free_options), conf_thres=min_score, source=source)


def _resolve_time_range(options: Options, setup: CandidateSetup) -> dict[str, float | None]:
    """Return `start` and `end`, by default the saved ones. Raise UsageError if the candidates do not cover them."""
    saved_start, saved_end = map(setup.options.get, TIME_RANGE_OPTIONS)
    start, end = saved_start if options.start is None else options.start, options.end or saved_end
    if saved_start and (start or 0) < saved_start:
        raise UsageError(f"--start {start:g} is before the {saved_start:g} that {options.replay} was saved with")
    if saved_end and (end or 0) > saved_end:
        raise UsageError(f"--end {end:g} is after the {saved_end:g} that {options.replay} was saved with")
    if setup.options["skip_still"] and (start or 0) != (saved_start or 0):
        raise UsageError(f"--start would change what the model saw: {options.replay} was saved with --skip-still")
    return {"start": start, "end": end}


def _get_fixed_options(options: Options, model_config: ModelConfigLike) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in REPLAY_FIXED_OPTIONS}
    values |= {name: value for name in TIME_RANGE_OPTIONS if (value := getattr(options, name))}
    values |= {
        "imgsz": resolve_input_size(model_config, options.imgsz),
        "calibrate": options.calibrate and normalize_source_name(options.calibrate),
    }
    return json.loads(json.dumps(values | {"task": options.task or model_config.task}))


def _matches_saved_weights(names: Sequence[str], saved: dict[str, str]) -> bool:
    """Compare a readable checkpoint by content, since training overwrites best.pt, and any other by name."""

    def is_same_checkpoint(name: str, path: str) -> bool:
        file = Path(expand_home(name))
        if file.suffix in (".pt", ".pth") and os.path.isfile(file) and os.access(file, os.R_OK):
            return hashlib.sha256(file.read_bytes()).hexdigest() == saved[path]
        filename = Path(name.partition("?")[0]).name  # without a URL's query
        return any(filename in part for part in Path(path).parts[-3:])  # a hub ID is part of its directory's name

    return len(names) == len(saved) and all(map(is_same_checkpoint, names, saved))
