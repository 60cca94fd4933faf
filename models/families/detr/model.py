"""The DETR model: its file formats, class ids, and the decoding of its queries."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ...backends.factory import create_runtime, uses_openvino
from ...base import ExecutionContext, Model, RuntimeConfig
from ...config import DETR_CONFIG
from ...errors import ModelError
from ...files import DATA_DIRECTORY, compute_file_digest
from ...ops import Array, Graph, Pair
from ...prediction import Prediction, SegmentMasks
from ...weights.checkpoint import Checkpoint, ModelFile, get_dict_entries, read_safetensors
from ...weights.download import DETR_WEIGHTS_FILENAMES, read_detr_config
from .network import DetrNetwork, compute_sine_positions, decode_detr_outputs
from .state_dict import StateDict, normalize_state_dict

COCO_CATEGORY_COUNTS = (91, 250)  # detection, and panoptic with its stuff classes
LAST_THING_ID = 90  # in COCO; higher ids are stuff
MIN_SEGMENT_SCORE = 0.85  # as in the paper's panoptic inference
MASK_BATCH_SIZE = 8  # heuristic that bounds memory, since each mask has its own feature maps


class DetrModel(Model):
    supported_options = ("visualize", "decoder_layers")

    def __init__(
        self, path: Path, digest: str, state: StateDict, hub_config: dict[str, Any], runtime_config: RuntimeConfig
    ) -> None:
        is_dilated = bool(hub_config.get("dilation"))
        head_counts = (
            int(hub_config.get("encoder_attention_heads", 8)),
            int(hub_config.get("decoder_attention_heads", 8)),
        )
        try:
            self._network = network = DetrNetwork(state, is_dilated, head_counts, runtime_config.decoder_layers)
        except KeyError as error:
            raise ModelError(f"expected DETR with a ResNet backbone, but the weight {error} is missing") from error
        cache_key: tuple[object, ...] = (
            digest,
            is_dilated,
            head_counts,
            runtime_config.decoder_layers,
            runtime_config.visualize,
        )
        if network.mask_head and runtime_config.task == "detect":
            network.mask_head, cache_key = None, (*cache_key, "boxes alone")
        forward = partial(network.forward, return_attention=runtime_config.visualize)
        graphs = [
            Graph(
                cache_key,
                network.input_specs,
                forward,
                partial(network.device_forward, return_attention=runtime_config.visualize),
            )
        ]
        if mask_head := network.mask_head:
            graphs.append(Graph((*cache_key, "masks"), mask_head.input_specs, mask_head.forward, mask_head.forward))
        self._uses_device_forward = not uses_openvino(runtime_config)

        labels = {int(category): str(name) for category, name in (hub_config.get("id2label") or {}).items()}
        coco = yaml.safe_load((DATA_DIRECTORY / "coco.yaml").read_bytes())
        self._is_coco = network.category_count in COCO_CATEGORY_COUNTS and labels.get(1, "person") == "person"
        self._category_ids = coco["category_ids"] if self._is_coco else list(range(network.category_count))
        config = replace(DETR_CONFIG, class_count=len(self._category_ids))
        if self._is_coco:
            config.class_names = coco["names"]
        elif labels:
            config.class_names = [labels.get(category_id, f"class{category_id}") for category_id in self._category_ids]
        if network.mask_head:
            labels = dict(zip(self._category_ids, config.class_names or (), strict=False)) | labels
            config.task = "panoptic"
            config.segment_names = [
                labels.get(category_id, f"category {category_id}") for category_id in range(network.category_count)
            ]
        super().__init__(config, {path: digest}, [create_runtime(graph, runtime_config) for graph in graphs])

    def predict(self, contexts: Sequence[ExecutionContext], images: Array, min_score: float) -> list[Prediction]:
        network = self._network
        batch_size, height, width = images.shape[:3]
        grid_size = network.get_grid_size(height, width)
        if self._uses_device_forward:
            batch_outputs = contexts[0]({"images": images})
        else:
            decoder_input = np.zeros((batch_size, network.query_count, network.hidden_size), np.float32)
            inputs = {
                "images": images,
                "positions": compute_sine_positions(*grid_size, network.hidden_size),
                "start": decoder_input,
            }
            batch_outputs = decode_detr_outputs(contexts[0](inputs), height, width)
        scores = batch_outputs["scores"].take(self._category_ids, axis=2)
        objectness = np.ones(scores.shape[:2], np.float32)
        predictions = []
        for index in range(batch_size):
            outputs = {name: values[index] for name, values in batch_outputs.items()}
            prediction = Prediction(outputs["boxes"], objectness[index], scores[index], outputs["scores"][:, -1])
            if "attention" in outputs:
                prediction.attention = outputs["attention"].reshape(-1, *grid_size)
            if network.mask_head:
                prediction.segments = self._predict_segments(contexts[1], outputs["scores"], outputs, grid_size)
            predictions.append(prediction)
        return predictions

    def _predict_segments(
        self, context: ExecutionContext, scores: Array, outputs: dict[str, Array], grid: Pair
    ) -> SegmentMasks:
        """Compute masks only for queries above MIN_SEGMENT_SCORE: masks cost more than the rest of the network."""
        query_indices = np.flatnonzero(scores[:, :-1].max(1) > MIN_SEGMENT_SCORE)
        laterals = {f"lateral{level}": outputs[f"lateral{level}"][None] for level in range(3)}
        masks = [np.zeros((0, *outputs["lateral2"].shape[1:]), np.float32)]
        for start in range(0, len(query_indices), MASK_BATCH_SIZE):
            weights = outputs["weights"][query_indices[start : start + MASK_BATCH_SIZE]]
            projected = np.repeat(outputs["projected"][None], len(weights), axis=0)
            inputs = {"weights": weights.reshape(len(weights), -1, *grid), "projected": projected, **laterals}
            masks.append(context(inputs)["masks"][:, 0])
        categories = scores[query_indices].argmax(1)
        is_thing = categories <= LAST_THING_ID if self._is_coco else np.ones(len(query_indices), bool)
        return SegmentMasks(np.concatenate(masks), categories, is_thing)


def read_hub_directory(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Read a Hugging Face DETR directory, or a weights file with a config.json in the same directory."""
    path = model_file.path
    directory = path if path.is_dir() else path.parent
    if not (directory / "config.json").is_file():
        raise ModelError("the file is a bare state dict with no config.json in its directory")
    config = read_detr_config(directory / "config.json")
    existing_paths = (directory / name for name in DETR_WEIGHTS_FILENAMES if (directory / name).exists())
    file = next(existing_paths, None) if path.is_dir() else path
    if file is None:
        raise ModelError(f"the directory contains no {' or '.join(DETR_WEIGHTS_FILENAMES)}")
    data = file.read_bytes()
    if file.suffix == ".safetensors":
        tensors = read_safetensors(data)
    else:
        checkpoint = Checkpoint(data)
        tensors = {name: checkpoint.get_tensor(value) for name, value in get_dict_entries(checkpoint.root).items()}
    model = DetrModel(path, hashlib.sha256(data).hexdigest(), normalize_state_dict(tensors), config, runtime_config)
    model.sidecar_digests = {"config.json": compute_file_digest(directory / "config.json")}
    return model


def read_original_checkpoint(file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Read a checkpoint of the original DETR.

    Weight shapes do not reveal DC5 or the head count. Training checkpoints record both, and released DC5 weights have
    "dc5" in their file name.
    """
    path, checkpoint = file.path, file.checkpoint
    arguments = get_dict_entries(getattr(get_dict_entries(checkpoint.root).get("args"), "state", None))
    head_count = arguments.get("nheads", 8)
    dilated = arguments.get("dilation", "dc5" in path.name.lower())
    config = {"dilation": dilated, "encoder_attention_heads": head_count, "decoder_attention_heads": head_count}
    state = normalize_state_dict({name: checkpoint.get_tensor(value) for name, value in file.state_dict.items()})
    return DetrModel(path, file.digest, state, config, runtime_config)
