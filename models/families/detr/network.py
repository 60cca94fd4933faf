"""Backbone, transformer and prediction heads."""

import math
from functools import lru_cache

import numpy as np

from ...arrays import sigmoid, softmax
from ...errors import ModelError
from ...layers import Affine, BatchNorm, Convolution, LayerNorm, Linear, MultiHeadAttention, split_heads
from ...ops import Array, ConvParams, DeviceOps, Ops, Pair, Tensor, TensorSpec
from .state_dict import StateDict

# ResNet with frozen batch norm.

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1)
NORMALIZE_SCALE, NORMALIZE_OFFSET = 1 / IMAGENET_STD, -IMAGENET_MEAN / IMAGENET_STD


def _build_conv_bn(weights: StateDict, norm: StateDict, stride: int = 1, dilation: int = 1) -> Convolution:
    padding = weights["weight"].shape[-1] // 2 * dilation
    params = ConvParams((stride, stride), (padding, padding), (dilation, dilation))
    return Convolution(weights, params, BatchNorm(norm, 1e-5))


class ResidualBlock:
    def __init__(self, state: StateDict, stride: int, dilation: int) -> None:
        conv_count = 3 if "conv3.weight" in state else 2
        # The first 3x3 convolution takes the stride: conv2 in a bottleneck, conv1 in a basic block.
        self._convs = [
            _build_conv_bn(
                state / f"conv{number}", state / f"bn{number}", stride if number == conv_count - 1 else 1, dilation
            )
            for number in range(1, conv_count + 1)
        ]
        shortcut = state / "downsample"
        self._shortcut = _build_conv_bn(shortcut / 0, shortcut / 1, stride) if "0.weight" in shortcut else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        y = self._convs[0](ops, x)
        for conv in self._convs[1:]:
            y = conv(ops, ops.activate(y, "relu"))
        return ops.activate(ops.add(y, self._shortcut(ops, x) if self._shortcut else x), "relu")


class ResNet:
    def __init__(self, state: StateDict, dilated: bool) -> None:
        """`dilated` selects DC5, in which the last stage keeps its input resolution."""
        self.stride = 16 if dilated else 32
        self._stem = _build_conv_bn(state / "conv1", state / "bn1", 2)
        self._stages = []
        for number, stride in enumerate((1, 2, 2, 1 if dilated else 2), 1):
            first_block, *other_blocks = (state / f"layer{number}").list_indexed_children()
            dilation = 2 if dilated and number == 4 else 1
            self._stages.append(
                [ResidualBlock(first_block, stride, 1), *(ResidualBlock(block, 1, dilation) for block in other_blocks)]
            )

    def __call__(self, ops: Ops, image: Tensor) -> list[Tensor]:
        """Return each stage's feature map, finest first."""
        x = ops.add(ops.multiply(image, ops.constant(NORMALIZE_SCALE)), ops.constant(NORMALIZE_OFFSET))
        x = ops.max_pool(ops.activate(self._stem(ops, x), "relu"), (3, 3), (2, 2), (1, 1), False)
        features = []
        for stage in self._stages:
            for block in stage:
                x = block(ops, x)
            features.append(x)
        return features


# The post-norm encoder and decoder. Positions are added to queries and keys, never to values.

POSITION_TEMPERATURE = 10_000  # as in the paper


@lru_cache(maxsize=8)
def compute_sine_positions(height: int, width: int, channels: int) -> Array:
    """Return (1, height x width, channels) encodings: those of y and then of x, with sine and cosine interleaved."""
    axis_channels = channels // 2
    wavelengths = POSITION_TEMPERATURE ** (np.arange(axis_channels) // 2 * 2 / axis_channels)

    def encode_axis(length: int) -> Array:
        angles = np.arange(1, length + 1)[:, None] / (length + 1e-6) * 2 * np.pi / wavelengths
        return np.where(np.arange(axis_channels) % 2, np.cos(angles), np.sin(angles))

    encodings = np.broadcast_arrays(encode_axis(height)[:, None], encode_axis(width)[None])
    return np.concatenate(encodings, axis=2, dtype=np.float32).reshape(1, -1, channels)


class AttentionScores:
    """The scaled products of queries and keys, (batch, heads, queries, keys), before any softmax."""

    def __init__(self, query: Linear, key: Linear, head_count: int) -> None:
        self._query, self._key, self._head_count = query, key, head_count
        self._scale = np.array([(query.shape[0] / head_count) ** -0.5], np.float32)

    def __call__(self, ops: Ops, query: Tensor, key: Tensor) -> Tensor:
        query = ops.multiply(self._query(ops, query), ops.constant(self._scale))
        return ops.matmul_transposed(
            split_heads(ops, query, self._head_count), split_heads(ops, self._key(ops, key), self._head_count)
        )


class AttentionSublayer:
    def __init__(self, state: StateDict, name: str, head_count: int) -> None:
        projections = [Linear(state / name / f"{part}_proj") for part in ("q", "k", "v", "out")]
        self._attention = MultiHeadAttention(projections, head_count)
        self._norm = LayerNorm(state / f"{name}_layer_norm")
        self.scores = AttentionScores(projections[0], projections[1], head_count)

    def __call__(self, ops: Ops, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._norm(ops, ops.add(x, self._attention(ops, query, key, value)))


class EncoderLayer:
    def __init__(self, state: StateDict, head_count: int) -> None:
        self._self_attention = AttentionSublayer(state, "self_attn", head_count)
        self._linear1, self._linear2 = Linear(state / "fc1"), Linear(state / "fc2")
        self._norm = LayerNorm(state / "final_layer_norm")

    def apply_self_attention(self, ops: Ops, x: Tensor, positions: Tensor) -> Tensor:
        with_positions = ops.add(x, positions)
        return self._self_attention(ops, x, with_positions, with_positions, x)

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self._norm(ops, ops.add(x, self._linear2(ops, ops.activate(self._linear1(ops, x), "relu"))))


class DecoderLayer(EncoderLayer):
    def __init__(self, state: StateDict, head_count: int) -> None:
        super().__init__(state, head_count)
        self.cross_attention = AttentionSublayer(state, "encoder_attn", head_count)


# Panoptic DETR's mask head upsamples attention maps with lateral connections from the backbone.

SAME_PADDING = ConvParams(padding=(1, 1))


class PanopticMaskHead:
    def __init__(self, state: StateDict, head_count: int) -> None:
        attention, head = state / "bbox_attention", state / "mask_head"
        self._attention_scores = AttentionScores(
            Linear(attention / "q_linear"), Linear(attention / "k_linear"), head_count
        )
        self._convs = [Convolution(head / f"lay{index}", SAME_PADDING) for index in range(1, 6)]
        self._norms = [Affine(head / f"gn{index}") for index in range(1, 6)]
        self._adapters = [Convolution(head / f"adapter{index}", ConvParams()) for index in range(1, 4)]
        self._output_conv = Convolution(head / "out_lay", SAME_PADDING)
        self._head_count = head_count
        self.input_specs = {
            "weights": TensorSpec((-1, head_count, -1, -1)),
            "projected": TensorSpec((-1, self._convs[0].shape[1] - head_count, -1, -1)),
            **{f"lateral{index}": TensorSpec((1, conv.shape[0], -1, -1)) for index, conv in enumerate(self._adapters)},
        }

    def compute_mask_inputs(
        self, ops: Ops, queries: Tensor, memory: Tensor, features: list[Tensor]
    ) -> dict[str, Tensor]:
        """Compute the attention weights and lateral features that all masks of an image share."""
        by_query = ops.permute(self._attention_scores(ops, queries, memory), (0, 2, 1, 3))
        weights = ops.softmax(ops.reshape(by_query, (0, 0, -1)))  # over heads and pixels together
        laterals = zip(self._adapters, features[-2::-1], strict=True)
        return {
            "weights": weights,
            **{f"lateral{level}": adapter(ops, x) for level, (adapter, x) in enumerate(laterals)},
        }

    def forward(self, ops: Ops, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Compute mask logits for a chunk of one image's queries, which are independent of each other."""
        x = ops.concat([inputs["projected"], inputs["weights"]])
        for step, (conv, norm) in enumerate(zip(self._convs, self._norms, strict=True)):
            if step >= 2:
                lateral = inputs[f"lateral{step - 2}"]
                x = ops.add(lateral, ops.resize_like(x, lateral))
            x = ops.activate(ops.group_norm(conv(ops, x), math.gcd(8, norm.shape[0]), *norm.weight_and_bias), "relu")
        return {"masks": self._output_conv(ops, x)}


class DetrNetwork:
    def __init__(
        self, state: StateDict, dilated: bool, head_counts: tuple[int, int], decoder_layers: int | None
    ) -> None:
        """`head_counts` is the attention head count of the encoder and of the decoder."""
        self.backbone = ResNet(state / "backbone", dilated)
        self._input_projection = Convolution(state / "input_projection", ConvParams())
        self._encoder = [
            EncoderLayer(layer, head_counts[0]) for layer in (state / "encoder.layers").list_indexed_children()
        ]
        decoder = [DecoderLayer(layer, head_counts[1]) for layer in (state / "decoder.layers").list_indexed_children()]
        if (decoder_layers or 0) > len(decoder):
            raise ModelError(f"--decoder-layers must be at most {len(decoder)} for this model, got {decoder_layers}")
        self._decoder = decoder[:decoder_layers]
        self._final_norm = LayerNorm(state / "decoder.layernorm")
        self._query_embeddings = Linear(state / "query_position_embeddings")
        self._classifier = Linear(state / "class_labels_classifier")
        self._box_layers = [Linear(layer) for layer in (state / "bbox_predictor.layers").list_indexed_children()]
        self.mask_head = PanopticMaskHead(state, head_counts[0]) if "mask_head.lay1.weight" in state else None
        state.validate_all_keys_used()
        self.category_count = self._classifier.shape[0] - 1  # the last logit is the no-object class
        self.query_count, self.hidden_size = self._query_embeddings.shape
        self.input_specs = {
            "images": TensorSpec((-1, -1, -1, 3), "uint8"),
            "positions": TensorSpec((1, -1, self.hidden_size)),
            "start": TensorSpec((-1, self.query_count, self.hidden_size)),  # the decoder's input, which is zeros
        }

    def get_grid_size(self, height: int, width: int) -> Pair:
        """Return the feature map's rows and columns for an input of `height` x `width` pixels."""
        return math.ceil(height / self.backbone.stride), math.ceil(width / self.backbone.stride)

    def device_forward(self, ops: DeviceOps, inputs: dict[str, Tensor], return_attention: bool) -> dict[str, Tensor]:
        """Run `forward` and `decode_detr_outputs`, with only "images" as input."""
        batch_size, height, width = inputs["images"].shape[:3]
        positions = ops.get_shape_constant(
            compute_sine_positions, *self.get_grid_size(height, width), self.hidden_size
        ).to(ops.dtype)
        decoder_input = positions.new_zeros(batch_size, self.query_count, self.hidden_size)
        outputs = self.forward(ops, inputs | {"positions": positions, "start": decoder_input}, return_attention)
        return decode_detr_outputs({name: ops.to_float32(x) for name, x in outputs.items()}, height, width)

    def forward(self, ops: Ops, inputs: dict[str, Tensor], return_attention: bool) -> dict[str, Tensor]:
        features = self.backbone(ops, ops.normalize_image(inputs["images"]))
        projected = self._input_projection(ops, features[-1])
        memory = ops.to_tokens(projected)
        for encoder in self._encoder:
            memory = encoder.feed_forward(ops, encoder.apply_self_attention(ops, memory, inputs["positions"]))

        outputs = {}
        keys = ops.add(memory, inputs["positions"])
        x, object_queries = inputs["start"], ops.constant(self._query_embeddings.weight_and_bias[0])
        for decoder in self._decoder:
            x = decoder.apply_self_attention(ops, x, object_queries)
            queries = ops.add(x, object_queries)
            if return_attention and decoder is self._decoder[-1]:
                outputs["attention"] = ops.softmax(decoder.cross_attention.scores(ops, queries, keys))
            x = decoder.feed_forward(ops, decoder.cross_attention(ops, x, queries, keys, memory))
        x = self._final_norm(ops, x)

        boxes = self._box_layers[0](ops, x)
        for layer in self._box_layers[1:]:
            boxes = layer(ops, ops.activate(boxes, "relu"))
        if self.mask_head:
            outputs |= {"projected": projected, **self.mask_head.compute_mask_inputs(ops, x, memory, features)}
        return {"logits": self._classifier(ops, x), "boxes": boxes, **outputs}


def decode_detr_outputs(outputs: dict[str, Tensor], height: int, width: int) -> dict[str, Tensor]:
    """Replace "logits" with softmax "scores", scale the boxes to input pixels, and average attention over heads."""
    decoded = dict(outputs)
    decoded["scores"] = softmax(decoded.pop("logits"))
    decoded["boxes"] = boxes = sigmoid(outputs["boxes"])
    boxes[..., 0::2] *= width
    boxes[..., 1::2] *= height
    if "attention" in outputs:
        decoded["attention"] = outputs["attention"].mean(1)
    return decoded
