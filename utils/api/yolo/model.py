"""The model object."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, overload

import torch

from ...config.options import Options
from ...core import log
from ...core.errors import UsageError
from ...core.redaction import redact_url
from ...preprocess.model_interface import ModelLike
from ...sinks.display import WindowViewer, get_display_error
from ..detector_cache import DetectorCache, parse_torch_device
from .inference import YoloDetector
from .keywords import KEYWORD_NAMES, PredictSettings, build_option_values, parse_keywords
from .outputs import OutputDirectory, OutputWriter, get_requested_directory
from .results import Results, build_results
from .sources import ResolvedSource, resolve_source
from .tracker_config import load_tracker_config
from .tracking import TrackingSession

DEFAULT_WEIGHTS = "yolo26n.pt"
AUTO_DEVICES = (None, "", -1, "-1")


def _make_unsupported_method(name: str, hint: str = "use the ultralytics package for that") -> Callable[..., NoReturn]:
    def raise_unsupported(*arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(f"YOLO.{name} is not supported, since lookonce only runs inference: {hint}")

    return raise_unsupported


class YoloAdapter:
    """`predict` is thread-safe. A pickled or copied instance reloads the weights file, and has no tracks."""

    train, export, tune, benchmark, embed, calibrate, load, save, reset_weights = map(
        _make_unsupported_method,
        ("train", "export", "tune", "benchmark", "embed", "calibrate", "load", "save", "reset_weights"),
    )
    val = _make_unsupported_method("val", "score a model with the lookonce-val command")
    add_callback = _make_unsupported_method("add_callback", "loop over predict(stream=True)")

    def __init__(self, load_model: Callable[[Options], ModelLike], model: Any, task: str | None, verbose: bool) -> None:
        self._detectors = DetectorCache(load_model, YoloDetector, model, task)
        self.model_name = self.ckpt_path = self._detectors.weights
        if self.model_name.lower().endswith((".yaml", ".yml")):
            raise UsageError(
                f"{redact_url(self.model_name)} describes a network to train, and training is not supported"
            )
        detector, loaded_model, self._device = self._detectors.load_initial(None)
        self._model_config, self._description, self._half = loaded_model.config, loaded_model.description, False
        self.task: str = loaded_model.config.task
        self.names = dict(enumerate(detector.names))
        self.stride = torch.tensor([float(loaded_model.config.stride)])
        self.overrides: dict[str, Any] = {}  # default keywords for every call
        self._logged_warnings: set[str] = set()
        self._output_directories: dict[Path, OutputDirectory] = {}
        self._tracking_session: TrackingSession | None = None
        if verbose:
            self.info()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"_tracking_session": None, "_output_directories": {}}
        return {name: value for name, value in state.items() if name != "_window"}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in KEYWORD_NAMES and name != "task":
            self._warn_once(f"model.{name} has no effect: pass {name}={value!r} to predict, or set it in overrides")
        super().__setattr__(name, value)

    @overload
    def predict(self, source: Any = None, stream: Literal[False] = False, **keywords: Any) -> list[Results]: ...
    @overload
    def predict(self, source: Any = None, stream: Literal[True] = ..., **keywords: Any) -> Generator[Results]: ...
    def predict(self, source: Any = None, stream: bool = False, **keywords: Any) -> Any:
        """Return `Results` for each image or frame of `source`: a list, or with `stream` a generator.

        Args:
            source: A path, directory, pattern, list file, URL, camera index, PIL image, BGR array or RGB batch
                tensor, or a list of them.
            keywords: Those of ultralytics, such as `conf=0.5`. They hold for this call; `device` also for later ones.

        Raises:
            TypeError: A keyword is unknown.
            UsageError: A value is invalid, or asks for an unsupported feature.
            FileNotFoundError: `source` does not exist.
            InputError: `source` cannot be decoded.
        """
        return self._run_source(source, stream, keywords, persist=None)

    __call__ = predict

    @overload
    def track(
        self, source: Any = None, stream: Literal[False] = False, persist: bool = False, **keywords: Any
    ) -> list[Results]: ...
    @overload
    def track(
        self, source: Any = None, stream: Literal[True] = ..., persist: bool = False, **keywords: Any
    ) -> Generator[Results]: ...
    def track(self, source: Any = None, stream: bool = False, persist: bool = False, **keywords: Any) -> Any:
        """As `predict`, with ids in `boxes.id`. With `persist`, the tracks of the previous call continue."""
        return self._run_source(source, stream, keywords, bool(persist))

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def model(self) -> Self:
        """This model, since callers read `names` and `stride` from the inner model."""
        return self

    def to(self, device: Any) -> Self:
        """Load the model on `device`: "cpu", "mps", "cuda", a GPU index or a `torch.device`."""
        torch_device = parse_torch_device(device)
        self._detectors.get_detector(torch_device, self._half and torch_device.type != "cpu")
        self._device = torch_device
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = "cuda") -> Self:
        return self.to(device)

    def half(self) -> Self:
        """Use fp16 on a GPU in later calls."""
        self._half = True
        return self

    def float(self) -> Self:
        self._half = False
        return self

    def fuse(self, verbose: bool = True) -> Self:
        """The layers are always fused, and in evaluation mode."""
        return self

    eval = fuse

    def info(self) -> None:
        """Log the weights file, its task and the runtime."""
        log.info(f"lookonce: {redact_url(self.model_name)}, {self.task}, {self._description}")

    def _run_source(self, source: Any, stream: bool, keywords: dict[str, Any], persist: bool | None) -> Any:
        """`persist` is None for `predict`. Arguments are validated here, before a generator's first result."""
        settings = parse_keywords(self.overrides | keywords)
        options = build_option_values(settings, self._model_config, persist is not None, self._warn_once)
        resolved = resolve_source(source)
        if settings.device not in AUTO_DEVICES:
            self.to(settings.device)
        half = (self._half or settings.uses_half) and self._device.type != "cpu"
        detector = self._detectors.get_detector(
            self._device, half, augment=settings.augment, dnn=settings.dnn, batch_size=settings.batch
        )
        session = None
        if persist is not None:
            tracker_config, session = load_tracker_config(settings.tracker), self._tracking_session
            if not (persist and session and session.config == tracker_config):
                session = self._tracking_session = TrackingSession(tracker_config)
        results = self._iter_results(detector, resolved, options, settings, session, bool(persist))
        return results if stream else list(results)

    def _iter_results(
        self,
        detector: YoloDetector,
        source: ResolvedSource,
        options: dict[str, Any],
        settings: PredictSettings,
        session: TrackingSession | None,
        persist: bool,
    ) -> Generator[Results]:
        with ExitStack() as stack:
            writer = None
            for result, path in stack.enter_context(closing(detector.iter_results(source, options, settings.rect))):
                if session:
                    result.detections = session.track_frame(result, persist)
                results = build_results(result, path, self.names, self._device, settings.retina_masks)
                if settings.verbose:
                    frame = "" if result.frame is None else f" (frame {result.frame + 1})"
                    size = "x".join(map(str, result.input_size))
                    log.info(f"{path}{frame}: {size} {results.verbose()}{results.speed['inference']:.1f}ms")
                if settings.writes_files or settings.show:
                    mode = "track" if session else "predict"
                    writer = writer or stack.enter_context(closing(self._create_writer(settings, mode)))
                    writer.write(result, results)
                yield results
                if settings.show and vars(self).pop("_is_window_closed", False):
                    return

    def _create_writer(self, settings: PredictSettings, mode: str) -> OutputWriter:
        directory = None
        if settings.writes_files:
            path = get_requested_directory(settings, self.task, mode)
            if (directory := self._output_directories.get(path)) is None or not directory.store.path.is_dir():
                directory = self._output_directories[path] = OutputDirectory(path, settings.exist_ok)
        return OutputWriter(settings, directory, self._window if settings.show else None)

    @cached_property
    def _window(self) -> WindowViewer | None:
        """It stays open between calls, for loops over single frames."""
        if error_message := get_display_error():
            self._warn_once(f"show has no effect: {error_message}")
            return None
        return WindowViewer(self._close_window)

    def _close_window(self) -> None:
        vars(self).pop("_window").close()
        self._is_window_closed = True

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning(message)
