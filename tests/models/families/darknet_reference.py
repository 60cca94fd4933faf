"""Darknet networks with seeded random weights, and their outputs in OpenCV 4.

OpenCV 5 has no Darknet importer, so the outputs are stored. To regenerate them, run this file with OpenCV 4:
`python tests/models/families/darknet_reference.py TESTDATA/formats`.
"""

import json
import re
import struct
import sys
from pathlib import Path

import numpy as np

REFERENCE_PATH = Path(__file__).with_suffix(".json")
OFFICIAL_CFG_NAMES = ("yolov3-tiny", "yolov4-tiny", "yolov4", "yoloface-500k-v2")
HEIGHT, WIDTH = 96, 160
STORED_ROW_COUNT = 30

# Every supported layer type, a stride-1 pool with an even kernel, shortcuts between unequal channel counts, and levels
# that differ in their number of anchors and in scale_x_y.
SMALL_CFG = "\n".join(
    """
    [net] width=160 height=96 channels=3
    [convolutional] batch_normalize=1 filters=8 size=3 stride=2 pad=1 activation=mish
    [maxpool] size=2 stride=2
    [convolutional] batch_normalize=1 filters=16 groups=2 size=3 stride=2 pad=1 activation=swish
    [route] layers=-1 groups=2 group_id=1
    [convolutional] filters=8 size=1 stride=1 pad=1 activation=relu
    [shortcut] from=2 activation=leaky
    [convolutional] filters=16 size=3 stride=1 pad=1 activation=leaky
    [shortcut] from=-2 activation=linear
    [dropout] probability=.1
    [avgpool]
    [convolutional] filters=16 size=1 stride=1 activation=logistic
    [scale_channels] from=-3
    [maxpool] size=3 stride=2
    [maxpool] size=2 stride=1
    [convolutional] filters=16 size=1 stride=1 activation=logistic
    [sam] from=-2
    [convolutional] filters=14 size=1 stride=1 pad=1 activation=linear
    [yolo] mask=1,2 anchors=10,14,23,27,37,58 classes=2 num=3 scale_x_y=1.2
    [route] layers=-3
    [upsample] stride=2
    [route] layers=-1,2
    [convolutional] filters=7 size=1 stride=1 pad=1 activation=linear
    [yolo] mask=0 anchors=10,14,23,27,37,58 classes=2 num=3 scale_x_y=1.05
    """.split()  # noqa: SIM905
)
NEW_COORDS_CFG = re.sub(r"linear\n\[yolo]", "logistic\n[yolo]\nnew_coords=1", SMALL_CFG)
GENERATED_CFGS = {"small": SMALL_CFG, "new-coords": NEW_COORDS_CFG}


def make_random_image():
    """(HEIGHT, WIDTH, 3) RGB in blocks of 8 pixels, whose contrast reaches the deepest layers."""
    return np.random.RandomState(1).randint(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)


def make_random_weights(cfg_text):
    """The content of a weights file for a well-formed cfg. It shares no code with the parser under test."""
    generator, channel_counts, arrays = np.random.RandomState(0), [], []
    for name, body in re.findall(r"\[(\w+)]([^[]*)", re.sub(r"#.*| ", "", cfg_text))[1:]:
        options = dict(re.findall(r"(\w+)=(\S+)", body))
        channels, groups = (channel_counts or [3])[-1], int(options.get("groups", 1))
        if name == "route":
            channels = sum(channel_counts[int(index)] for index in options["layers"].split(",")) // groups
        elif name == "convolutional":
            fan_in, channels = channels // groups * int(options["size"]) ** 2, int(options["filters"])
            arrays.append(generator.uniform(-0.2, 0.2, channels))
            if options.get("batch_normalize") == "1":
                arrays += [generator.uniform(*bounds, channels) for bounds in ((0.9, 1.3), (-0.2, 0.2), (0.7, 1.3))]
            arrays.append(generator.uniform(-1, 1, channels * fan_in).astype(np.float32) * (3 / fan_in) ** 0.5)
        channel_counts.append(channels)
    return struct.pack("<3iq", 0, 2, 0, 0) + np.concatenate(arrays, dtype=np.float32).tobytes()


def run_opencv(cfg_text):
    """Rows of center x, center y, width and height in pixels, objectness, and each class's confidence."""
    import cv2

    cfg_data = cfg_text.replace("[yolo]", "[yolo]\nthresh=0").encode()  # or OpenCV zeroes confidences below 0.2
    network = cv2.dnn.readNetFromDarknet(
        *(np.frombuffer(data, np.uint8) for data in (cfg_data, make_random_weights(cfg_text)))
    )
    network.setInput(cv2.dnn.blobFromImage(make_random_image(), 1 / 255))
    rows = np.concatenate(network.forward(network.getUnconnectedOutLayersNames()), dtype=float)
    rows[:, :4] *= WIDTH, HEIGHT, WIDTH, HEIGHT
    return rows


if __name__ == "__main__":
    cfgs = GENERATED_CFGS | {name: Path(sys.argv[1], f"{name}.cfg").read_text() for name in OFFICIAL_CFG_NAMES}
    reference = {}
    for cfg_name, text in cfgs.items():
        table = run_opencv(text)
        indices = np.random.RandomState(0).permutation(len(table))[:STORED_ROW_COUNT]
        reference[cfg_name] = {"row_count": len(table), "rows": table[indices, :7].round(4).tolist()}
    REFERENCE_PATH.write_text(json.dumps(reference, separators=(",", ":")) + "\n")
