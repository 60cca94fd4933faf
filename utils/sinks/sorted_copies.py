"""`--save-sorted`: a copy of each original in the directory of every class that it shows."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

from ..core.errors import InputError
from ..sources.frame import InputItem
from ..storage.output_paths import get_output_paths
from ..storage.run_directory import truncate_filename
from .base import FrameOutput, ModelInfo, Sink
from .originals import assign_class_directories, read_original

# An input that could not be read to its end is not known to be empty.
EMPTY_DIRECTORY, FAILED_DIRECTORY = (
    "empty",
    "failed",
)


@dataclass
class SortedCopySink(Sink):
    output_type = "sorted"
    uses_pixels = False
    _class_directories: dict[str, str] = field(default_factory=dict)  # by class name
    _copied_directories: dict[InputItem, set[str]] = field(default_factory=dict)
    _failed_inputs: set[InputItem] = field(default_factory=set)

    def start(self, model: ModelInfo) -> None:
        self._class_directories = assign_class_directories(model.class_names, (EMPTY_DIRECTORY, FAILED_DIRECTORY))

    def prepare(self, output: FrameOutput) -> None:
        if output.is_image:
            self._copy_to_class_directories(output, is_last=True)

    def commit(self, output: FrameOutput) -> None:
        if not output.is_image:  # as soon as a class appears, since the run may be stopped
            self._copy_to_class_directories(output, is_last=False)

    def handle_failure(self, output: FrameOutput) -> None:
        self._failed_inputs.add(output.result.source_frame.input)

    def finish_input(self, output: FrameOutput) -> None:
        self._copy_to_class_directories(output, is_last=True)
        del self._copied_directories[output.result.source_frame.input]
        self._failed_inputs.discard(output.result.source_frame.input)

    def _copy_to_class_directories(self, output: FrameOutput, is_last: bool) -> None:
        result, detections = output.result, output.result.detections
        copied_to = self._copied_directories.setdefault(result.source_frame.input, set())
        directories = [
            self._class_directories[name]
            for name in detections.counts()
            if self._class_directories[name] not in copied_to
        ]
        if is_last and not (directories or copied_to):
            directories = [
                FAILED_DIRECTORY
                if result.error or result.source_frame.input in self._failed_inputs
                else EMPTY_DIRECTORY
            ]
        copied_to.update(directories)
        try:
            for directory in directories:
                self._copy_original(output, directory)
        except InputError as error:
            result.error = result.error or str(error)

    def _copy_original(self, output: FrameOutput, directory: str) -> None:
        item, file_signature = output.result.source_frame.input, output.result.source_frame.file_signature
        relative_path = truncate_filename(
            f"{self.output_type}/{directory}/{item.subdirectory}{_get_copy_filename(item)}"
        )
        self.run_directory.write_atomic(
            relative_path, read_original(item), self.is_deferred(output), self.get_provenance(output)
        )
        output.files.setdefault(self.output_type, []).append(relative_path)
        if file_signature:  # many cameras store a video's capture time only as its mtime
            with suppress(OSError):  # unsupported on some network file systems
                os.utime(
                    self.run_directory.get_destination_path(relative_path, self.is_deferred(output)),
                    ns=(file_signature[1], file_signature[1]),
                )


class SortedDownloadSink(SortedCopySink):
    uses_pixels = True  # otherwise a replay would not download its URLs


def _get_copy_filename(input_item: InputItem) -> str:
    output_paths = get_output_paths(input_item)
    if not output_paths.has_duplicate_name:
        return input_item.filename
    return os.path.splitext(os.path.basename(output_paths.media_path))[0] + os.path.splitext(input_item.filename)[1]
