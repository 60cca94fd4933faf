"""Backend selection. Each backend's library is imported only if that backend is selected."""

from ..base import Runtime, RuntimeConfig
from ..errors import ModelError
from ..ops import Graph
from .devices import is_installed, require_torch, resolve_devices


def uses_openvino(runtime_config: RuntimeConfig) -> bool:
    """Return whether OpenVINO is selected. Raises ModelError if the backend or device is unavailable."""
    if runtime_config.backend == "openvino":
        if runtime_config.device.lower() not in ("", "cpu") or not is_installed("openvino"):
            raise ModelError("--backend openvino needs --device cpu and the openvino package")
        return True
    if runtime_config.backend == "torch":
        require_torch("--backend torch")
    return (
        resolve_devices(runtime_config.device) == ["cpu"]
        and runtime_config.backend == "auto"
        and is_installed("openvino")
    )


def create_runtime(graph: Graph, runtime_config: RuntimeConfig) -> Runtime:
    """Create the OpenVINO or torch runtime for `graph`. Compilation is deferred until a session opens."""
    if uses_openvino(runtime_config):
        from .openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime.from_graph(graph, runtime_config)
    require_torch("inference without OpenVINO")
    from .torch_runtime import TorchRuntime

    return TorchRuntime.from_graph(graph, resolve_devices(runtime_config.device), runtime_config)
