"""Darknet weights in lookonce and in OpenCV 4's DNN module, on 256 photos."""

from . import workloads
from .harness import DETECT_COMMAND, TESTDATA, build_parser, compare_commands

# The usual OpenCV program, with vectorized postprocessing. It writes the same file types as lookonce.
OPENCV_PROGRAM = r"""
import re, sys
from pathlib import Path
import cv2
import numpy as np

weights, source, saves_images = Path(sys.argv[1]), Path(sys.argv[2]), "--nosave" not in sys.argv
cfg = weights.with_suffix(".cfg")
size = [int(re.search(rf"(?m)^{key} *= *(\d+)", cfg.read_text())[1]) for key in ("width", "height")]
network = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
output_names = network.getUnconnectedOutLayersNames()
for path in sorted(source.iterdir()):
    image = cv2.imread(str(path))
    network.setInput(cv2.dnn.blobFromImage(image, 1 / 255, size, swapRB=True))
    rows = np.concatenate(network.forward(output_names))
    rows = rows[rows[:, 4] > 0.25]
    class_ids, scores = rows[:, 5:].argmax(1).astype(np.int32), rows[:, 5:].max(1)
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * (image.shape[1::-1] * 2)
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores, class_ids, 0.25, 0.45)
    Path(f"{path.stem}.txt").write_text("".join("%d %g %g %g %g\n" % (class_ids[i], *rows[i, :4]) for i in kept))
    if saves_images:
        for index in kept:
            box = boxes[index].astype(int).tolist()
            cv2.rectangle(image, box, (0, 255, 0), 2)
            cv2.putText(image, f"{class_ids[index]} {scores[index]:.2f}", box[:2], 0, 0.6, (0, 255, 0), 1, cv2.LINE_AA)
        cv2.imwrite(path.name, image)
"""


def main() -> None:
    argument_parser = build_parser(__doc__)
    argument_parser.set_defaults(weights=TESTDATA / "formats/yolo-fastest-1.1.weights")
    arguments = argument_parser.parse_args()
    if not arguments.peer_python:
        argument_parser.error("--peer-python must name a Python that has OpenCV 4")
    source = workloads.create_sample_images(256)
    for title, flags in (("256 photos", []), ("256 photos, labels only", ["--nosave"])):
        options = ["--weights", arguments.weights, "--source", source, "--device", "cpu", "--save-txt", *flags]
        commands = {
            "lookonce": [*DETECT_COMMAND, *options],
            "OpenCV 4 DNN": [arguments.peer_python, "-c", OPENCV_PROGRAM, arguments.weights, source, *flags],
        }
        compare_commands(title, commands, arguments.rounds)


if __name__ == "__main__":
    main()
