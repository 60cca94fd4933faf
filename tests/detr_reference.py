"""A small DETR built from torch's layers, with the original implementation's weight names."""

import math

import torch
from torch import nn
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.transforms.functional import normalize

HIDDEN_SIZE, HEAD_COUNT, QUERY_COUNT = 128, 8, 12


class ReferenceDetr(nn.Module):
    def __init__(self, class_count, dilated=False, head_count=HEAD_COUNT):
        super().__init__()
        torch.manual_seed(0)
        body = ResNet(Bottleneck, [1, 1, 1, 2], width_per_group=4, replace_stride_with_dilation=[False, False, dilated])
        del body.fc
        self.backbone = nn.Sequential(nn.ModuleDict({"body": body}))
        self.input_proj, self.query_embed = nn.Conv2d(2048, HIDDEN_SIZE, 1), nn.Embedding(QUERY_COUNT, HIDDEN_SIZE)
        self.transformer = nn.Transformer(HIDDEN_SIZE, head_count, 2, 2, 64, batch_first=True)
        self.transformer.encoder.norm = None
        self.class_embed = nn.Linear(HIDDEN_SIZE, class_count + 1)
        self.bbox_embed = nn.ModuleDict(
            {"layers": nn.ModuleList(nn.Linear(HIDDEN_SIZE, n) for n in (HIDDEN_SIZE, HIDDEN_SIZE, 4))}
        )
        self.eval()

    @torch.no_grad()
    def forward(self, rgb, decoder_layers=None):
        """Return the class probabilities, the boxes, and the last decoder layer's attention."""
        x = normalize(torch.from_numpy(rgb).permute(2, 0, 1)[None] / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        x = self.input_proj(nn.Sequential(*list(self.backbone[0].body.children())[:-1])(x))
        rows, columns = x.shape[2:]
        sinusoids = [
            (math.cos if index % 2 else math.sin, 10_000 ** (index // 2 * 4 / HIDDEN_SIZE))
            for index in range(HIDDEN_SIZE // 2)
        ]
        cells = [((row + 1) / rows, (column + 1) / columns) for row in range(rows) for column in range(columns)]
        positions = torch.tensor(
            [
                [function(2 * math.pi * coordinate / period) for coordinate in cell for function, period in sinusoids]
                for cell in cells
            ]
        )
        memory, x, queries = x[0].flatten(1).T, torch.zeros(QUERY_COUNT, HIDDEN_SIZE), self.query_embed.weight
        for layer in self.transformer.encoder.layers:
            memory = layer.norm1(memory + layer.self_attn(memory + positions, memory + positions, memory)[0])
            memory = layer.norm2(memory + layer.linear2(layer.linear1(memory).relu()))
        for layer in self.transformer.decoder.layers[:decoder_layers]:
            x = layer.norm1(x + layer.self_attn(x + queries, x + queries, x)[0])
            attended, attention = layer.multihead_attn(x + queries, memory + positions, memory)
            x = layer.norm2(x + attended)
            x = layer.norm3(x + layer.linear2(layer.linear1(x).relu()))
        x, (first, second, last) = self.transformer.decoder.norm(x), self.bbox_embed.layers
        return (
            self.class_embed(x).softmax(1),
            last(second(first(x).relu()).relu()).sigmoid(),
            attention.view(-1, rows, columns),
        )

    @torch.no_grad()
    def set_constant_output(self, class_index, box=(0.05, 0.5, 0.2, 0.5), logit=9.0):
        self.class_embed.weight[:], self.class_embed.bias[:], self.class_embed.bias[class_index] = 0, 0, logit
        self.bbox_embed.layers[2].weight[:], self.bbox_embed.layers[2].bias[:] = 0, torch.tensor(box).logit()
        return self


def build_panoptic_state_dict(detector):
    """Return the state dict of `detector` with a random panoptic head."""
    channel_counts = [
        HIDDEN_SIZE + HEAD_COUNT,
        HIDDEN_SIZE + HEAD_COUNT,
        HIDDEN_SIZE // 2,
        HIDDEN_SIZE // 4,
        HIDDEN_SIZE // 8,
        HIDDEN_SIZE // 16,
    ]
    head = nn.ModuleDict({"out_lay": nn.Conv2d(channel_counts[-1], 1, 3)})
    for index in range(1, 6):
        head[f"lay{index}"], head[f"gn{index}"] = (
            nn.Conv2d(channel_counts[index - 1], channel_counts[index], 3),
            nn.GroupNorm(8, channel_counts[index]),
        )
    for index, channels in enumerate((1024, 512, 256), 1):
        head[f"adapter{index}"] = nn.Conv2d(channels, channel_counts[index + 1], 1)
    attention = nn.ModuleDict({name: nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE) for name in ("q_linear", "k_linear")})
    return nn.ModuleDict({"detr": detector, "bbox_attention": attention, "mask_head": head}).state_dict()
