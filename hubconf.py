"""Entry points for `torch.hub.load`, with the names and keywords of YOLOv5's. See docs/hub.md.

torch.hub offers every public callable here as a model, so this file imports only modules.
"""

import typing

dependencies = ["torch", "cv2", "numpy", "yaml", "tqdm", "PIL", "simplejpeg"]  # torch.hub reports missing ones
_TRAINING_MESSAGE = "gives a network to train, and lookonce only detects"


def custom(path: typing.Any, autoshape: bool = True, _verbose: bool = True, device: object = None) -> typing.Any:
    """Load the detection model at `path`: a checkpoint, or an ONNX, OpenVINO or TorchScript export."""
    # Import through `lookonce`, since the caller may have its own `utils` and `models` packages.
    from lookonce.utils.api.hub import HubModel

    from lookonce import detect

    if not autoshape:
        raise detect.UsageError(f"autoshape=False {_TRAINING_MESSAGE}: omit this argument")
    return HubModel(detect.load_model, detect.models.read_network_yaml, path, device, _verbose)


def _make_entry_point(name: str) -> typing.Callable[..., typing.Any]:
    def load_pretrained(
        pretrained: bool = True,
        channels: int = 3,
        classes: int = 80,
        autoshape: bool = True,
        _verbose: bool = True,
        device: object = None,
    ) -> typing.Any:
        from lookonce.detect import UsageError

        if not pretrained:
            raise UsageError(f"pretrained=False {_TRAINING_MESSAGE}: omit this argument")
        if channels != 3:
            raise UsageError(f'channels={channels} {_TRAINING_MESSAGE}: load trained weights with "custom", path=...')
        if classes != 80:
            advice = 'load trained weights with "custom", path=..., or keep some classes with model.classes = [0]'
            raise UsageError(f"classes={classes} {_TRAINING_MESSAGE}: {advice}")
        return custom(f"{name}.pt", autoshape, _verbose, device)

    load_pretrained.__name__ = load_pretrained.__qualname__ = name
    load_pretrained.__doc__ = f"Load the official {name}.pt, trained on COCO. It is downloaded on first use."
    return load_pretrained


yolov5n, yolov5s, yolov5m, yolov5l, yolov5x = (_make_entry_point(f"yolov5{size}") for size in "nsmlx")
yolov5n6, yolov5s6, yolov5m6, yolov5l6, yolov5x6 = (_make_entry_point(f"yolov5{size}6") for size in "nsmlx")
