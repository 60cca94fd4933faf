"""The runtime for GPUs, and for CPUs without OpenVINO."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Self

import torch

from ..base import ExecutionContext, RuntimeConfig
from ..errors import ModelError
from ..ops import Graph
from .accelerator import TorchAccelerator
from .devices import is_forked
from .torch_ops import FusedKernels, TorchOps
from .torch_session import BatchPadder, ForwardFunction, TorchExecutionContext
from .torch_transfer import DeviceTransfer, get_device_transfers, synchronize_uploads

NetworkFactory = Callable[[torch.device, torch.dtype], ForwardFunction]  # creates a replica of the network
PRECISION_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
GPU_BATCH_SIZE = 32


def get_half_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for `--half`: float16 on a GPU, bfloat16 on a CPU that supports it, otherwise float32."""
    if device.type != "cpu":
        return torch.float16
    features = torch.cpu.get_capabilities()
    return (
        torch.bfloat16
        if any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
        else torch.float32
    )


def uses_tf32(device: torch.device) -> bool:
    """Return whether float32 convolutions round inputs to a 10-bit mantissa, torch's default on Ampere and later."""
    if device.type != "cuda" or torch.version.hip or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    is_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return is_allowed and torch.cuda.get_device_capability(device)[0] >= 8


class DeviceReplica:
    """One device's network in each dtype, created on first use and shared by the device's sessions."""

    def __init__(self, network_factory: NetworkFactory, device: torch.device) -> None:
        self.device, self.transfers, self.batch_padder = device, get_device_transfers(device), BatchPadder()
        self._network_factory = network_factory
        self._networks: dict[torch.dtype, ForwardFunction] = {}
        self._lock = threading.Lock()

    def get_network(self, dtype: torch.dtype) -> ForwardFunction:
        if dtype not in self._networks:
            with self._lock:
                if dtype not in self._networks:
                    network = self._network_factory(self.device, dtype)
                    synchronize_uploads(self.device)
                    self._networks[dtype] = network
        return self._networks[dtype]


class TorchRuntime:
    is_validated = False
    accelerator: TorchAccelerator | None = None

    def __init__(
        self,
        network_factory: NetworkFactory,
        device_names: list[str],
        runtime_config: RuntimeConfig,
        has_fixed_batch_size: bool = False,
    ) -> None:
        devices = [torch.device(name) for name in device_names]
        self._threads, self._can_capture, self._has_fixed_batch_size = (
            runtime_config.threads,
            runtime_config.can_capture_graphs,
            has_fixed_batch_size,
        )
        self._dtype = get_half_dtype(devices[0]) if runtime_config.half else torch.float32
        self._replicas = [DeviceReplica(network_factory, device) for device in devices]
        self.batch_size = GPU_BATCH_SIZE if devices[0].type == "cuda" else 1
        precision = (
            "TF32" if self._dtype == torch.float32 and any(map(uses_tf32, devices)) else PRECISION_NAMES[self._dtype]
        )
        self.description = f"torch {precision} on {', '.join(map(str.upper, device_names))}"
        if runtime_config.half and self._dtype == torch.float32:
            self.description += " (--half has no effect: this CPU lacks bf16)"

    @classmethod
    def from_graph(cls, graph: Graph, devices: list[str], runtime_config: RuntimeConfig) -> Self:
        forward = graph.device_forward
        assert forward is not None
        kernels = FusedKernels()
        runtime = cls(lambda device, dtype: partial(forward, TorchOps(device, dtype, kernels)), devices, runtime_config)
        if len(devices) == 1 and devices != ["mps"]:  # with several, a batch's device is not known in advance
            runtime.accelerator = TorchAccelerator(runtime._replicas[0].device, runtime._dtype, kernels)
        return runtime

    def get_session_count(self, concurrency: int) -> int:
        if is_forked():
            if self._replicas[0].device.type != "cpu":
                raise ModelError('a GPU cannot be used after a fork: use multiprocessing.get_context("spawn")')
            self._threads = 1  # OpenMP would block forever on the parent's threads
        return sum(len(replica.transfers) for replica in self._replicas)

    def open_sessions(self, session_count: int) -> list[ExecutionContext]:
        torch.set_num_threads(self._threads)
        return [self._create_context(replica, transfer) for replica in self._replicas for transfer in replica.transfers]

    def _create_context(self, replica: DeviceReplica, transfer: DeviceTransfer) -> TorchExecutionContext:
        # A network with a fixed batch size is TorchScript, whose code may synchronize and so cannot be captured.
        batch_padder, graph_cache = (
            (None, None)
            if self._has_fixed_batch_size
            else (replica.batch_padder, transfer.create_graph_cache(self._can_capture))
        )
        return TorchExecutionContext(
            replica.get_network, self._dtype, transfer, replica.transfers, batch_padder, graph_cache, self.accelerator
        )
