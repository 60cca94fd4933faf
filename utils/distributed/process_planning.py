"""How many worker processes a job gets on each GPU."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..concurrency.cpu_limits import resolve_thread_count
from ..config.options import Options
from ..core.errors import UsageError
from ..sources.discovery import InputListing
from ..sources.frame import InputItem
from .sharding import parse_gpu_ids

PROCESS_COUNT_ENV_VAR = "LOOKONCE_GPU_PROCESSES"
MAX_PROCESSES_PER_GPU, CORES_PER_PROCESS = 8, 2
GPU_BYTES_PER_PROCESS, HOST_BYTES_PER_PROCESS = 5 << 30, 4 << 30  # about twice what a small model's process takes
IMAGES_PER_PROCESS = 2500  # the minimum that amortizes process start-up
SAVED_IMAGE_WEIGHT = 4  # drawing and encoding cost the host about this many times as much as labels alone
VIDEO_BYTES_PER_IMAGE = 10_000  # a frame of 1080p H.264

QueryFreeBytes = Callable[[int], int]  # from a GPU's index to its free memory, or 0 if processes cannot share it


def plan_worker_devices(options: Options, listing: InputListing, query_free_gpu_bytes: QueryFreeBytes) -> list[str]:
    """The `--device` of each worker process. Empty if the job runs in this process, on all of its GPUs."""
    needs_one_process = listing.is_live or options.view_img or options.max_frames or options.ray or options.web
    devices = parse_gpu_ids(options.device) or [options.device]
    if needs_one_process or options.replay or len(listing.inputs) < max(len(devices), 2):
        return []
    if (forced_count := os.environ.get(PROCESS_COUNT_ENV_VAR)) is None:
        count = _choose_processes_per_gpu(options, listing.inputs, devices, query_free_gpu_bytes)
    elif not forced_count.isdecimal() or not 1 <= (count := int(forced_count)) <= 64:
        raise UsageError(f"{PROCESS_COUNT_ENV_VAR} must be a number from 1 to 64, got {forced_count!r}")
    return devices * count if len(devices) * count > 1 else []


def _choose_processes_per_gpu(
    options: Options, inputs: Sequence[InputItem], devices: Sequence[str], query_free_gpu_bytes: QueryFreeBytes
) -> int:
    if options.int8 or options.backend == "openvino" or devices[0].lower() in ("cpu", "mps"):
        return 1
    weight = 1 if options.nosave and not options.save_crop else SAVED_IMAGE_WEIGHT
    videos = [item for item in inputs if item.media_type != "image"]
    workload = weight * (len(inputs) - len(videos))
    workload += sum(
        min(weight * sum(video.get_file_signature()[:1]) // VIDEO_BYTES_PER_IMAGE, IMAGES_PER_PROCESS)
        for video in videos
    )
    total = workload // IMAGES_PER_PROCESS
    if total > len(devices):  # the remaining limits cost system calls
        total = min(total, resolve_thread_count(options.threads) // CORES_PER_PROCESS)
        total = min(total, _get_host_bytes() // HOST_BYTES_PER_PROCESS)
    if (count := min(total // len(devices), MAX_PROCESSES_PER_GPU)) > 1:
        free_bytes = min(query_free_gpu_bytes(int(device) if device.isdecimal() else 0) for device in devices)
        count = min(count, free_bytes // GPU_BYTES_PER_PROCESS)
    return max(count, 1)


def _get_host_bytes() -> int:
    """The machine's memory, or its container's limit. 0 where neither is known."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits, default=0)
