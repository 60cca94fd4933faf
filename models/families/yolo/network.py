"""A complete YOLO network: its layers, their connections and its head."""

from typing import Any

from ...arrays import validate_channel_count
from ...config import MAX_INPUT_SIDE, ModelConfig
from ...errors import ModelError
from ...layers import Layer
from ...ops import DeviceOps, Ops, Pair, SparseOps, Tensor
from ...weights.checkpoint import Checkpoint, get_dict_entries, is_tensor
from .heads.base import Head
from .heads.registry import build_head
from .module import BuildContext, PickledModule, is_module
from .registry import LAYER_REGISTRY
from .variants import apply_variant_config, normalize_head, read_transforms


class NetworkBody:
    """The layers before the head. Layers that the head does not depend on are training-only, and are omitted."""

    normalize: Layer | None = None  # applied first, to pixels from 0 to 1

    def __init__(self, modules: list[PickledModule]) -> None:
        """The last of `modules` is the head, of which only the input indices are read."""
        self._input_indices = [_read_input_indices(module, index) for index, module in enumerate(modules)]
        self._last_use: dict[int, int] = {}
        for index in reversed(range(len(modules))):
            if index in self._last_use or index == len(modules) - 1:
                self._last_use = dict.fromkeys(_to_index_list(self._input_indices[index]), index) | self._last_use
        used_modules = [(index, module) for index, module in enumerate(modules) if index in self._last_use]
        self._layers = {index: module.build_layer() for index, module in used_modules}
        self._feature_names = {index: f"stage{index}_{module.class_name}" for index, module in used_modules}
        self.output_indices = _to_index_list(self._input_indices[-1])  # the layers that the head reads

    def __call__(self, ops: Ops, images: Tensor, return_features: bool) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Return the head's input feature maps and, with `return_features`, every layer's output by name."""
        outputs = {}
        maps = {-1: self.normalize(ops, ops.normalize_image(images)) if self.normalize else ops.normalize_image(images)}
        for index, layer in self._layers.items():
            sources = self._input_indices[index]
            maps[index] = layer(
                ops, maps[sources] if isinstance(sources, int) else [maps[input_index] for input_index in sources]
            )
            if return_features and not isinstance(maps[index], list):
                outputs[self._feature_names[index]] = maps[index]
            maps = {source: x for source, x in maps.items() if self._last_use[source] > index}
        return [maps[source] for source in self.output_indices], outputs


class HeadedNetwork:
    """A network that ends in a YOLO head. `inputs` holds the images and each level's minimum logit."""

    config: ModelConfig
    head: Head

    def _run_body(self, ops: Ops, images: Tensor, return_features: bool) -> tuple[list[Tensor], dict[str, Tensor]]:
        raise NotImplementedError

    def forward(self, ops: SparseOps, inputs: dict[str, Tensor], return_features: bool) -> dict[str, Tensor]:
        maps, outputs = self._run_body(ops, inputs["images"], return_features)
        return outputs | self.head.forward(ops, maps, [inputs[f"min_logit{level}"] for level in range(len(maps))])

    def device_forward(self, ops: DeviceOps, inputs: dict[str, Tensor], return_features: bool) -> dict[str, Tensor]:
        maps, outputs = self._run_body(ops, inputs["images"], return_features)
        return outputs | self.head.device_forward(
            ops, maps, [inputs[f"min_logit{level}"] for level in range(len(maps))]
        )


class YoloNetwork(HeadedNetwork):
    def __init__(self, checkpoint: Checkpoint, boxes_only: bool) -> None:
        root = PickledModule(find_model(checkpoint.root), BuildContext(checkpoint, LAYER_REGISTRY))
        if "model" not in root.children or not root.children["model"].children:
            raise ModelError(f"expected a YOLO model, got {root.qualified_name[:100]}")
        modules = list(root.get_child("model", "torch.nn.Sequential").children.values())
        modules[-1] = normalize_head(root, modules[-1])
        self.head = build_head(modules[-1], boxes_only)
        self._body = NetworkBody(modules)
        modules[-1].validate_structure(
            len(self._body.output_indices) == len(self.head.strides), "expected one input per stride"
        )
        self.config = config = apply_variant_config(modules, self.head.build_config())
        config.class_names = parse_class_names(root.state.get("names"), config.class_count)
        config.channels = validate_channel_count(infer_input_channels(modules[0]) or 3)
        if config.round_boxes:  # a YOLOv5 variant, whose detect.py runs every model at 640
            config.trained_size = read_trained_size(checkpoint.root)
        else:
            config.input_size = read_trained_size(checkpoint.root) or config.input_size
        if config.task == "classify":
            self._body.normalize = read_transforms(root.state.get("transforms"), checkpoint, config)

    def _run_body(self, ops: Ops, images: Tensor, return_features: bool) -> tuple[list[Tensor], dict[str, Tensor]]:
        return self._body(ops, images, return_features)


def parse_class_names(stored: Any, class_count: int) -> list[str] | None:
    """Parse class names from a list or an id-to-name dict. Return None if `stored` has no valid name."""
    names_by_id = dict(enumerate(stored)) if isinstance(stored, list | tuple) else get_dict_entries(stored)
    names = [names_by_id.get(index, names_by_id.get(str(index))) for index in range(class_count)]
    if not any(isinstance(name, str | int | float) for name in names):
        return None
    return [
        str(name) if isinstance(name, str | int | float) else f"class{class_id}" for class_id, name in enumerate(names)
    ]


def infer_input_channels(module: PickledModule) -> int | None:
    """Return the input channel count of the first convolution in `module`, or None if it has none."""
    if module.type_name == "torch.nn.Conv2d":
        return module.weights["weight"].shape[1] * module.get_int("groups", 1 << 16)
    channels = next(filter(None, map(infer_input_channels, module.children.values())), None)
    return channels // 4 if channels and module.class_name == "Focus" else channels  # Focus stacks 2x2 pixels


def read_trained_size(root: Any) -> Pair | None:
    """Return the training (height, width) from Ultralytics' `train_args` or YOLOv5's `opt`, or None."""
    # The training arguments are a dict or an argparse.Namespace.
    train_args = get_dict_entries(root).get("train_args") or get_dict_entries(root).get("opt")
    size = (get_dict_entries(train_args) or get_dict_entries(getattr(train_args, "state", None))).get("imgsz")
    sides: Any = size if isinstance(size, list | tuple) else [size]
    if len(sides) in (1, 2) and all(type(side) is int and 0 < side <= MAX_INPUT_SIDE for side in sides):
        return sides[0], sides[-1]
    return None


def find_model(root: Any) -> Any:
    """Return the checkpoint's EMA model, or else its model or root. Raises ModelError if none is a module."""
    entries = get_dict_entries(root)
    for candidate in (entries.get("ema"), entries.get("model"), root):
        if is_module(candidate):
            return candidate
    if any(
        is_tensor(value)
        for container in (root, *entries.values())
        for value in list(get_dict_entries(container).values())[:1]
    ):
        raise ModelError("the file is a bare state dict, which does not define the network: pass the full checkpoint")
    raise ModelError("the checkpoint contains no model")


def _to_index_list(sources: int | list[int]) -> list[int]:
    return sources if isinstance(sources, list) else [sources]


def _read_input_indices(module: PickledModule, index: int) -> int | list[int]:
    """Return the indices of the layers that layer `index` reads, where -1 is the image."""

    def to_absolute_index(source: Any) -> int:
        module.validate_structure(
            type(source) is int and -index - 1 <= source < index,
            f"f must be the index of an earlier layer than {index}",
        )
        return int(source if source >= 0 else index + source)

    sources = module.state.get("f")
    return (
        [to_absolute_index(source) for source in sources]
        if isinstance(sources, list | tuple)
        else to_absolute_index(sources)
    )
