"""The steps of a stream that follow detection: reuse for unchanged frames, blur, `prepare`, and tracking."""

from collections.abc import Callable

from ..analytics.regions import ShapeOutOfBoundsError
from ..analytics.tracking import MultiSourceTracker
from ..postprocess.tiles import TilingInterruptedError
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from .frame_processor import FrameProcessor
from .result import ImageRetention, Result


class StreamTransforms[Prepared]:
    """The transforms of one stream. A result is prepared on its worker unless it depends on other frames."""

    def __init__(
        self,
        processor: FrameProcessor,
        reader: FrameReader,
        prepare: Callable[[list[Result]], list[Prepared]],
        retention: ImageRetention,
        trackers: MultiSourceTracker,
    ) -> None:
        self._options, self._cpu_limiter = processor.options, processor.cpu_limiter
        self._reader, self._prepare, self._retention, self._trackers = reader, prepare, retention, trackers
        self._prepared: dict[Result, Prepared] = {}
        self._last_inferred: dict[InputItem, Result] = {}  # per video or camera, before tracking
        self._anonymizer = None
        if processor.blur_targets and retention is not ImageRetention.NONE:
            from .anonymizer import Anonymizer

            self._anonymizer = Anonymizer(processor.blur_targets)

    def run_unordered(self, results: list[Result]) -> None:
        """Blur and prepare the `results` that depend on no other frame. Runs on a worker, in any order."""
        independent = [
            result
            for result in results
            if not result.source_frame.is_unchanged and result.error_type is not TilingInterruptedError
        ]
        if self._anonymizer:
            independent = [result for result in independent if result.source_frame.input.media_type == "image"]
            with self._cpu_limiter:
                for result in independent:
                    self._anonymizer.anonymize_image(result)
        self._prepare_results(independent)

    def run_ordered(self, results: list[Result], is_end_of_stream: bool = False) -> list[tuple[Result, Prepared]]:
        """Take `results` in stream order, and return the completed ones, each with its prepared value."""
        results = list(filter(self._admit_result, results))
        if self._options.skip_still:
            self._reuse_detections(results)
        if self._anonymizer:
            results = self._anonymize_videos(results, is_end_of_stream)
        self._prepare_results([result for result in results if result not in self._prepared])
        for result in results if self._options.uses_tracking else ():
            tracked = self._trackers.update(
                result.source_frame, result.detections, result.low_confidence_detections, result.image_size
            )
            result.detections, result.crossings, result.trails, result.ended_objects, result.new_crossings = tracked
        return [(result, self._prepared.pop(result)) for result in results]

    def _prepare_results(self, results: list[Result]) -> None:
        if results:
            with self._cpu_limiter:
                self._prepared.update(zip(results, self._prepare(results), strict=True))
            for result in results:
                result.release(self._retention)

    def _admit_result(self, result: Result) -> bool:
        """Return False for the frames of an aborted input."""
        frame = result.source_frame
        if result.error_type is TilingInterruptedError:  # drop its later frames too, so that none is skipped
            self._reader.aborted_inputs.add(frame.input)
        if frame.input in self._reader.aborted_inputs:
            self._prepared.pop(result, None)
            return False
        if result.error_type is ShapeOutOfBoundsError and frame.stream_info:
            self._reader.abort_input(frame)
        return True

    def _reuse_detections(self, results: list[Result]) -> None:
        for result in results:
            frame = result.source_frame
            if frame.is_unchanged:
                result.copy_detections_from(self._last_inferred[frame.input])
            else:
                self._last_inferred[frame.input] = result.without_image()
            if frame.is_last:
                del self._last_inferred[frame.input]

    def _anonymize_videos(self, results: list[Result], is_end_of_stream: bool) -> list[Result]:
        """Return the results that are ready. Video frames are delayed by the anonymizer's lookahead."""
        assert self._anonymizer
        released: list[Result] = []
        for result in results:
            released += [result] if result in self._prepared else self._anonymizer.add_frame(result)
        return [*released, *self._anonymizer.flush_stalled(run_ended=is_end_of_stream)]
