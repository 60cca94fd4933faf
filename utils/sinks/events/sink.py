"""The sinks and the table for events."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...sources.frame import InputItem
from ..base import FrameOutput, Sink, TableFormat

if TYPE_CHECKING:
    from .recorder import EventRecorder

EVENTS_TABLE = "events.jsonl"
STREAM_TIMEOUT_SECONDS = 30.0  # heuristic: twice the duration of a stall and a few reconnection attempts


def has_event_ended(event: dict[str, Any]) -> bool:
    return event["end"] is not None or "interrupted" in event


def format_event_lines(output: FrameOutput) -> str:
    return "".join(json.dumps(event) + "\n" for event in output.events if has_event_ended(event))


TABLE_FORMAT = TableFormat(format_event_lines)


@dataclass
class EventSink(Sink):
    """Reads a frame's original image and later saves the annotated one, so it must be the first sink that draws."""

    output_type = "events"
    needs_annotation = True
    _recorders: dict[InputItem, "EventRecorder"] = field(default_factory=dict)
    _obsolete_markers: list[str] = field(default_factory=list)  # of ended events whose rows are not yet journaled
    _has_run_ended: bool = False

    def commit(self, output: FrameOutput) -> None:
        from .recorder import EventRecorder, recover_interrupted_events

        item = output.result.source_frame.input
        if output.is_image:
            return
        if item not in self._recorders:
            if self._uses_markers(output):
                output.events.extend(recover_interrupted_events(self.run_directory))
            self._recorders[item] = EventRecorder(self, output)
        self._recorders[item].add_frame(output, len(self._recorders))
        self._update_markers(output)

    def finish_input(self, output: FrameOutput) -> None:
        if recorder := self._recorders.pop(output.result.source_frame.input, None):
            recorder.end_event(output)
            self._update_markers(output)

    def flush_stalled(self, run_ended: bool) -> list[FrameOutput]:
        self._remove_obsolete_markers()
        now, outputs = time.monotonic(), []
        for item, recorder in self._recorders.items():
            if run_ended or (item.media_type == "stream" and now - recorder.last_frame_at > STREAM_TIMEOUT_SECONDS):
                outputs.append(recorder.interrupt_event())
                self._update_markers(outputs[-1])
        self._has_run_ended = run_ended
        return [output for output in outputs if output.events]

    def close(self) -> None:
        """Finalize open clips. After a failure no rows can be written, so the markers are kept."""
        if self._has_run_ended:
            self._remove_obsolete_markers()
        with ExitStack() as stack:
            for recorder in self._recorders.values():
                stack.callback(recorder.interrupt_event)

    def _uses_markers(self, output: FrameOutput) -> bool:
        """Only live sources use markers, since `--resume` reprocesses a file."""
        return self.options.save_events and output.result.source_frame.input.media_type == "stream"

    def _update_markers(self, output: FrameOutput) -> None:
        from .recorder import get_event_marker_path, write_event_marker

        for event in output.events if self._uses_markers(output) else ():
            if has_event_ended(event):
                self._obsolete_markers.append(get_event_marker_path(event))
            else:
                write_event_marker(self.run_directory, event)

    def _remove_obsolete_markers(self) -> None:
        while self._obsolete_markers:
            self.run_directory.remove_untracked(self._obsolete_markers.pop())


class WebhookEventSink(EventSink):
    """For `--webhook` without `--save-events`. Its distinct output type stops a rerun from removing earlier clips."""

    output_type = "unsaved events"
