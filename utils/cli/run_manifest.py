"""The manifest that a run directory stores: the options and digests that determine its results."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config.options import Options
from ..core.errors import UsageError
from ..engine.engine import Engine
from ..journal.resume import RunManifest
from ..quantization.record import CALIBRATION_FILENAME, Calibration
from ..sinks.writer import build_model_info
from ..sources.discovery import normalize_source_name
from ..storage.run_directory import RunDirectory
from ..visualization.fonts import compute_font_digest

FORMER_DEFAULT_IOU = 0.7  # of Ultralytics' YOLOv9, v10 and 12, up to 0.4.0


def restore_default_iou(options: Options, run_directory: Path) -> Options:
    """Return `options` with the resumed run's `iou_thres`, if that is the former default and none is given."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # the journal's check then reports any mismatch
        stored_iou = json.loads((run_directory / "run.json").read_bytes())["options"]["iou_thres"]
        if options.iou_thres is None and stored_iou == FORMER_DEFAULT_IOU:
            return replace(options, iou_thres=stored_iou)
    return options


def build_run_manifest(engine: Engine, calibration: Calibration | None) -> RunManifest:
    options = engine.options
    # Defaults are filled in, so that --resume notices when one has changed.
    option_values = options.get_result_options() | {
        "source": normalize_source_name(options.source),
        "calibrate": options.calibrate and normalize_source_name(options.calibrate),
        "task": options.task if engine.model.config.task in ("detect", "panoptic") else engine.model.config.task,
        "imgsz": engine.input_size,
        "conf_thres": engine.detection_filter.conf_thres,
        "iou_thres": engine.detection_filter.iou_thres,
    }
    content_digests: dict[str, object] = {"weights": sorted(engine.model.sidecar_digests.values())}
    if options.data:
        content_digests["data"] = hashlib.sha256(json.dumps(engine.names).encode()).hexdigest()
    if options.font:
        content_digests["font"] = compute_font_digest(options.font)
    if options.save_dataset:
        from ..sinks.dataset.writer import compute_classes_digest

        content_digests["dataset"] = compute_classes_digest(build_model_info(engine))
    if calibration:
        content_digests["int8"] = calibration.id
    return RunManifest(
        option_values, engine.model.weight_digests, content_digests, calibration.to_summary() if calibration else None
    )


def save_calibration(calibration: Calibration, run_directory: RunDirectory) -> None:
    """Write `calibration`. A different existing one is renamed, since results that used it may remain."""
    with suppress(UsageError):  # no readable calibration exists
        previous = Calibration.from_file(Path(run_directory.get_absolute_path(CALIBRATION_FILENAME)))
        if previous.id != calibration.id:
            run_directory.rename_with_tag(CALIBRATION_FILENAME, previous.id)
    run_directory.write_atomic(CALIBRATION_FILENAME, [calibration.encode()])
