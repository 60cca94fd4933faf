"""Worker processes on this machine's GPUs, so that the GIL does not limit the job.

They are plain subprocesses, because multiprocessing would run the caller's script again in each.
"""

import importlib
import os
import pickle
import subprocess
import sys
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from queue import Empty, SimpleQueue
from typing import IO, Any

from ..concurrency.cpu_limits import resolve_thread_count
from ..concurrency.scheduler import start_daemon_thread
from ..core import log
from ..core.errors import OutputError
from ..engine.engine import ModelLoader
from ..sinks.factory import OutputPlan
from ..sinks.records import FrameRecord
from ..sinks.writer import write_results
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory
from .sharding import GPU_SHARD_SIZE, PACKAGE_PREFIX, WorkerConfig, build_worker_environment
from .worker_pool import STOP_POLL_SECONDS, WorkerPool

MAX_PENDING_IMAGES = 4096  # per process: twice the lookahead of shape bucketing
MAX_RESTARTS = 3  # in a job; an input that crashes every process would otherwise never end it
END_MESSAGE = "end"  # to a worker: there are no more inputs
STOP_MESSAGE = "stop"  # to a worker: stop immediately
DONE_MESSAGE = "done"  # to the driver: the worker's outputs are closed


@dataclass(eq=False)
class ProcessShard:
    worker: "WorkerProcess"
    pending: deque[InputItem]  # inputs whose last record has not arrived
    records: list[FrameRecord] = field(default_factory=list)  # received, and not yet returned
    received_count: int = 0  # records of `pending[0]`
    duplicate_count: int = 0  # records that a restarted process will send again


class WorkerProcess:
    """The driver's side of one process, which imports its libraries while the driver loads the model."""

    def __init__(self, device: str, preloaded_modules: Sequence[str]) -> None:
        self.device, self._preloaded_modules = device, preloaded_modules
        self.shards: deque[ProcessShard] = deque()  # the first is in progress, and the last may be finished
        self.is_done = False
        self.launch()

    def launch(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {PACKAGE_PREFIX}detect import serve_gpu; serve_gpu()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OPENBLAS_NUM_THREADS": "1"} | os.environ | build_worker_environment(),
            start_new_session=True,  # only the driver receives Ctrl-C, and forwards it
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same on Windows
        )
        self.send_message(self._preloaded_modules)

    def send_message(self, message: object) -> None:
        with suppress(OSError):  # `forward_messages` reports a dead process
            _send_message(self.process.stdin, message)

    def count_pending_inputs(self) -> int:
        """A video fills the process's capacity by itself."""
        return sum(
            len(shard.pending) if shard.pending[0].media_type == "image" else MAX_PENDING_IMAGES
            for shard in self.shards
            if shard.pending
        )

    def forward_messages(self, messages: "SimpleQueue[tuple[WorkerProcess, Any]]") -> None:
        """Run on a thread. The last message is the exit status."""
        process = self.process
        for message in _iter_messages(process.stdout):
            messages.put((self, message))
        messages.put((self, process.wait()))

    def add_records(self, records: list[FrameRecord]) -> None:
        for record in records:
            while len(self.shards) > 1 and not self.shards[0].pending:
                self.shards.popleft()
            shard = self.shards[0]
            if shard.duplicate_count:
                shard.duplicate_count -= 1
                continue
            shard.records.append(record)
            shard.received_count += 1
            if record.is_last and shard.pending and record.input_number == shard.pending[0].number:
                shard.pending.popleft()
                shard.received_count = 0


class ProcessPool(WorkerPool[ProcessShard]):
    """A process that dies is replaced, and its unfinished inputs are done again."""

    def __init__(self, devices: Sequence[str], uses_torch: bool) -> None:
        """Launch a process for each of `devices`, in which a device may repeat. Call `load_model` next."""
        self.worker_count, self.shard_size = len(devices), GPU_SHARD_SIZE
        self._messages: SimpleQueue[tuple[WorkerProcess, Any]] = SimpleQueue()
        self._workers: list[WorkerProcess] = []
        self._finalizer = weakref.finalize(self, _kill_workers, self._workers)
        self._workers += (WorkerProcess(device, ["torch"] * uses_torch) for device in devices)
        self._restart_count = 0
        self._last_command: str | None = None

    def load_model(self, worker_config: WorkerConfig) -> None:
        """Wait until every process has the model, so that a GPU that cannot be used is found before any work."""
        self._worker_config = worker_config
        for worker in self._workers:
            self._assign_model(worker)
        runtimes: Counter[str] = Counter()
        for _ in self._workers:
            worker, message = self._receive_message(None)
            if not isinstance(message, str):
                raise OutputError(f"a worker process exited with status {message} while loading the model")
            runtimes[message] += 1
        self.description = "; ".join(sorted(runtimes)) + f", in {self.worker_count} processes"

    def close(self) -> None:
        self._finalizer()

    def _assign_model(self, worker: WorkerProcess) -> None:
        threads = max(resolve_thread_count(self._worker_config.options.threads) // self.worker_count, 1)
        worker.send_message(self._worker_config.with_device(worker.device, threads))
        start_daemon_thread(worker.forward_messages, self._messages)

    def _start_job(self, output_plan: OutputPlan, run_directory: RunDirectory) -> None:
        self._job = output_plan, run_directory
        for worker in self._workers:
            worker.send_message(self._job)

    def _has_capacity(self, running_count: int) -> bool:
        return any(worker.count_pending_inputs() < MAX_PENDING_IMAGES for worker in self._workers)

    def _submit_shard(self, inputs: list[InputItem], is_last: bool) -> ProcessShard:
        worker = min(self._workers, key=WorkerProcess.count_pending_inputs)
        worker.send_message(inputs)
        worker.shards.append(shard := ProcessShard(worker, deque(inputs)))
        if is_last:
            self._broadcast_command(END_MESSAGE)
        return shard

    def _poll_shard(self, shard: ProcessShard, is_stopped: bool) -> tuple[list[FrameRecord], bool]:
        if is_stopped and self._last_command != STOP_MESSAGE:
            self._broadcast_command(STOP_MESSAGE)
        with suppress(Empty):
            if not (shard.records or self._is_finished(shard)):
                self._handle_message(*self._receive_message(STOP_POLL_SECONDS))
            for _ in range(self._messages.qsize()):
                self._handle_message(*self._receive_message(0))
        records, shard.records = shard.records, []
        return records, self._is_finished(shard)

    def _is_finished(self, shard: ProcessShard) -> bool:
        """Once a worker has been told to end, its last shard also waits until it has closed its outputs."""
        is_closing = self._last_command is not None and shard is shard.worker.shards[-1]
        return shard.worker.is_done or not (shard.pending or is_closing)

    def _cancel_shards(self, shards: Sequence[ProcessShard]) -> None:
        self.close()

    def _broadcast_command(self, command: str) -> None:
        self._last_command = command
        for worker in self._workers:
            worker.send_message(command)

    def _receive_message(self, timeout_seconds: float | None) -> tuple[WorkerProcess, Any]:
        worker, message = self._messages.get(timeout=timeout_seconds)
        if isinstance(message, Exception):
            raise message
        return worker, message

    def _handle_message(self, worker: WorkerProcess, message: Any) -> None:
        if isinstance(message, list):
            worker.add_records(message)
        elif message == DONE_MESSAGE or (isinstance(message, int) and self._last_command == STOP_MESSAGE):
            worker.is_done = True
        elif isinstance(message, int) and not worker.is_done:
            self._restart_worker(worker, message)

    def _restart_worker(self, worker: WorkerProcess, exit_status: int) -> None:
        self._restart_count += 1
        if self._restart_count > MAX_RESTARTS:
            raise OutputError(f"a worker process exited with status {exit_status}; --resume continues the run")
        log.warning(f"a worker process exited with status {exit_status}; a new one takes over its inputs")
        _kill_workers([worker])
        worker.launch()
        self._assign_model(worker)
        worker.send_message(self._job)
        for shard in worker.shards:
            shard.duplicate_count = shard.received_count
            worker.send_message(list(shard.pending))
        if self._last_command:
            worker.send_message(self._last_command)


def _kill_workers(workers: Sequence[WorkerProcess]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.wait()
        with suppress(OSError):
            assert worker.process.stdin is not None
            worker.process.stdin.close()


def run_gpu_worker(load_model: ModelLoader) -> None:
    """The main function of a worker process. It returns when told to stop, or when the driver has exited."""
    driver_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep library output out of the record pipe
    messages = _iter_messages(os.fdopen(os.dup(0), "rb"))

    def feed_inputs(reader: FrameReader) -> None:
        for message in takewhile(lambda message: message != STOP_MESSAGE, messages):
            reader.add_inputs([] if message == END_MESSAGE else message, is_last=message == END_MESSAGE)
        reader.stop()

    with suppress(BrokenPipeError, StopIteration):
        try:
            for module_name in next(messages):
                importlib.import_module(module_name)
            engine = next(messages).create_engine(load_model)
            _send_message(driver_pipe, engine.model.description)
            output_plan, run_directory = next(messages)
            with FrameReader(engine.options, engine.cpu_limiter) as reader:
                start_daemon_thread(feed_inputs, reader)
                for records in write_results(engine, reader, engine.cpu_limiter.core_count, output_plan, run_directory):
                    _send_message(driver_pipe, records)
            _send_message(driver_pipe, DONE_MESSAGE)
        except Exception as error:
            _send_message(driver_pipe, error)


def _send_message(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe is not None
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _iter_messages(pipe: IO[bytes] | None) -> Iterator[Any]:
    assert pipe is not None
    with pipe, suppress(EOFError, pickle.UnpicklingError):  # the peer has exited, possibly mid-message
        while True:
            yield pickle.load(pipe)
