"""Selects a run's calibration: a stored one, or one from `--calibrate`, the run's source or the sample images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ..config.options import Options
from ..core import log
from ..core.errors import UsageError
from ..preprocess.letterbox import resolve_input_size
from ..preprocess.model_interface import ModelLike
from ..sources.discovery import expand_home, list_inputs, normalize_source_name
from ..sources.frame import InputItem
from .calibration import SAMPLE_SOURCE_NAME, calibrate_model, list_sample_images, sample_files
from .record import CALIBRATION_FILENAME, Calibration, QuantizableModelLike

MIN_CALIBRATION_IMAGES = 3  # the number of sample images, whose one cached calibration serves all smaller sources


def apply_calibration(model: ModelLike, calibration: Calibration | None) -> ModelLike:
    """Return the int8 version of a `model` that was loaded with `int8`, or `model` if `calibration` is None."""
    return cast(QuantizableModelLike, model).to_int8(calibration.plans) if calibration else model


def resolve_calibration(
    model: ModelLike,
    options: Options,
    source: str = "",
    inputs: Sequence[InputItem] = (),
    stored_path: Path | None = None,
) -> Calibration | None:
    """Load or create the run's calibration, and log it. Return None without `options.int8`.

    Args:
        model: A model that was loaded with `options`.
        options: The run's options.
        source: The name of the run's source.
        inputs: The run's inputs, which are the default calibration images.
        stored_path: A calibration file that takes precedence if it exists.

    Raises:
        UsageError: The calibration file or images are unreadable, or no plan passes validation.
    """
    if not options.int8:
        return None
    if stored_path and os.path.lexists(stored_path):
        calibration = Calibration.from_file(stored_path)
    elif options.calibrate:
        calibration = _calibrate_from_option(cast(QuantizableModelLike, model), options, options.calibrate)
    else:
        calibration = _calibrate_from_inputs(cast(QuantizableModelLike, model), options, source, inputs)
    log.info(str(calibration))
    if not calibration.agreement.reference_count:
        log.warning("int8 is unchecked, since fp32 finds no confident boxes there: --calibrate on images with objects")
    return calibration


def find_stored_calibration(directory: Path, source: str) -> Path:
    """Return the calibration file to resume `source` with. A later run of another source may have renamed it."""
    newest_first = sorted(directory.glob("calibration~*.json"), key=os.path.getmtime, reverse=True)
    candidates = [directory / CALIBRATION_FILENAME, *newest_first] if newest_first else []
    return next(
        (path for path in candidates if path.exists() and Calibration.from_file(path).source == source),
        directory / CALIBRATION_FILENAME,
    )


def _calibrate_from_option(model: QuantizableModelLike, options: Options, source: str) -> Calibration:
    if source.lower().endswith(".json"):
        return Calibration.from_file(Path(expand_home(source)))
    try:
        listing = list_inputs(source, options.recursive, [options.project], options.trust_cert)
    except UsageError as error:
        raise UsageError(f"--calibrate: {error}") from None
    name = normalize_source_name(source)
    if listing.is_live:
        raise UsageError(f"--calibrate: {name} is live; give images or a video recorded from it")
    if calibration := _load_or_calibrate(model, options, name, listing.inputs):
        return calibration
    raise UsageError(f"--calibrate: {name} has no image or video that can be read")


def _calibrate_from_inputs(
    model: QuantizableModelLike, options: Options, source: str, inputs: Sequence[InputItem]
) -> Calibration:
    # A video at a URL would be downloaded twice.
    usable = [
        item for item in inputs if item.media_type == "image" or (item.media_type == "video" and not item.address)
    ]
    has_enough = len(usable) >= MIN_CALIBRATION_IMAGES or any(item.media_type == "video" for item in usable)
    if has_enough and (calibration := _load_or_calibrate(model, options, source, usable)):
        return calibration
    sample_calibration = _load_or_calibrate(
        model, Options(imgsz=options.imgsz, threads=options.threads), SAMPLE_SOURCE_NAME, list_sample_images()
    )
    # If the model detects nothing in the samples, even one of the user's images is more informative.
    is_checked = sample_calibration and sample_calibration.agreement.reference_count
    if (
        usable
        and not (has_enough or is_checked)
        and (calibration := _load_or_calibrate(model, options, source, usable))
    ):
        return calibration
    if sample_calibration is None:
        raise UsageError(f"{SAMPLE_SOURCE_NAME} cannot be read: give --calibrate SOURCE")
    log.info(
        f"--int8 uses {SAMPLE_SOURCE_NAME}, since the source has too few images; pass --calibrate SOURCE to use others"
    )
    return sample_calibration


def _load_or_calibrate(
    model: QuantizableModelLike, options: Options, source: str, inputs: Sequence[InputItem]
) -> Calibration | None:
    """Use the cache, whose key has everything that determines the images and needs no decoding."""
    files = sample_files(inputs)
    file_signatures = [(item.address or item.label, item.get_file_signature()) for item in files]
    size = resolve_input_size(model.config, options.imgsz)
    cache_file = model.get_cache_file(
        (source, file_signatures, size, bool(options.tile), options.bands, options.value_range)
    )
    if data := cache_file.read():
        return Calibration.decode(bytes(data))
    if calibration := calibrate_model(model, options, source, files):
        cache_file.write(calibration.encode())
    return calibration
