"""IDF1 and the number of ids on clips with MOT15's tracks, beside `yolo track`."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from trackers.eval import box_iou, compute_identity_metrics

from .harness import DETECT_COMMAND, TESTDATA, build_parser, run_command

# It prints what `evaluate_tracking` reads of detections.jsonl.
YOLO_TRACK_SCRIPT = """
import json, sys
from ultralytics import YOLO
weights, clip, stride, output = sys.argv[1:]
with open(output, "w") as file:
    for n, x in enumerate(YOLO(weights).track(clip, classes=[0], vid_stride=int(stride), stream=True, device="cpu")):
        rows = zip(x.boxes.xyxy.tolist(), x.boxes.id.int().tolist()) if x.boxes.is_track else ()
        detections = [{"box": box, "track": track} for box, track in rows]
        print(json.dumps({"frame": (n + 1) * int(stride) - 1, "detections": detections}), file=file)
"""


class TrackingMetrics(NamedTuple):
    idf1: float  # in percent
    track_count: int
    person_count: int

    def __str__(self) -> str:
        return f"IDF1 {self.idf1:.1f}, {self.track_count} ids for {self.person_count} people"


def evaluate_tracking(results: Path, labels: Path) -> TrackingMetrics:
    """Over the frames in a detections.jsonl. Boxes without an id do not count, and a match needs an IoU of 0.5."""
    ground_truth = np.loadtxt(labels, delimiter=",")
    ground_truth = ground_truth[ground_truth[:, 6] > 0]  # the rest are marked to be ignored
    ground_truth[:, 4:6] += ground_truth[:, 2:4]
    people, ids, overlaps = [], [], []
    for record in map(json.loads, results.read_text().splitlines()):
        frame_labels = ground_truth[ground_truth[:, 0] == record["frame"] + 1]
        tracked = [detection for detection in record["detections"] if detection["track"] is not None]
        people.append(frame_labels[:, 1].astype(int))
        ids.append(np.array([detection["track"] for detection in tracked], int))
        overlaps.append(
            box_iou(frame_labels[:, 2:6], np.reshape([detection["box"] for detection in tracked], (-1, 4)), "xyxy")
        )
    idf1 = compute_identity_metrics(people, ids, overlaps)["IDF1"]
    return TrackingMetrics(100 * idf1, len(np.unique(np.concatenate(ids))), len(np.unique(np.concatenate(people))))


def main() -> None:
    parser = build_parser(__doc__)
    parser.set_defaults(weights="yolov8n")
    parser.add_argument("--vid-stride", type=int, default=1)
    parser.add_argument("clips", nargs="*", type=Path, help="videos, each with its labels in NAME.txt beside it")
    arguments = parser.parse_args()
    weights, stride = arguments.weights, arguments.vid_stride
    for clip in map(Path.absolute, arguments.clips or sorted(TESTDATA.glob("tracking/*.mp4"))):
        with tempfile.TemporaryDirectory() as directory:
            results = Path(directory, "detections.jsonl")
            flags = ["--track", "--classes", "person", "--nosave", "--save-json", "--vid-stride", stride]
            output_flags = ["--project", directory, "--name", ".", "--exist-ok"]
            commands = {"lookonce": [*DETECT_COMMAND, "--weights", weights, "--source", clip, *flags, *output_flags]}
            if arguments.peer_python:
                commands["yolo track"] = [
                    arguments.peer_python,
                    "-c",
                    YOLO_TRACK_SCRIPT,
                    weights,
                    clip,
                    stride,
                    results,
                ]
            for name, command in commands.items():
                usage = run_command(command)[0]
                print(
                    f"{clip.stem:<16}{name:<12}{evaluate_tracking(results, clip.with_suffix('.txt'))}; {usage}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
