"""RT-DETR's backbones, encoder and decoder."""

import math
from collections.abc import Sequence
from functools import cache, reduce

import numpy as np

from ...config import MAX_INPUT_SIDE
from ...errors import ModelError
from ...layers import Convolution, Layer
from ...ops import Array, ConvParams, Ops, Tensor
from .blocks import Block, NestingBlock, concat_chained_outputs
from .module import PickledModule
from .torch_layers import SATURATED_LOGIT, Sequential, build_fused_conv, make_lazy_tensor

# The blocks of RT-DETR's backbones, HGNet and ResNet, and of its encoder.

AIFI_POSITION_TEMPERATURE = 10_000  # of the position encodings, as in the paper
MAX_GRID_SIDE = MAX_INPUT_SIDE // 8  # cells along one side of the encoder's feature map


class HGStem(Block):
    stem1: Layer
    stem2a: Layer
    stem2b: Layer
    stem3: Layer
    stem4: Layer
    pool: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        x = ops.pad(self.stem1(ops, x), (0, 0), (1, 1))
        main_branch = self.stem2b(ops, ops.pad(self.stem2a(ops, x), (0, 0), (1, 1)))
        return self.stem4(ops, self.stem3(ops, ops.concat([self.pool(ops, x), main_branch])))


class HGBlock(Block):
    m: Sequential
    sc: Layer
    ec: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.apply_shortcut(ops, x, self.ec(ops, self.sc(ops, concat_chained_outputs(ops, [x], self.m.layers))))


class ResNetBlock(Block):
    cv1: Layer
    cv2: Layer
    cv3: Layer
    shortcut: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        main_branch = self.cv3(ops, self.cv2(ops, self.cv1(ops, x)))
        return ops.activate(ops.add(main_branch, self.shortcut(ops, x)), "relu")


class RepC3(NestingBlock):
    cv3: Layer

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return self.cv3(ops, ops.add(self.m(ops, self.cv1(ops, x)), self.cv2(ops, x)))


class AIFI(Block):
    """A transformer layer over the cells of the smallest feature map."""

    ma: Layer
    fc1: Layer
    fc2: Layer
    act: Layer
    norm1: Layer
    norm2: Layer

    def __init__(self, module: PickledModule) -> None:
        module.validate_structure(not module.state.get("normalize_before"), "normalize_before must be False")
        super().__init__(module)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        tokens = ops.to_tokens(x)
        with_positions = ops.add(tokens, ops.gather_position_encodings(_compute_sine_table(ops.size(x, 1) // 4), x))
        tokens = self.norm1(ops, ops.add(tokens, self.ma(ops, [with_positions, with_positions, tokens])))
        tokens = self.norm2(ops, ops.add(tokens, self.fc2(ops, self.act(ops, self.fc1(ops, tokens)))))
        return ops.to_feature_map(tokens, x)


@cache
def _compute_sine_table(frequency_count: int) -> Array:
    """Return (MAX_GRID_SIDE, 2 x `frequency_count`): the sines and then the cosines of each row or column index."""
    angles = np.arange(MAX_GRID_SIDE)[:, None] / AIFI_POSITION_TEMPERATURE ** (
        np.arange(frequency_count) / frequency_count
    )
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)


# RT-DETR's decoder selects the highest-scoring cells as queries, and refines their boxes layer by layer.

MAX_QUERIES = 10_000  # a limit far above real models
# These three constants are from the Ultralytics implementation.
BASE_ANCHOR_SIZE = 0.05  # the initial box on the finest level, as a fraction of the input; it doubles per level
ANCHOR_BORDER_MARGIN = 0.01  # cells within this fraction of the input's edge are masked
MAX_LOGIT = math.log(1e5)  # box coordinates are clamped to 1e-5 from 0 and 1 before refinement


class MLP(Block):
    layers: Sequential
    act: Layer
    out_norm: Layer
    optional_children = frozenset({"act", "out_norm"})

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        self.module.validate_structure(
            not any(map(self.module.state.get, ("sigmoid", "residual"))), "sigmoid and residual must be False"
        )
        *hidden, last = self.layers.layers
        for layer in hidden:
            x = layer(ops, x)
            x = self.act(ops, x) if "act" in self.module.children else ops.activate(x, "relu")
        return self.out_norm(ops, last(ops, x))


class DeformableAttention(Block):
    """Each head of each query samples a few points on each feature map, in and around the query's box."""

    sampling_offsets: Layer
    attention_weights: Layer
    value_proj: Layer
    output_proj: Layer

    def __init__(self, module: PickledModule) -> None:
        super().__init__(module)
        self._head_count, self._point_count = module.get_int("n_heads", 256), module.get_int("n_points", 256)
        self._offset_scale = np.array([0.5 / self._point_count], np.float32)
        # As a convolution, the projection leaves the values in the layout that sampling reads.
        weights = module.get_child("value_proj", "torch.nn.Linear").weights
        kernel = make_lazy_tensor((*weights["weight"].shape, 1, 1), weights["weight"].to_array)
        self._value_conv = Convolution(weights | {"weight": kernel}, ConvParams())

    def __call__(self, ops: Ops, inputs: tuple[Tensor, Tensor, list[Tensor]]) -> Tensor:
        """`inputs` is the (batch, queries, width) queries, their boxes from 0 to 1, and the feature maps."""
        queries, boxes, maps = inputs
        head_count, total_points = self._head_count, len(maps) * self._point_count
        centers, sizes = ops.split(ops.reshape(boxes, (0, 0, 1, 1, 4)), [2, 2], axis=4)
        offsets = ops.reshape(self.sampling_offsets(ops, queries), (0, 0, head_count, total_points, 2))
        points = ops.add(centers, ops.multiply(offsets, ops.multiply(sizes, ops.constant(self._offset_scale))))
        weights = ops.softmax(ops.reshape(self.attention_weights(ops, queries), (0, 0, head_count, total_points)))
        levels = zip(
            maps, *(ops.split(x, [self._point_count] * len(maps), axis=3) for x in (points, weights)), strict=True
        )
        attended = reduce(
            ops.add,
            (ops.sample_weighted(self._value_conv(ops, x), *points_and_weights) for x, *points_and_weights in levels),
        )
        return self.output_proj(ops, ops.permute(attended, (0, 2, 1)))


class DeformableDecoderLayer(Block):
    self_attn: Layer
    cross_attn: Layer
    linear1: Layer
    linear2: Layer
    act: Layer
    norm1: Layer
    norm2: Layer
    norm3: Layer

    def __call__(self, ops: Ops, inputs: tuple[Tensor, Tensor, Tensor, list[Tensor]]) -> Tensor:
        x, positions, boxes, maps = inputs
        with_positions = ops.add(x, positions)
        x = self.norm1(ops, ops.add(x, self.self_attn(ops, [with_positions, with_positions, x])))
        x = self.norm2(ops, ops.add(x, self.cross_attn(ops, (ops.add(x, positions), boxes, maps))))
        return self.norm3(ops, ops.add(x, self.linear2(ops, self.act(ops, self.linear1(ops, x)))))


class RtDetrDecoder(Block):
    query_pos_head: Layer
    enc_output: Layer
    enc_score_head: Layer
    enc_bbox_head: Layer
    dec_score_head: Sequential
    dec_bbox_head: Sequential

    def __init__(self, module: PickledModule) -> None:
        module.validate_structure(not module.state.get("learnt_init_query"), "learnt_init_query must be False")
        children = dict(module.children)
        children.pop("denoising_class_embed", None)  # only for training
        self._projections = list(map(build_fused_conv, children.pop("input_proj").children.values()))
        decoder = children.pop("decoder")
        self._layers = [
            layer.build_layer() for layer in decoder.get_child("layers", "torch.nn.ModuleList").children.values()
        ]
        self._layer_count = int(decoder.get_float("eval_idx")) + 1
        decoder.validate_structure(
            1 <= self._layer_count <= len(self._layers),
            f"eval_idx must be from 0 to {len(self._layers) - 1}, got {self._layer_count - 1}",
        )
        super().__init__(module.copy_with(children=children))
        self.level_count, self.query_count = len(self._projections), module.get_int("num_queries", MAX_QUERIES)

    def limit_decoder_layers(self, layer_count: int) -> None:
        """Run only the first `layer_count` layers. Each layer was trained with its own box and score heads."""
        if layer_count > len(self._layers):
            raise ModelError(f"--decoder-layers must be at most {len(self._layers)} for this model, got {layer_count}")
        self._layer_count = layer_count

    def __call__(self, ops: Ops, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (batch, queries, 4) logits of normalized box centers and sizes, and the class logits."""
        maps = [project(ops, x) for project, x in zip(self._projections, levels, strict=True)]
        x, logits = self._select_queries(ops, maps)
        for layer, refine in zip(self._layers[: self._layer_count], self.dec_bbox_head.layers, strict=False):
            boxes = ops.activate(logits, "sigmoid")
            x = layer(ops, (x, self.query_pos_head(ops, boxes), boxes, maps))
            logits = ops.add(refine(ops, x), ops.clamp(logits, -MAX_LOGIT, MAX_LOGIT))
        return logits, self.dec_score_head.layers[self._layer_count - 1](ops, x)

    def _select_queries(self, ops: Ops, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the features of the highest-scoring cells, and their boxes as logits."""
        cells = ops.concat([ops.make_cell_boxes(x, BASE_ANCHOR_SIZE * 2**level) for level, x in enumerate(maps)])
        is_valid = ops.all_between(cells, ANCHOR_BORDER_MARGIN, 1 - ANCHOR_BORDER_MARGIN)
        features = self.enc_output(ops, ops.where(is_valid, ops.concat([ops.to_tokens(x) for x in maps]), 0))
        anchors = ops.where(is_valid, ops.logit(cells), SATURATED_LOGIT)
        queries, anchors = ops.gather_top_tokens(
            self.enc_score_head(ops, features), self.query_count, [features, anchors]
        )
        return queries, ops.add(self.enc_bbox_head(ops, queries), anchors)
