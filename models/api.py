"""The interface of this package that the entry points import."""

from .backends.devices import query_free_gpu_bytes
from .base import RuntimeConfig
from .config import ModelConfig
from .errors import ModelError
from .load import load_model, load_model_cached, read_network_yaml
from .weights.strip import strip_optimizer

__all__ = [
    "ModelError",
    "RuntimeConfig",
    "ModelConfig",
    "load_model",
    "query_free_gpu_bytes",
    "load_model_cached",
    "read_network_yaml",
    "strip_optimizer",
]
