"""The keywords of `predict` that write files or open a window."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...concurrency.cpu_limits import CpuLimiter
from ...config.options import Options
from ...core import log
from ...core.errors import InputError, UsageError
from ...engine.result import Result
from ...postprocess.detections import Detections
from ...sinks.base import FrameOutput, encode_image
from ...sinks.display import WindowViewer
from ...sinks.files import AnnotatedImageSink
from ...sinks.video import VideoSink
from ...sources.frame import InputItem, OutputPaths
from ...sources.media_types import URL_PATTERN
from ...storage.output_paths import get_default_paths, get_frame_output_paths
from ...storage.run_directory import RunDirectory, create_run_directory, truncate_filename
from ...visualization.annotator import Annotator
from ..image_output import iter_numbered_names
from .keywords import PredictSettings
from .results import Results


def get_requested_directory(settings: PredictSettings, task: str, mode: str) -> Path:
    """runs/TASK/PROJECT/NAME. An absolute `project` replaces runs/TASK, and `name` defaults to `mode`."""
    return Path("runs", task, os.path.expanduser(settings.project or ""), str(settings.name or mode)).absolute()


class OutputDirectory:
    """A run directory that one model's calls share. No source's files replace another's."""

    def __init__(self, requested_path: Path, exist_ok: bool) -> None:
        paths = map(requested_path.with_name, iter_numbered_names(requested_path.name))
        path = next(path for path in paths if exist_ok or not os.path.lexists(path))
        self.store = RunDirectory(*create_run_directory(path, exist_ok))
        self._stems: dict[str, str] = {}  # by source file
        self._used_names: set[str] = set()  # stems, and STEM_# for the label files of a video's frames
        self._numbered_image_names: set[str] = set()  # STEM_#, for images called STEM_1 and the like
        self._stem_iterators: dict[str, Iterator[str]] = {}

    def assign_paths(self, input_item: InputItem, path: str) -> None:
        """Set `input_item.output_paths`. `path` is the `path` of its results."""
        is_file = os.path.isfile(input_item.label)
        if is_file and os.path.samefile(Path(input_item.label).parent, self.store.path):
            raise UsageError(f"{path}: the output directory holds this source; choose another project or name")
        labeled_item = replace(input_item, label=path, address=path if URL_PATTERN.match(path) else input_item.address)
        default_stem, suffix = os.path.splitext(get_default_paths(labeled_item).media_path)
        if (stem := self._stems.get(path) if is_file else None) is None:
            candidates = self._stem_iterators.setdefault(default_stem, iter_numbered_names(default_stem))
            is_image = input_item.media_type == "image"
            stem = self._stems[path] = next(
                candidate for candidate in candidates if self._claim_stem(candidate.casefold(), is_image)
            )
        input_item.output_paths = OutputPaths(stem + suffix, stem, stem)

    def _claim_stem(self, stem: str, is_image: bool) -> bool:
        """Reserve `stem`, and return whether it was free."""
        pattern = re.sub(r"_\d+$", "_#", stem) if is_image else f"{stem}_#"
        if {stem, pattern} & self._used_names or (not is_image and pattern in self._numbered_image_names):
            return False
        self._used_names.add(stem)
        (self._numbered_image_names if is_image else self._used_names).add(pattern)
        return True


class OutputWriter:
    """The files and the window of one call. Close it to finish its videos."""

    def __init__(
        self, settings: PredictSettings, directory: OutputDirectory | None, window: WindowViewer | None
    ) -> None:
        self._settings, self._directory, self._window = settings, directory, window
        options = Options(vid_stride=settings.vid_stride or 1)
        self._annotator = Annotator(options, ())  # it gets no detections: `Results.plot` has drawn them
        sink_classes = (AnnotatedImageSink, VideoSink) if settings.save else ()
        self._sinks = [sink(directory.store, options, CpuLimiter(None)) for sink in sink_classes if directory]

    def write(self, result: Result, results: Results) -> None:
        """`results` were built from the engine's `result`."""
        settings, frame, image = self._settings, result.source_frame, None
        if self._directory and frame.input.output_paths is None:
            self._directory.assign_paths(frame.input, results.path)
        if settings.save or settings.save_frames or self._window:
            image = results.plot(
                settings.show_conf, settings.line_width, labels=settings.show_labels, boxes=settings.show_boxes
            )
        annotated = Result(frame, Detections.empty(()), image, image_size=result.image_size)
        output = FrameOutput(annotated, get_frame_output_paths(frame), self._annotator)
        for sink in self._sinks:
            sink.prepare_batch([output])
            if annotated.error:
                raise InputError(annotated.error)
            sink.commit(output)
            if frame.is_last:
                sink.finish_input(output)
        if self._window:
            self._window.show(output)
        if not self._directory:
            return
        store, results.save_dir = self._directory.store, str(self._directory.store.path)
        if settings.save_txt and (text := results.format_labels(settings.save_conf)):
            store.write_atomic(truncate_filename(f"labels/{output.stem}.txt"), [text.encode(errors="backslashreplace")])
        if settings.save_crop:
            results.save_crop(store.path / "crops", f"{output.stem}.jpg")
        if settings.save_frames and image is not None and not output.is_image:
            path = truncate_filename(f"{output.output_paths.label_stem}_frames") + f"/{output.stem}.jpg"
            store.write_atomic(truncate_filename(path), [encode_image(image, ".jpg")])

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()
        if self._directory and self._settings.verbose:
            log.info(f"Results saved to {self._directory.store.path}")
