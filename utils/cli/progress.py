"""Progress reporting: YOLOv5's log lines, a progress bar on a terminal, and the final totals."""

import errno
import itertools
import math
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ..config.options import Options
from ..core import log
from ..core.errors import OutputError, describe_error
from ..core.text import escape_unprintable, format_count
from ..engine.engine import Engine
from ..engine.result import Timing
from ..sinks.events.sink import has_event_ended
from ..sinks.records import FrameRecord
from ..sinks.totals import TOTALS_SCHEMA, Totals
from ..sources.discovery import InputListing
from ..sources.frame import CameraState, InputItem
from ..storage.output_paths import has_renamed_outputs

StdoutWriter = Callable[[str], bool]  # writes lines; returns False if the pipe is closed


@contextmanager
def configure_console(options: Options) -> Iterator[StdoutWriter | None]:
    """Apply `--quiet` and `--json`. With `--json`, all output but the yielded writer's is redirected to stderr."""
    with ExitStack() as stack:
        if options.quiet:
            stack.enter_context(log.suppress_info_logs())
        write_stdout = None
        if options.json and sys.stdout:
            write_stdout = partial(_write_stdout, sys.stdout)
            stack.enter_context(redirect_stdout(sys.stderr))
        yield write_stdout


def _write_stdout(stream: TextIO, lines: str) -> bool:
    try:
        log.write_and_flush(stream, lines)
    except OSError as error:
        if error.errno in (errno.EPIPE, errno.EINVAL):  # Windows reports a closed pipe as EINVAL
            return False
        raise OutputError(f"cannot write to standard output: {describe_error(error)}") from error
    return True


class JsonPrinter:
    """Prints the `--json` lines of each input in order, including those of inputs that `--resume` skips."""

    def __init__(
        self, write_stdout: StdoutWriter, read_stored_lines: Callable[[str], Iterable[str]], stop: Callable[[], None]
    ) -> None:
        """`read_stored_lines` maps a skipped input's label to its lines. `stop` is called if the pipe is closed."""
        self._write_stdout, self._read_stored_lines, self._stop = write_stdout, read_stored_lines, stop
        self._skipped: deque[InputItem] = deque()
        self._last_pending_number: int | None = None  # None while no input is pending
        self.is_open = True

    def add_inputs(self, inputs: Sequence[InputItem], pending: Sequence[InputItem]) -> None:
        """Queue the `inputs` that are not `pending`, to print each once all preceding inputs are printed."""
        if len(pending) < len(inputs):
            pending_set = set(pending)
            self._skipped.extend(item for item in inputs if item not in pending_set)
        if self._last_pending_number is None:
            self._print_skipped(pending[0].number if pending else math.inf)
        if pending:
            self._last_pending_number = pending[-1].number

    def print_records(self, records: Sequence[FrameRecord]) -> None:
        if self._skipped:
            for record in records:
                self._print_skipped(record.input_number)
                self._print(record.json_line)
        else:
            self._print("".join(record.json_line for record in records))
        if any(record.is_last and record.input_number == self._last_pending_number for record in records):
            self._last_pending_number = None
            self._print_skipped(math.inf)

    def _print_skipped(self, before_number: float) -> None:
        while self.is_open and self._skipped and self._skipped[0].number < before_number:
            for line in self._read_stored_lines(self._skipped.popleft().label):
                self._print(line)

    def _print(self, lines: str) -> None:
        if self.is_open and not self._write_stdout(lines):
            self.is_open = False
            self._stop()


MAX_TERMINAL_LINES = 30  # about a screen: on a terminal, more images get only the progress bar


@dataclass(frozen=True)
class Summary:
    """The return value of `run`."""

    folder: Path
    frames: int  # images and video frames
    counts: dict[str, int]  # by class: detections, or with tracking distinct objects
    failed: dict[str, str]  # error messages by source
    regions: dict[str, dict[str, int]]
    crossings: dict[str, Any]
    complete: bool  # every input was read to its end
    signal: int | None  # the number of the signal that stopped the run

    @property
    def exit_status(self) -> int:
        return 128 + self.signal if self.signal else int(bool(self.failed))


class ProgressReporter:
    def __init__(self, listing: InputListing, cameras: list[CameraState], is_watching: bool, is_tracking: bool) -> None:
        self._listing, self._cameras, self._is_tracking = listing, cameras, is_tracking
        self._is_unbounded = is_watching or listing.is_live  # a signal is then the normal way to stop
        self.totals = Totals()
        self._input_count = self._skipped_count = self._pending_count = 0
        self._processed_counts: Counter[str] = Counter()
        self._timing = Timing()
        self._latency_histogram: Counter[int] = Counter()  # by millisecond, so that it stays small
        self._label_file_count = self._reused_count = 0
        self._last_frame_record: FrameRecord | None = None
        self._start_time = time.perf_counter()
        self._progress_bar: Any = None
        if log.should_show_progress():
            from tqdm import tqdm

            self._progress_bar = tqdm(total=None if listing.is_live else 0, unit="img", leave=False, dynamic_ncols=True)
        self._is_compact = self._progress_bar is not None and log.is_terminal(sys.stdout)

    def add_inputs(self, input_count: int, pending_count: int, resumed_totals: Totals) -> None:
        """Add `input_count` inputs, of which `pending_count` are unprocessed. `resumed_totals` covers the others."""
        self._input_count += input_count
        self._skipped_count += input_count - pending_count
        self._pending_count += pending_count
        self.totals.add(resumed_totals)
        if self._progress_bar is not None and not self._listing.is_live:
            self._progress_bar.total += pending_count
            self._progress_bar.refresh()

    def add_records(self, records: Sequence[FrameRecord]) -> None:
        lines: list[str] = []
        will_log = self._progress_bar is not None and any(
            self._should_log_record(item) or item.totals.errors or item.events for item in records
        )
        with self._progress_bar.external_write_mode() if will_log else nullcontext():
            for record in records:
                if record.totals.frame_count and self._should_log_record(record):
                    lines.append(f"{self._format_position(record)}: {record.log_summary}")
                for event in record.events:
                    if has_event_ended(event):
                        lines.append(f"Event {event['id']}: {_format_class_counts(event['counts'])}")
                for source, error_message in record.totals.errors.items():
                    if self.totals.errors.get(source) != error_message:
                        log.info(*lines)
                        lines.clear()
                        log.error(f"{source}: {error_message}")
                self._update_totals(record)
            log.info(*lines)

    def _should_log_record(self, record: FrameRecord) -> bool:
        return not self._is_compact or (
            record.media_type == "image" and (self._input_count <= MAX_TERMINAL_LINES or self._is_unbounded)
        )

    def _update_totals(self, record: FrameRecord) -> None:
        if record.media_type != "stream" and record.progress[0] <= 1:  # a retry clears the earlier error
            self.totals.errors.pop(record.source, None)
        self.totals.add(record.totals)
        self._pending_count -= record.is_last
        self._label_file_count += len(record.files.get("labels", ()))
        self._reused_count += record.is_reused
        if record.latency_seconds is not None:
            self._latency_histogram[round(record.latency_seconds * 1e3)] += 1
        if record.totals.frame_count:
            self._last_frame_record = record
            self._processed_counts["image" if record.media_type == "image" else "frame"] += 1
            self._timing.preprocess += record.timing.preprocess
            self._timing.inference += record.timing.inference
            self._timing.nms += record.timing.nms
        if self._progress_bar is not None:
            frame_number, expected_count = record.progress
            if record.media_type == "video" and frame_number == 1:
                self._progress_bar.total += max(expected_count - 1, 0)
            elif record.media_type == "video" and frame_number > expected_count:  # its length is unknown
                self._progress_bar.total += 1
            if not self._should_log_record(record):
                self._progress_bar.set_postfix_str(escape_unprintable(record.log_summary), refresh=False)
            self._progress_bar.update()

    def close(self) -> None:
        if self._progress_bar is not None:
            self._progress_bar.close()
        self.totals.errors |= {
            camera.input.label: camera.error_message or "no frames were received"
            for camera in self._cameras
            if not camera.received_count
        }

    def build_run_status(self, failed: bool = False) -> dict[str, Any]:
        """Return the status, totals and camera statistics for run.json."""
        status = "stopped" if self._pending_count else "finished"
        run_status = {"status": "failed" if failed else status, "totals": TOTALS_SCHEMA.serialize(self.totals)}
        cameras = {
            camera.input.label: {
                "frames": camera.consumed_count,
                "dropped": camera.dropped_count,
                "gaps": camera.disconnect_count,
            }
            for camera in self._cameras
        }
        return run_status | {"cameras": cameras} if cameras else run_status

    def build_summary(self, directory: Path, signals: list[int]) -> Summary:
        totals, complete = self.totals, not self._pending_count
        signal = signals[0] if signals and not self._is_unbounded else None
        counts, regions = self._get_class_counts()
        return Summary(
            directory, totals.frame_count, counts, totals.errors, regions, totals.crossings, complete, signal
        )

    def _get_class_counts(self) -> tuple[dict[str, int], dict[str, dict[str, int]]]:
        """The counts by class, and by region and class."""
        totals = self.totals
        if self._is_tracking:
            return totals.track_counts, {
                name: totals.region_track_counts.get(name, {}) for name in totals.region_counts
            }
        return totals.class_counts, totals.region_counts

    def log_totals(self, engine: Engine, runtime: str, directory: Path, output_types: list[str]) -> None:
        totals, processed_count, elapsed = (
            self.totals,
            self._processed_counts.total(),
            time.perf_counter() - self._start_time,
        )
        stages = zip(astuple(self._timing), ("pre-process", "inference", "NMS"), strict=True)
        speeds = ", ".join(f"{seconds / max(processed_count, 1) * 1e3:.1f}ms {stage}" for seconds, stage in stages)
        log.info(f"Speed: {speeds} per image at shape {(1, 3, *engine.input_size)}")
        processed_text = (
            " and ".join(format_count(count, unit) for unit, count in self._processed_counts.items()) or "nothing"
        )
        log.info(
            f"Processed {processed_text} in {elapsed:.1f}s, {processed_count / elapsed:.1f} a second, with {runtime}"
        )
        if engine.options.skip_still:
            log.info(
                f"Reused detections in {self._reused_count} of {format_count(self._processed_counts['frame'], 'frame')}"
            )
        class_counts, regions = self._get_class_counts()
        summed_note = ", adding up all frames" if self._processed_counts["frame"] else ""
        counting_note = ", counting each tracked object once" if self._is_tracking else summed_note
        log.info(f"Found {_format_class_counts(class_counts)}{counting_note if totals.class_counts else ''}")
        if totals.excluded_class_counts and not totals.class_counts:
            log.info(f"--classes left out {_format_class_counts(totals.excluded_class_counts)}{summed_note}")
        for name, counts in regions.items():
            log.info(f"Inside {name}: {_format_class_counts(counts)}")
        for source, lines in totals.crossings.items():
            for line, directions in lines.items():
                crossings_text = "; ".join(
                    f"{direction} {_format_class_counts(counts)}" for direction, counts in sorted(directions.items())
                )
                log.info(f"Crossed {line} in {source}: {crossings_text or 'nothing'}")
        if totals.capped_frame_count:
            max_det, embedded_max_det = engine.options.max_det, engine.model.config.embedded_max_det
            images = format_count(totals.capped_frame_count, "image")
            if embedded_max_det is not None and embedded_max_det <= max_det:
                log.warning(
                    f"{images} reached the max_det of {embedded_max_det} that is fixed in the export, so boxes may be "
                    "missing: use the .pt file, or export without nms=True"
                )
            else:
                log.info(f"--max-det {max_det} cut off boxes in {images}")
        for camera in self._cameras:
            frames, disconnects = (
                format_count(camera.consumed_count, "frame"),
                format_count(camera.disconnect_count, "gap"),
            )
            log.info(f"{camera.input.label}: {frames}, {camera.dropped_count} dropped, {disconnects}")
        if self._latency_histogram:
            median, p95 = self._compute_latency_percentile(0.5), self._compute_latency_percentile(0.95)
            log.info(f"Delay from capture to result: median {median}ms, 95th percentile {p95}ms")
        self._log_skipped_inputs()
        if output_types:
            log.info(f"Results saved to {directory}")
        if "labels" in output_types:
            log.info(f"{self._label_file_count} labels saved to {directory / 'labels'}")

    def _log_skipped_inputs(self) -> None:
        listing = self._listing
        if self._pending_count and not listing.is_live:
            log.info(f"Stopped early: {self._pending_count} of {format_count(self._input_count, 'input')} not finished")
            if (record := self._last_frame_record) and not record.is_last:
                frame_count, expected_count = record.progress
                total = f" of {expected_count}" if expected_count >= frame_count else ""
                log.info(f"  {record.source}: stopped after frame {frame_count}{total}")
        if self._skipped_count:
            log.info(f"Resumed: {format_count(self._skipped_count, 'input')} had been done already")
        if renamed_count := sum(map(has_renamed_outputs, listing.inputs)):
            log.info(
                f"Renamed the results of {format_count(renamed_count, 'input')} with ~, since their names were taken"
            )
        if listing.skipped_by_suffix:
            suffix_counts = ", ".join(f"{count} {suffix}" for suffix, count in listing.skipped_by_suffix.most_common(8))
            log.info(f"Skipped {format_count(listing.skipped_by_suffix.total(), 'other file')}: {suffix_counts}")
        if listing.skipped_directory_count:
            hint = "" if listing.recursive else " (--recursive reads them)"
            log.info(f"Skipped {format_count(listing.skipped_directory_count, 'subfolder')}{hint}")
        if self.totals.errors:
            log.info(f"Failed: {format_count(len(self.totals.errors), 'input')}")
            for source, error_message in self.totals.errors.items():
                log.info(f"  {source}: {error_message}")

    def _format_position(self, record: FrameRecord) -> str:
        if record.media_type == "stream":
            return str(record.input_number - 1)
        frame_number, expected_count = record.progress
        length = expected_count if frame_number <= expected_count else "?"
        frame = f" ({frame_number}/{length})" if record.media_type == "video" else ""
        return f"{record.media_type} {record.input_number}/{self._input_count}{frame} {record.source}"

    def _compute_latency_percentile(self, quantile: float) -> int:
        latencies = sorted(self._latency_histogram)
        cumulative_counts = itertools.accumulate(self._latency_histogram[latency] for latency in latencies)
        return next(
            latency
            for latency, count in zip(latencies, cumulative_counts, strict=True)
            if count >= quantile * self._latency_histogram.total()
        )


def _format_class_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common()) or "nothing"
