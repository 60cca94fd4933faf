"""The state that the dashboard displays. The run's thread writes it, and the server's thread reads it."""

import re
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.converters import MIN_PIXEL_COORDINATE, NamedShape
from ..config.options import Options, format_flag
from ..config.shell_quoting import join_shell_arguments
from ..core.types import Array
from ..engine.result import Result
from ..sinks.base import FrameOutput
from ..sources.frame import CameraState
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory
from .event_list import EventList, EventRecord, find_sibling_directories
from .frame_history import FrameHistory

SCHEME_AND_CREDENTIALS = re.compile(r"^\w+://(\*+@)?")


def create_titles(labels: Sequence[str]) -> list[str]:
    """For each redacted URL or device name: its number from 1, and the URL segments that not all labels share."""
    if len(labels) == 1:
        return [SCHEME_AND_CREDENTIALS.sub("", labels[0])]
    segment_lists = [re.findall("[^/?&]+", SCHEME_AND_CREDENTIALS.sub("", label)) for label in labels]
    common_segments = (
        {segment for segment in segment_lists[0] if all(segment in segments for segments in segment_lists)}
        if labels
        else set()
    )
    return [
        f"Camera {number} · {'/'.join([part for part in segments if part not in common_segments] or segments[-1:])}"
        for number, segments in enumerate(segment_lists, 1)
    ]


FPS_WINDOW_SECONDS = 3.0  # averaging window of the frame rate
STALE_SECONDS = 3.0  # the client polls every second, so it marks stale data within 5 s


@dataclass(eq=False)
class SourcePanel:
    """The state of one camera, or of all files of a run."""

    source: str
    camera: CameraState | None = None
    title: str = ""
    frame_count: int = 0
    event_count: int = 0
    latest_result: Result | None = None
    pending_output: FrameOutput | None = None  # the latest output, until it is rendered to `annotated_image`
    annotated_image: Array | None = None  # (height, width, 3) BGR
    frame_times: deque[float] = field(default_factory=lambda: deque(maxlen=300))  # of the latest frames

    def get_status(self, state: str, error_message: str | None) -> dict[str, Any]:
        """Counts of objects are included only while `state` is "running", since they describe the present."""
        result, camera, now = self.latest_result, self.camera, time.monotonic()
        recent_times = [timestamp for timestamp in self.frame_times.copy() if now - timestamp < FPS_WINDOW_SECONDS]
        detections = result.detections if result and state == "running" else None
        regions = {} if detections is None else detections.regions
        return {
            "source": self.source,
            "title": self.title or self.source,
            "live": camera is not None,
            "state": state,
            "up": camera is None or (state != "down" and camera.received_count > 0),
            "problem": error_message,
            "size": result and result.image_size,
            "frames": self.frame_count,
            "result_age": round(now - self.frame_times[-1], 1) if self.frame_times else None,
            "rate": round((len(recent_times) - 1) / (now - recent_times[0] or 1), 1) if recent_times else 0.0,
            "dropped": camera.dropped_count if camera else 0,
            "gaps": camera.disconnect_count if camera else 0,
            "events": self.event_count,
            "counts": {} if detections is None else detections.counts(),
            "regions": {name: int(is_inside.sum()) for name, is_inside in regions.items()},
            "crossings": result.crossings if result else {},
        }


class DashboardState:
    def __init__(
        self, reader: FrameReader, run_directory: RunDirectory, options: Options, detects_events: bool
    ) -> None:
        labels = [camera.input.label for camera in reader.cameras]
        self.panels = list(map(SourcePanel, labels, reader.cameras, create_titles(labels))) or [SourcePanel("")]
        self.is_finished = False
        self.polled_at = time.monotonic()  # when the run's thread last made progress
        self.events, self.history = EventList(run_directory.path), FrameHistory(options)
        self._panels_by_input = {panel.camera.input: panel for panel in self.panels if panel.camera}
        self._run_directory, self._detects_events = run_directory, detects_events
        self._aborted_inputs = reader.aborted_inputs
        self._waits_for_files = options.has_dynamic_inputs
        self._shapes = [
            _describe_shape(name, shape) for name in ("roi", "count_line") for shape in getattr(options, name)
        ]
        if detects_events:
            # Only this run's directory has been checked for unblurred clips.
            siblings = find_sibling_directories(run_directory.path, options.name) if labels and not options.blur else []
            self.events.load_earlier_events(siblings, labels)

    def add_frame(self, output: FrameOutput) -> None:
        result, output.is_retained = output.result, True
        panel = self._panels_by_input.get(result.source_frame.input, self.panels[0])
        if not panel.camera:
            self.history.add_frame(output)
            if panel.source != result.source:
                self.events.remove_earlier_events(result.source)
        self.polled_at = time.monotonic()
        panel.frame_times.append(self.polled_at)
        panel.source, panel.latest_result, panel.pending_output = result.source, result, output
        panel.frame_count += 1

    def add_events(self, events: Sequence[EventRecord]) -> None:
        for event in events:
            if self.events.add_event(event):
                next(
                    (panel for panel in self.panels if panel.source == event["source"]), self.panels[0]
                ).event_count += 1

    def render_pending(self) -> bool:
        """Render each panel's pending output, and return whether there was any."""
        pending = [(panel, output) for panel in self.panels if (output := panel.pending_output)]
        for panel, output in pending:
            panel.annotated_image, panel.pending_output = output.get_annotated_image(), None
        return bool(pending)

    def get_source_statuses(self) -> list[dict[str, Any]]:
        return [panel.get_status(*self._get_state(panel)) for panel in self.panels]

    def get_status(self) -> dict[str, Any]:
        return {
            "run": self._run_directory.run_id,
            "folder": str(self._run_directory.path),
            "finished": self.is_finished,
            "sources": self.get_source_statuses(),
            "shapes": self._shapes,
            "history_length": len(self.history.entries),
            "events": self.events.get_status() if self._detects_events else None,
        }

    def _get_state(self, panel: SourcePanel) -> tuple[str, str | None]:
        """One of "starting", "running", "stalled" and "down", and the cause of the last two."""
        camera, result, now = panel.camera, panel.latest_result, time.monotonic()
        if camera and (camera.has_ended or camera.error_message):
            return "down", "the stream has ended" if camera.has_ended else camera.error_message
        if camera and camera.input in self._aborted_inputs:
            return "down", "processing was stopped by an error; see the log"
        if result is None:
            return "starting", None
        frame = result.source_frame
        frame_timeout = (
            max(STALE_SECONDS, 2 / float(frame.stream_info.frame_rate)) if frame.stream_info else STALE_SECONDS
        )
        if camera and camera.latest_frame is None and now - camera.received_at > frame_timeout:
            return "down", f"no frame received for {now - camera.received_at:.0f} s"
        # A slow model and --vid-stride both lengthen the normal interval between results.
        interval = frame.display_interval[1] - frame.display_interval[0] if camera else 0.0
        result_timeout = max(STALE_SECONDS, 2 * (interval + len(self.panels) * result.timing.inference))
        may_be_idle = self.is_finished or self._waits_for_files
        age = now - (
            self.polled_at if may_be_idle else max(panel.frame_times[-1], camera.connected_at if camera else 0.0)
        )
        if age > result_timeout:
            return "stalled", f"lookonce has processed no frame for {age:.0f} s"
        is_before_reconnect = camera and panel.frame_times[-1] < camera.connected_at
        return "starting" if is_before_reconnect else "running", None


def _describe_shape(option_name: str, shape: NamedShape) -> dict[str, Any]:
    """A region or line of this run, with the shell-quoted flag that reproduces it."""
    value = f"{shape.name}={','.join(str(coordinate).removesuffix('.0') for coordinate in shape.points)}"
    arguments = [f"{format_flag(option_name)}={value}"] if value.startswith("-") else [format_flag(option_name), value]
    return {
        "tool": "region" if option_name == "roi" else "line",
        "name": shape.name,
        "camera": shape.camera_number,
        "points": list(zip(shape.points[::2], shape.points[1::2], strict=True)),
        "is_in_pixels": max(shape.points) >= MIN_PIXEL_COORDINATE,
        "flag": join_shell_arguments(arguments),
    }
