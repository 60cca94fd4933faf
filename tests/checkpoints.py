"""Small checkpoints in YOLOv5's format, built with none of its code."""

import pickle
import types

import torch
from torch import nn


class GlobalReference:
    """Pickles as a reference to `path`, which need not exist."""

    def __init__(self, path):
        self.path = path


class ReduceCall:
    def __init__(self, path, *args):
        self.path, self.args = path, args


class StubLayer(nn.Module):
    """Pickles as the class at `path`, with `attributes` as its children and state."""

    def __init__(self, path, **attributes):
        super().__init__()
        self.path = path
        for name, value in attributes.items():
            setattr(self, name, value)


class StubPickler(pickle._Pickler):
    def save(self, obj, save_persistent_id=True):
        if isinstance(obj, GlobalReference):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*obj.path.rsplit(".", 1)).encode())
        elif isinstance(obj, ReduceCall | StubLayer):
            self.save(GlobalReference(obj.path))
            self.save(obj.args if isinstance(obj, ReduceCall) else ())
            self.write(pickle.REDUCE if isinstance(obj, ReduceCall) else pickle.NEWOBJ)
            if isinstance(obj, StubLayer):
                self.save(vars(obj))
                self.write(pickle.BUILD)
        else:
            super().save(obj, save_persistent_id)


def save_checkpoint(content, path, **options):
    module = types.SimpleNamespace(Pickler=StubPickler, dump=pickle.dump, __name__="pickle")
    torch.save(content, path, pickle_module=module, **options)
    return path


def build_detection_model(layers, head_convs, names, strides=(8,), anchor=32):
    """Build a YOLOv5 model. Each layer reads the previous one unless it has an `f`, and the head reads the last."""
    head = StubLayer("models.yolo.Detect", m=nn.ModuleList(head_convs), nc=len(names), f=[-1])
    head.stride = torch.tensor(strides, dtype=torch.float32)
    head.register_buffer("anchors", torch.full((len(strides), 1, 2), anchor) / head.stride.view(-1, 1, 1))
    for layer in layers:
        layer.f = getattr(layer, "f", -1)
    return StubLayer("models.yolo.Model", model=nn.Sequential(*layers, head), names=names)


@torch.no_grad()
def build_square_detector(names=("red", "green", "blue"), bias=-14.0):
    """Build a detector of 32-pixel red, green and blue squares (classes 0, 1 and 2), accurate to 8 pixels."""
    conv = nn.Conv2d(3, 3, 32, stride=8, padding=12, bias=False)
    conv.weight[:] = (1.5 * torch.eye(3) - 0.5)[..., None, None] / 32**2
    body = StubLayer("models.common.Conv", conv=conv, bn=nn.BatchNorm2d(3), act=nn.ReLU())
    head = nn.Conv2d(3, 5 + len(names), 1)
    head.weight[:], head.bias[:] = 0, 0
    head.weight[4], head.bias[4], head.bias[5:] = 20, bias, -8
    head.weight[5:8, :, 0, 0] = 16 * torch.eye(3)
    return build_detection_model([body], [head], list(names))


def build_anchor_free_model(stride=8):
    """Build an Ultralytics model with one class, one level and random weights."""
    boxes, scores = (nn.ModuleList([nn.Sequential(nn.Conv2d(3, width, 1))]) for width in (4, 1))
    head = StubLayer("ultralytics.nn.modules.head.Detect", cv2=boxes, cv3=scores, nc=1, reg_max=1, f=[-1])
    head.stride = torch.tensor([float(stride)])
    stem = nn.Conv2d(3, 3, stride, stride)
    stem.f = -1
    return StubLayer("ultralytics.nn.tasks.DetectionModel", model=nn.Sequential(stem, head), names=["thing"])


@torch.no_grad()
def build_task_model(task):
    """Build an Ultralytics square detector with constant masks, keypoints or angles, or a square classifier."""
    modules, (body, _) = "ultralytics.nn.modules", build_square_detector().model

    def make_constant_conv(*values):
        conv = nn.Conv2d(3, len(values), 1)
        conv.weight[:], conv.bias[:] = 0, torch.tensor(values)
        return conv

    def make_conv_block(conv):
        return StubLayer(f"{modules}.conv.Conv", conv=conv, act=nn.ReLU())

    def make_branch(conv):
        return nn.ModuleList([nn.Sequential(conv)])

    names = ["red", "green", "blue"]
    if task == "classify":
        identity_conv, linear = make_constant_conv(0, 0, 0), nn.Linear(3, 3, bias=False)
        identity_conv.weight[:, :, 0, 0], linear.weight[:] = torch.eye(3), 200 * torch.eye(3)
        children = {
            "conv": make_conv_block(identity_conv),
            "pool": nn.AdaptiveAvgPool2d(1),
            "drop": nn.Dropout(),
            "linear": linear,
        }
        head = StubLayer(f"{modules}.head.Classify", **children, f=-1)
        return StubLayer("ultralytics.nn.tasks.ClassificationModel", model=nn.Sequential(body, head), names=names)
    scores = make_constant_conv(-14, -14, -14)
    scores.weight[:, :, 0, 0] = 20 * torch.eye(3)
    class_name, extras = {"segment": ("Segment", [1, 1]), "pose": ("Pose", [0, 0, 4, 1, 1, 4]), "obb": ("OBB", [-0.5])}[
        task
    ]
    branches = {
        "cv2": make_branch(make_constant_conv(2, 2, 2, 2)),
        "cv3": make_branch(scores),
        "cv4": make_branch(make_constant_conv(*extras)),
    }
    head = StubLayer(f"{modules}.head.{class_name}", **branches, nc=3, reg_max=1, kpt_shape=(2, 3), f=[-1])
    head.stride = torch.tensor([8.0])
    if task == "segment":
        children = {"cv1": make_conv_block(make_constant_conv(1, 1, 1)), "upsample": nn.Upsample(scale_factor=2)}
        children |= {
            "cv2": make_conv_block(make_constant_conv(1, 1, 1)),
            "cv3": make_conv_block(make_constant_conv(1, 1)),
        }
        head.nm, head.proto = 2, StubLayer(f"{modules}.block.Proto", **children)
    return StubLayer("ultralytics.nn.tasks.DetectionModel", model=nn.Sequential(body, head), names=names)
