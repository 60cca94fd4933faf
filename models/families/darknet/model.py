"""A Darknet model: its head, its network, and the files that it is read from."""

import hashlib
import json
import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...arrays import get_array_module, sigmoid, validate_channel_count
from ...base import Model, RuntimeConfig
from ...config import MAX_INPUT_SIDE, ModelConfig
from ...errors import ModelError
from ...layers import Convolution
from ...ops import ConvParams, Ops, Tensor
from ...weights.checkpoint import ModelFile, validate_weights_content
from ..yolo.heads.anchor_based import AnchorHead
from ..yolo.heads.base import AnchorPoints
from ..yolo.model import YoloModel
from ..yolo.network import HeadedNetwork
from .cfg import CfgSection, parse_cfg
from .layers import MAX_CHANNELS, MAX_STRIDE, DarknetConvolution, DetectionLevel, NetworkBuilder

MAX_TEXT_BYTES = 1 << 20  # of a .cfg or .names file; yolov4.cfg has 12 kB
DISABLED_ANCHOR_LOGIT = -1e4  # its sigmoid is 0, and it is finite in fp16
CHECKPOINT_SUFFIX_PATTERN = re.compile(r"_(best|last|final|ema|\d+)$")  # that training appends to the cfg's stem


class DarknetHead(AnchorHead):
    """All `[yolo]` layers. A level with fewer anchors than another is padded with disabled anchors."""

    base_config = ModelConfig(resize_mode="stretch")

    def __init__(self, levels: Sequence[DetectionLevel]) -> None:
        anchor_count = max(len(level.anchors) for level in levels)
        self.class_count, self._has_new_coords = levels[0].class_count, levels[0].has_new_coords
        self._values_per_anchor = 5 + self.class_count
        self.strides = [float(level.stride) for level in levels]
        self.anchors = np.stack([np.resize(level.anchors, (anchor_count, 2)) for level in levels])
        self._convs = [self._pad_anchors(level.convolution, anchor_count) for level in levels]
        self._xy_scales = {level.stride: level.xy_scale for level in levels}

    def _pad_anchors(self, convolution: DarknetConvolution, anchor_count: int) -> Convolution:
        weight, bias = convolution.weight_and_bias
        shape = anchor_count * self._values_per_anchor, weight.shape[1], 1, 1
        padded = DarknetConvolution(shape, ConvParams(), has_batch_norm=False)
        padded.weight_and_bias = np.resize(weight, shape), np.resize(bias, shape[0])
        padded.weight_and_bias[1][len(bias) + 4 :: self._values_per_anchor] = DISABLED_ANCHOR_LOGIT
        return padded

    def decode_logits(self, logits: Tensor, anchor_points: AnchorPoints) -> Tensor:
        cells, strides, anchors = anchor_points
        rows = sigmoid(logits)
        xy_scale = sum((strides == stride) * scale for stride, scale in self._xy_scales.items())
        rows[:, :2] = ((rows[:, :2] - 0.5) * xy_scale + 0.5 + cells) * strides
        if self._has_new_coords:
            rows[:, 2:4] = (rows[:, 2:4] * 2) ** 2 * anchors
        else:
            log_sizes = logits[:, 2:4].clip(max=math.log(MAX_INPUT_SIDE))  # keeps areas finite in float32
            rows[:, 2:4] = get_array_module(logits).exp(log_sizes) * anchors
        return rows


class DarknetNetwork(HeadedNetwork):
    """The network of a cfg's `sections`, with the parameters in `data`, the content of its weights file."""

    def __init__(self, sections: Sequence[CfgSection], data: bytes) -> None:
        net = sections[0]
        channels = validate_channel_count(net.get_integer("channels", 1, MAX_CHANNELS))
        builder = NetworkBuilder(sections[1:], channels)
        if not builder.levels:
            net.raise_error("the network has no [yolo] layer; expected a YOLOv3 or YOLOv4 detector")
        _assign_parameters(list(builder.convolutions.values()), data)
        levels = sorted(builder.levels, key=lambda level: level.stride)
        self.head = DarknetHead(levels)
        self._output_indices = [level.input_index for level in levels]
        # The last layer that reads each output. Layers that do not reach the head are omitted.
        self._last_use = dict.fromkeys(self._output_indices, len(sections))
        for index, node in reversed(builder.nodes.items()):
            for source in node.input_indices if index in self._last_use else ():
                self._last_use.setdefault(source, index)
        self._nodes = {index: node for index, node in builder.nodes.items() if index >= 0 and index in self._last_use}

        self.config = config = self.head.build_config()
        config.channels = channels
        config.input_size = net.get_integer("height", 1, MAX_INPUT_SIDE), net.get_integer("width", 1, MAX_INPUT_SIDE)
        config.stride = math.lcm(*(node.stride or 1 for node in builder.nodes.values()))
        if config.stride > MAX_STRIDE:
            net.raise_error(f"the layers' common stride is {config.stride:,}, more than the limit of {MAX_STRIDE}")
        if net.get_integer("letter_box", 0, 1, 0):
            config.resize_mode, config.pad_to_size = "letterbox", True

    def _run_body(self, ops: Ops, images: Tensor, return_features: bool) -> tuple[list[Tensor], dict[str, Tensor]]:
        maps, features = {-1: ops.normalize_image(images)}, {}
        for index, node in self._nodes.items():
            maps[index] = node.forward(ops, *(maps[source] for source in node.input_indices))
            if return_features and node.type_name not in ("route", "dropout"):  # those may alias their input
                features[f"stage{index}_{node.type_name}"] = maps[index]
            maps = {source: x for source, x in maps.items() if self._last_use[source] > index}
        return [maps[index] for index in self._output_indices], features


def _assign_parameters(convolutions: Sequence[DarknetConvolution], data: bytes) -> None:
    """Give each convolution its floats. They follow three version numbers and a 32-bit or 64-bit image count."""
    major, minor = struct.unpack("<2i", data[:8].ljust(8, b"\0"))
    offset = 20 if major * 10 + minor >= 2 else 16
    expected_size = offset + 4 * sum(convolution.float_count for convolution in convolutions)
    if len(data) != expected_size:
        raise ModelError(
            f"the cfg describes {expected_size:,} bytes of weights, and the file has {len(data):,}: "
            "the file is truncated, or belongs to another cfg"
        )
    for convolution in convolutions:
        convolution.values = np.frombuffer(data, "<f4", convolution.float_count, offset)
        offset += convolution.values.nbytes


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ModelError(f"{path.name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")  # UTF-8 or UTF-16, with or without a BOM


def _find_sidecar(weights_path: Path, suffix: str) -> Path | None:
    """For `x_best.weights`, `x_best` or else `x` with `suffix`."""
    stems = weights_path.stem, CHECKPOINT_SUFFIX_PATTERN.sub("", weights_path.stem)
    return next(filter(Path.is_file, (weights_path.with_name(stem + suffix) for stem in stems)), None)


def _read_class_names(weights_path: Path, class_count: int) -> list[str] | None:
    """Read the weights' own `.names` file, or else the only list of `class_count` names in their directory."""

    def read_names(path: Path) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, _read_text(path).splitlines())))

    if path := _find_sidecar(weights_path, ".names"):
        if len(names := read_names(path)) != class_count:
            raise ModelError(f"{path.name} has {len(names):,} class names, and the cfg has classes={class_count}")
        return list(names)
    paths = filter(Path.is_file, weights_path.parent.glob("*.names"))
    candidates = {names for names in map(read_names, paths) if len(names) == class_count}
    return list(candidates.pop()) if len(candidates) == 1 else None


def read_darknet(model_file: ModelFile, runtime_config: RuntimeConfig) -> Model:
    """Load a `.weights` file. Raises ModelError if its cfg is missing, invalid or does not match it."""
    path = model_file.path
    if model_file.has_suffix(".cfg"):
        raise ModelError("the file is a Darknet cfg, which has no weights: pass the .weights file beside it")
    validate_weights_content(model_file.data)
    cfg_path = _find_sidecar(path, ".cfg")
    if cfg_path is None:
        raise ModelError(f"Darknet weights need their network's cfg: put it beside them as {path.stem}.cfg")
    cfg_text = _read_text(cfg_path)
    network = DarknetNetwork(parse_cfg(cfg_text, cfg_path.name), model_file.data)
    names = network.config.class_names = _read_class_names(path, network.config.class_count)
    digest = hashlib.sha256((model_file.digest + cfg_text).encode()).hexdigest()
    model = YoloModel(path, digest, network, runtime_config)
    model.supported_options = ("augment", "visualize")
    model.sidecar_digests = {"names": hashlib.sha256(json.dumps(names).encode()).hexdigest()}
    return model
