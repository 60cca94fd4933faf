"""Multiplexing of live sources. Each has a reader thread, and a new frame replaces an unconsumed one."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from ...concurrency.scheduler import start_daemon_thread
from ...config.options import Options
from ...core import clock, log
from ...core.errors import InputError, UsageError, describe_error
from ..frame import CameraState, Frame, InputItem, TruncatedInputError
from .registry import get_live_source_type
from .types import LiveConnection, LiveFrame

INITIAL_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.25, 5.0  # heuristic bounds of the exponential back-off


class CameraMultiplexer:
    """Reads `inputs` concurrently, reconnects after failures, and yields the latest frame of each."""

    def __init__(self, inputs: Sequence[InputItem], options: Options, log_message: Callable[[str], None]) -> None:
        self.cameras = [CameraState(item) for item in inputs]
        self._options, self._log_message = options, log_message
        self._condition = threading.Condition()
        self._stop_event = threading.Event()
        self._threads: list[tuple[threading.Thread, float]] = []  # each with its join timeout in seconds

    def open(self) -> None:
        """Start the readers. A single camera that fails raises UsageError; one of several is retried."""
        atexit.register(self.close)  # a program may exit without closing its stream
        try:
            for camera in self.cameras:
                address = camera.input.address
                assert address is not None
                source = get_live_source_type(address)(address, self._options, len(self.cameras) == 1)
                thread = start_daemon_thread(self._read_with_retries, camera, source.connect)
                self._threads.append((thread, source.join_timeout_seconds))
            if len(self.cameras) == 1:
                self._wait_for_first_frame(self.cameras[0])
        except BaseException:
            self.close()
            raise

    def _wait_for_first_frame(self, camera: CameraState) -> None:
        with self._condition:
            self._condition.wait_for(lambda: camera.received_count or camera.error_message)
        if not camera.received_count:
            raise UsageError(f"{camera.input.label}: {camera.error_message}")

    def __iter__(self) -> Iterator[Frame]:
        """Yield frames in round-robin order, skipping cameras that have no new frame."""
        round_robin = deque(self.cameras)
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: (
                        self._stop_event.is_set()
                        or any(state.latest_frame for state in round_robin)
                        or all(state.has_ended for state in round_robin)
                    )
                )
                camera = next((state for state in round_robin if state.latest_frame), None)
                if camera is None or camera.latest_frame is None or self._stop_event.is_set():
                    return
                frame, camera.latest_frame = camera.latest_frame, None
                if frame.load:
                    self._assign_number_and_time(camera, frame)
                self._condition.notify_all()
            round_robin.remove(camera)
            round_robin.append(camera)
            yield frame

    def _assign_number_and_time(self, camera: CameraState, frame: Frame) -> None:
        """Keep timestamps monotonic, even if a source is reclassified from a recording to a camera."""
        assert frame.arrival_time is not None and frame.stream_info is not None
        frame.number, camera.consumed_count = camera.consumed_count, camera.consumed_count + 1
        camera.time_origin = min(camera.time_origin, frame.arrival_time - (frame.time or 0))
        if frame.time is None:
            frame.time = frame.arrival_time - camera.time_origin
        frame.display_interval = frame.time, frame.time + self._options.vid_stride / float(frame.stream_info.frame_rate)

    def stop(self) -> None:
        self._stop_event.set()
        with self._condition:
            self._condition.notify_all()

    def close(self) -> None:
        self.stop()
        stop_time = time.monotonic()
        for thread, timeout_seconds in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(stop_time + timeout_seconds - time.monotonic(), 0))
        atexit.unregister(self.close)

    def _read_with_retries(self, camera: CameraState, connect: Callable[[], LiveConnection]) -> None:
        delay = INITIAL_RETRY_SECONDS
        while not camera.has_ended:
            start_time, previous_count, error_message = time.monotonic(), camera.received_count, None
            try:
                self._read_connection(camera, connect())
            except TruncatedInputError as error:
                self._publish_error(camera, str(error))
            except InputError as error:
                error_message = str(error)
            except Exception as error:  # no driver error may stop the other cameras
                error_message = f"{type(error).__name__}: {describe_error(error)}"
            is_invalid_source = len(self.cameras) == 1 and not camera.received_count
            with self._condition:
                camera.has_ended = error_message is None or is_invalid_source or self._stop_event.is_set()
                if camera.error_message is None and not camera.has_ended:
                    if camera.received_count:
                        camera.disconnect_count += 1
                    log.warning(f"{camera.input.label}: {error_message}; retrying")
                camera.error_message = error_message
                self._condition.notify_all()
            was_stable = camera.received_count > previous_count and time.monotonic() - start_time > 1
            delay = INITIAL_RETRY_SECONDS if was_stable else min(2 * delay, MAX_RETRY_SECONDS)
            if not camera.has_ended and self._stop_event.wait(delay):
                return

    def _publish_error(self, camera: CameraState, error_message: str) -> None:
        """Publish an error frame. As for a corrupt file, the run continues and exits with a failure status."""
        with self._condition:
            self._condition.wait_for(lambda: camera.latest_frame is None or self._stop_event.is_set())
            camera.latest_frame = Frame(camera.input, None, error_message)
            self._condition.notify_all()

    def _read_connection(self, camera: CameraState, connection: LiveConnection) -> None:
        with closing(connection):
            for index, live_frame in enumerate(connection):
                if self._stop_event.is_set():
                    return
                if index == 0:
                    camera.connected_at = time.monotonic()
                    height, width = live_frame.image_size
                    prefix = f"{camera.input.number}/{len(self.cameras)}: {camera.input.label}"
                    self._log_message(
                        f"{prefix}... Success ({width}x{height} at {float(live_frame.stream_info.frame_rate):.2f} FPS)"
                    )
                self._publish_frame(camera, live_frame)

    def _publish_frame(self, camera: CameraState, live_frame: LiveFrame) -> None:
        index = camera.received_count
        frame = Frame(
            camera.input,
            live_frame.load,
            is_last=False,
            index=index,
            time=live_frame.time,
            stream_info=live_frame.stream_info,
        )
        frame.arrival_time, frame.wall_time = time.monotonic(), clock.get_local_time()
        with self._condition:
            if live_frame.time is not None:  # frames of a recording are never dropped
                self._condition.wait_for(lambda: camera.latest_frame is None or self._stop_event.is_set())
            camera.received_at, camera.received_count, camera.error_message = frame.arrival_time, index + 1, None
            if index % self._options.vid_stride == 0:
                if camera.latest_frame and camera.consumed_count:  # ignore drops while the model loads
                    camera.dropped_count += 1
                camera.latest_frame = frame
            self._condition.notify_all()
