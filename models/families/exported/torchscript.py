"""TorchScript exports, which torch's own interpreter runs."""

import importlib
import io
import json
import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.jit._serialization import load as load_torchscript  # torch no longer has a public way

from ...backends.devices import resolve_devices
from ...backends.torch_ops import TorchOps
from ...backends.torch_runtime import TorchRuntime
from ...backends.torch_session import ForwardFunction
from ...base import ExecutionContext, Model, RuntimeConfig
from ...errors import ModelError
from ...ops import Array, Candidates
from ...prediction import Prediction
from ...weights.checkpoint import ModelFile
from .graph_edits import read_torchscript_thresholds
from .model import ExportedModel, select_main_outputs


class TorchScriptModel(ExportedModel):
    """After the validation run has identified the layout, only rows that may exceed `min_score` are downloaded."""

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        if self.config.task in ("classify", "segment") or not self._layout.is_dense:
            return super().predict(contexts, images, min_score)
        layout = self._layout
        has_anchors = layout.layout_type == "anchors"
        scalar_inputs = {"min_score": np.array([min_score], np.float32)}
        if not has_anchors:
            scalar_inputs["classes"] = np.array([layout.class_count])
        outputs: dict[str, Array] = {}

        def run_as_one_image(inputs: dict[str, Array]) -> dict[str, Array]:
            outputs.update(contexts[0](inputs | scalar_inputs))
            rows = outputs["rows"][: outputs["counts"][: len(images)].sum()]  # the other rows belong to padding images
            return {"rows": (rows if has_anchors else rows.T)[None]}

        (batch,) = super().predict([run_as_one_image], images, -np.inf)
        return batch.split_by_image(np.repeat(np.arange(len(images)), outputs["counts"][: len(images)]), len(images))


def _select_candidates(output: torch.Tensor, min_score: float, class_count: int | None) -> Candidates:
    """`class_count` is the number of classes in the anchor-free layout, and None in the anchor-based layout."""
    table = output.transpose(1, 2) if class_count else output
    scores = table[..., 4 : 4 + class_count].amax(2) if class_count else table[..., 4]
    return Candidates(~(scores.float() <= min_score), lambda image_indices, positions: table[image_indices, positions])


def read_torchscript(file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    data = file.data
    archive = zipfile.ZipFile(io.BytesIO(data))
    config_json = next((archive.read(name) for name in archive.namelist() if name.endswith("/extra/config.txt")), b"")
    metadata = json.loads(config_json or b"{}")
    # A trace has the grids of its tracing shape as constants.
    size = metadata.get("imgsz") or runtime_config.imgsz or (640,)
    shape = metadata.get("shape") or [metadata.get("batch", 1), metadata.get("channels", 3), size[0], size[-1]]
    source_files = (archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    has_nms = any(b"ops.torchvision." in text for text in source_files)
    if has_nms:
        importlib.import_module("torchvision")  # registers its NMS with torch, and takes a second

    def load_network(device: torch.device) -> Any:
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated the format
            try:
                return load_torchscript(io.BytesIO(data), device).eval()
            except RuntimeError as error:
                raise ModelError("the file is corrupt, or uses operations that this torch version lacks") from error

    def create_forward(device: torch.device, dtype: torch.dtype) -> ForwardFunction:
        network, ops = load_network(device).to(dtype), TorchOps(device, dtype)

        def forward(inputs: dict[str, Any]) -> dict[str, Any]:
            # Profiling takes seconds and gains nothing, but without it a traced NMS receives float64 boxes.
            with torch.jit.optimized_execution(has_nms):  # type: ignore[attr-defined]
                outputs = network(ops.normalize_image(inputs["images"]))
            output_list = outputs if isinstance(outputs, tuple | list) else [outputs]
            tensors = [x for x in output_list if isinstance(x, torch.Tensor)]
            if "min_score" in inputs:
                return {
                    "rows": _select_candidates(
                        select_main_outputs(tensors, False)[0], inputs["min_score"], inputs.get("classes")
                    )
                }
            return {str(index): x for index, x in enumerate(tensors)}

        return forward

    devices = resolve_devices(runtime_config.device)
    runtime_config = runtime_config._replace(half=runtime_config.half and devices != ["cpu"])
    runtime = TorchRuntime(create_forward, devices, runtime_config, has_fixed_batch_size=True)
    model = TorchScriptModel({file.path: file.digest}, runtime, shape, metadata, runtime_config)
    if model.has_nms:
        model.set_embedded_thresholds(read_torchscript_thresholds(load_network(torch.device("cpu")).inlined_graph))
    return model
