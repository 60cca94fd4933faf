"""Maps the weight names of Hugging Face and original DETR checkpoints to one naming scheme."""

import re
from collections.abc import Iterator, Mapping

from ...errors import ModelError
from ...layers import unpack_projections
from ...weights.checkpoint import StoredTensor

STATE_DICT_RENAMES = [
    (r"^(detr\.)?(model\.|transformer\.)?", ""),
    (r"^backbone\.(conv_encoder\.model|model|0\.body)\.", "backbone."),
    # The ResNet of transformers, as opposed to timm's
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    # The original implementation's names
    (r"^input_proj\.", "input_projection."),
    (r"^query_embed\.", "query_position_embeddings."),
    (r"^class_embed\.", "class_labels_classifier."),
    (r"^bbox_embed\.", "bbox_predictor."),
    (r"^decoder\.norm\.", "decoder.layernorm."),
    (r"multihead_attn", "encoder_attn"),
    (r"\.linear(\d)\.", r".fc\1."),
    (r"\.norm1\.", ".self_attn_layer_norm."),
    (r"^(decoder.*)\.norm2\.", r"\1.encoder_attn_layer_norm."),
    (r"\.norm[23]\.", ".final_layer_norm."),
]


class StateDict(Mapping[str, StoredTensor]):
    """The tensors under a prefix, which `/` extends. Tracks the keys read, so that no weight is silently ignored."""

    def __init__(self, tensors: dict[str, StoredTensor], prefix: str = "", used_keys: set[str] | None = None) -> None:
        self._tensors, self._prefix = tensors, prefix
        self._used_keys = set() if used_keys is None else used_keys

    def __truediv__(self, name: str | int) -> "StateDict":
        return StateDict(self._tensors, f"{self._prefix}{name}.", self._used_keys)

    def __getitem__(self, name: str) -> StoredTensor:
        self._used_keys.add(self._prefix + name)
        return self._tensors[self._prefix + name]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._tensors if name.startswith(self._prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def list_indexed_children(self) -> list["StateDict"]:
        return [self / index for index in range(len({name.partition(".")[0] for name in self}))]

    def validate_all_keys_used(self) -> None:
        if unused := sorted(self._tensors.keys() - self._used_keys):
            raise ModelError(f"unsupported DETR variant: unexpected weight {unused[0]}")


def normalize_state_dict(state_dict: Mapping[str, StoredTensor]) -> StateDict:
    tensors = {}
    for name, tensor in state_dict.items():
        for pattern, replacement in STATE_DICT_RENAMES:
            name = re.sub(pattern, replacement, name)  # type: ignore[call-overload]
        if not name.endswith("num_batches_tracked"):
            tensors[name] = tensor
    for prefix in [name.removesuffix("in_proj_weight") for name in tensors if name.endswith("in_proj_weight")]:
        packed = {name: tensors.pop(prefix + name) for name in ("in_proj_weight", "in_proj_bias")}
        for projection, weights in zip("qkv", unpack_projections(packed), strict=True):
            tensors |= {f"{prefix}{projection}_proj.{name}": tensor for name, tensor in weights.items()}
    return StateDict(tensors)
