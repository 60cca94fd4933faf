"""Running the engine's results through the selected sinks."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..analytics.tracked_object import TrackedObject
from ..analytics.tracking import MultiSourceTracker
from ..engine.engine import Engine
from ..engine.result import ImageRetention, Result
from ..postprocess.detections import Detections
from ..sources.reader import FrameReader
from ..storage.output_paths import get_frame_output_paths
from ..storage.run_directory import RunDirectory
from ..visualization.annotator import Annotator
from .base import REPORT_PAGE, FrameOutput, ModelInfo
from .events.sink import EVENTS_TABLE
from .factory import OutputPlan
from .open_tracks import OpenTracksSnapshot
from .records import FrameRecord, build_frame_record
from .totals import CROSSINGS_TABLE, TRACKS_TABLE

# Backfilling final track ids into a video file's table rows, so that they agree with tracks.csv.
#
# A track gets its id only when it is confirmed, and may still be discarded as spurious. A frame's rows are therefore
# delayed until each of its tracks is counted or has ended. Images and live rows are not delayed.

MAX_PENDING_FRAMES = 2000  # a track is usually decided within a second

CommittedFrame = tuple[FrameOutput, float | None]  # with a camera's latency in seconds


class TrackIdBackfill:
    def __init__(self, trackers: MultiSourceTracker) -> None:
        self._trackers = trackers
        self._pending: deque[tuple[CommittedFrame, list[TrackedObject]]] = deque()

    def add(self, output: FrameOutput, latency: float | None) -> None:
        """Queue a frame whose sinks have committed it."""
        frame = output.result.source_frame
        objects = self._trackers.objects_by_frame.pop(frame, []) if frame.input.media_type == "video" else []
        if objects:
            output = replace(output, result=output.result.without_image())
        self._pending.append(((output, latency), objects))

    def pop_ready(self, flush: bool = False) -> Iterator[CommittedFrame]:
        """Yield the frames whose track ids are final, in order. With `flush`, yield all pending frames."""
        while self._pending:
            (output, latency), objects = self._pending[0]
            is_final = all(x.is_counted or x.has_ended for x in objects)
            if not (is_final or flush or len(self._pending) > MAX_PENDING_FRAMES):
                return
            self._pending.popleft()
            if objects:
                track_ids = np.array([x.track_id if x.is_counted else -1 for x in objects], np.int64)
                output.result.detections = replace(output.result.detections, track_id=track_ids)
            yield output, latency


class Viewer(Protocol):
    """A display window or the dashboard."""

    def show(self, output: FrameOutput) -> None: ...
    def poll(self) -> None: ...


def build_model_info(engine: Engine) -> ModelInfo:
    model, detection_filter = engine.model, engine.detection_filter
    return ModelInfo(
        config=model.config,
        class_names=engine.names,
        weight_digests=model.weight_digests,
        conf_thres=detection_filter.conf_thres,
        min_score=detection_filter.min_score,
        min_candidate_score=engine.min_score,
        replay_source=getattr(model, "source", None) if engine.options.replay else None,
        dataset_class_ids=_list_dataset_class_ids(engine),
    )


def _list_dataset_class_ids(engine: Engine) -> Sequence[int]:
    if engine.options.renumber_classes and (class_mask := engine.detection_filter.class_mask) is not None:
        return np.flatnonzero(class_mask).tolist()
    return range(len(engine.names))


def write_results(
    engine: Engine,
    reader: FrameReader,
    concurrency: int,
    output_plan: OutputPlan,
    run_directory: RunDirectory,
    viewers: Sequence[Viewer] = (),
) -> Generator[list[FrameRecord]]:
    # Sinks that read the original image run first, so that annotation can draw in place. A copy would add 5% to the
    # time of a large image.
    sink_classes = sorted(output_plan.sink_classes, key=lambda sink: sink.needs_annotation)
    sinks = [sink(run_directory, engine.options, engine.cpu_limiter) for sink in sink_classes]
    trackers = MultiSourceTracker(engine.options)
    backfill = TrackIdBackfill(trackers)
    open_tracks = OpenTracksSnapshot(run_directory)
    annotator = Annotator(engine.options, engine.names)

    def prepare(results: list[Result]) -> list[FrameOutput]:
        batch = [FrameOutput(result, get_frame_output_paths(result.source_frame), annotator) for result in results]
        decoded = [output for output in batch if output.result.image_size]
        for sink in sinks:
            sink.prepare_batch(decoded)
        return batch

    def commit(result: Result, output: FrameOutput) -> None:
        frame = result.source_frame
        latency = None if frame.arrival_time is None else time.monotonic() - frame.arrival_time
        for sink in sinks:
            if result.image_size:
                sink.commit(output)
            else:
                sink.handle_failure(output)
            if frame.is_last:
                sink.finish_input(output)
        for viewer in viewers if result.image_size else ():
            viewer.show(output)
        if not output.is_retained:
            result.image = None
        backfill.add(output, latency)

    def pop_records(flush: bool = False) -> list[FrameRecord]:
        records = []
        for output, latency in backfill.pop_ready(flush):
            for sink in sinks:
                sink.commit_tracks(output)
            records.append(build_frame_record(output, output_plan.table_names, engine.options.json, latency))
        return records

    def flush_stalled_events(run_is_over: bool) -> Iterator[list[FrameRecord]]:
        for sink in sinks:
            if placeholders := sink.flush_stalled(run_is_over):
                tables = [table for table in output_plan.table_names if table == EVENTS_TABLE]
                yield [build_frame_record(output, tables, False, None) for output in placeholders]

    retention = ImageRetention.UNTIL_PREPARED if any(sink.uses_pixels for sink in sinks) else ImageRetention.NONE
    with ExitStack() as stack:
        for sink in sinks:
            stack.callback(sink.close)
            sink.start(build_model_info(engine))
        batches = engine.run_batches(
            reader, concurrency, prepare, ImageRetention.ALWAYS if viewers else retention, trackers
        )
        for batch in stack.enter_context(closing(batches)):
            if batch:
                with engine.cpu_limiter:
                    for index in range(len(batch)):  # a loop variable would keep the last frame's pixels
                        commit(*batch[index])
                    records = pop_records()
                if records:
                    yield records
                    open_tracks.update_file(trackers)
            for viewer in viewers:
                viewer.poll()
            yield from flush_stalled_events(run_is_over=False)
        if records := pop_records(flush=True):
            yield records
        yield from flush_stalled_events(run_is_over=True)
    track_tables = [name for name in output_plan.table_names if name in (TRACKS_TABLE, CROSSINGS_TABLE, REPORT_PAGE)]
    for frame, objects, crossings in trackers.close():  # tracks that were active when the run was stopped
        result = Result(frame, Detections.empty(engine.names), ended_objects=objects, new_crossings=crossings)
        output = FrameOutput(result, get_frame_output_paths(frame), annotator)
        yield [build_frame_record(output, track_tables, False, None)]
    open_tracks.update_file(trackers)
