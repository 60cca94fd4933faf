"""`--ray`: shards of the input files as tasks on a Ray cluster."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from ..concurrency.cpu_limits import resolve_thread_count
from ..core.errors import OutputError, UsageError, describe_error, import_extra
from ..core.text import format_count
from ..engine.engine import ModelLoader
from ..sinks.factory import OutputPlan
from ..sinks.records import FrameRecord
from ..sinks.writer import write_results
from ..sources.frame import InputItem
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory
from .sharding import CPU_SHARD_SIZE, GPU_SHARD_SIZE, WorkerConfig, build_worker_environment, parse_gpu_ids
from .worker_pool import STOP_POLL_SECONDS, WorkerPool

PENDING_TASKS_PER_WORKER = 4  # so that no worker idles while the driver collects results in order
MAX_TASK_RETRIES = 5
VISIBLE_GPUS_ENV_VAR = "CUDA_VISIBLE_DEVICES"


class RayWorkerPool(WorkerPool[Any]):
    def __init__(self, worker_config: WorkerConfig, load_model: ModelLoader) -> None:
        options, gpu_ids = worker_config.options, parse_gpu_ids(worker_config.options.device)
        startup_environment = {"RAY_USAGE_STATS_ENABLED": "0"} | _build_gpu_environment(gpu_ids)
        init_arguments: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if options.ray == "local":
            startup_environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, binds Ray to loopback
            core_count = resolve_thread_count(options.threads)
            init_arguments.update(num_cpus=core_count, include_dashboard=False, _node_ip_address="127.0.0.1")
        if sys.version_info >= (3, 15) and find_spec("ray") is None:  # the extra installs nothing there
            raise UsageError(
                f"--ray needs Ray, which has no build for Python 3.{sys.version_info.minor}: "
                "install lookonce with its ray extra in a Python 3.14 environment"
            )
        with _override_environment(startup_environment):  # Ray reads some variables on import
            self._ray = ray = import_extra("ray", "ray", "--ray")
        self._started_ray = not ray.is_initialized()
        if gpu_ids and not (options.ray == "local" and self._started_ray):
            raise UsageError(
                f"--device {options.device}: a running cluster schedules on all its GPUs; use --device cuda"
            )
        try:
            if self._started_ray:
                with _override_environment(startup_environment):
                    ray.init(options.ray, **init_arguments)
        except ray.exceptions.AuthenticationError as error:
            raise UsageError(
                f"--ray {options.ray}: the cluster's token is missing or wrong: "
                "set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head node"
            ) from error
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UsageError(
                f"--ray {options.ray}: cannot reach a cluster ({describe_error(error).splitlines()[0]})"
            ) from error

        resources = ray.cluster_resources()
        cpu_count = int(resources.get("CPU", 0))
        gpu_count = 0 if options.device == "cpu" or options.int8 else int(resources.get("GPU", 0))
        if not cpu_count or (options.device not in ("", "cpu") and gpu_count < max(len(gpu_ids), 1)):
            self.close()
            reason = "too few GPUs" if gpu_count else "no GPU"
            raise UsageError(f"--ray {options.ray}: the cluster has {reason if cpu_count else 'no CPU'}")
        gpu_nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
        threads = max(min(int(node.get("CPU", 1) // node["GPU"]) for node in gpu_nodes), 1) if gpu_count else 1
        self.worker_count, self.shard_size = (gpu_count, GPU_SHARD_SIZE) if gpu_count else (cpu_count, CPU_SHARD_SIZE)
        self._worker_config, self._load_model = (
            worker_config.with_device("0" if gpu_count else "cpu", threads),
            load_model,
        )
        environment = {"env_vars": build_worker_environment()}
        task_resources = {"num_cpus": threads, "num_gpus": 1 if gpu_count else 0}
        self._task = ray.remote(**task_resources, max_retries=MAX_TASK_RETRIES, max_calls=0, runtime_env=environment)(
            process_shard
        )
        self.description = "Ray"

    def _start_job(self, output_plan: OutputPlan, run_directory: RunDirectory) -> None:
        self._job = self._ray.put((self._worker_config, self._load_model, output_plan, run_directory))

    def _has_capacity(self, running_count: int) -> bool:
        return running_count < PENDING_TASKS_PER_WORKER * self.worker_count

    def _submit_shard(self, inputs: list[InputItem], is_last: bool) -> Any:
        return self._task.remote(self._job, inputs)

    def _poll_shard(self, shard: Any, is_stopped: bool) -> tuple[list[FrameRecord], bool]:
        ray = self._ray
        if is_stopped:
            self._cancel_shards([shard])
            return [], True
        try:
            if not ray.wait([shard], timeout=STOP_POLL_SECONDS)[0]:
                return [], False
            runtime, records = ray.get(shard)
        except ray.exceptions.RayTaskError as error:
            raise OutputError(f"a Ray worker failed: {describe_error(error.cause).strip().splitlines()[-1]}") from error
        except ray.exceptions.RayError as error:
            reason = describe_error(error).strip().splitlines()[0]
            raise OutputError(f"a Ray task failed ({reason}); --resume continues the run") from error
        self.description = f"{runtime}, {format_count(self.worker_count, 'Ray worker')}"
        return records, True

    def _cancel_shards(self, shards: Sequence[Any]) -> None:
        for shard in shards:
            self._ray.cancel(shard, force=True)

    def close(self) -> None:
        if self._started_ray:
            self._ray.shutdown()


def process_shard(
    job: tuple[WorkerConfig, ModelLoader, OutputPlan, RunDirectory], inputs: list[InputItem]
) -> tuple[str, list[FrameRecord]]:
    worker_config, load_model, output_plan, run_directory = job
    if not os.path.isdir(run_directory.get_absolute_path("")):
        raise OutputError(
            f"a worker cannot access {run_directory.get_absolute_path('')}: --ray needs storage that every node shares"
        )
    engine = worker_config.create_engine(load_model)  # `load_model` caches the model for later shards
    with FrameReader(engine.options, engine.cpu_limiter) as reader:
        reader.add_inputs(inputs, is_last=True)
        batches = write_results(engine, reader, engine.cpu_limiter.core_count, output_plan, run_directory)
        return engine.model.description, [record for batch in batches for record in batch]


def _build_gpu_environment(gpu_ids: list[str]) -> dict[str, str]:
    """Return the variables that limit a new Ray instance to `gpu_ids`, which are torch's indices in this process."""
    if gpu_ids and VISIBLE_GPUS_ENV_VAR in os.environ:
        visible_ids = os.environ[VISIBLE_GPUS_ENV_VAR].split(",")
        return {VISIBLE_GPUS_ENV_VAR: ",".join(visible_ids[i] for i in map(int, gpu_ids) if i < len(visible_ids))}
    return {VISIBLE_GPUS_ENV_VAR: ",".join(gpu_ids)} if gpu_ids else {}


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set `variables` in this context only, so that the caller's own child processes do not inherit them."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous_values)
