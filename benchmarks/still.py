"""`--skip-still --nosave` beside `--nosave`, on a noisy scene with a clock, still for nine tenths of the time."""

import json
import os
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from utils.ops.iou import compute_overlap

from . import workloads
from .harness import DETECT_COMMAND, TESTDATA, Command, build_parser, compare_commands, run_command

FRAME_RATE = 30
PERIOD_FRAMES, MOTION_FRAMES = 10 * FRAME_RATE, FRAME_RATE  # frames: something moves for one second in ten
MIN_REFERENCE_SCORE, MATCH_IOU_THRESHOLD = 0.4, 0.5


def create_scene_video(height: int, seconds: int, noise: float, seed: int) -> Path:
    """Four photos, with a fifth that slides over them now and then, as a camera's H.264."""
    width = height * 16 // 9
    background = workloads.make_mosaic(seed, 2, 2, (width // 2, height // 2))
    side = height // 3
    foreground = cv2.resize(workloads.read_image(TESTDATA / "coco/images/000000000785.jpg"), (side * 3 // 2, side))
    random = np.random.default_rng(seed)
    noise_field = random.normal(0, noise, (2 * height, width, 3)).round().astype(np.int16)
    path, steps = workloads.create_temp_directory() / "scene.mp4", 0
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "crf": "23", "g": "50", "bf": "0"})
        stream.codec_context.width, stream.codec_context.height = width, height
        for index in range(seconds * FRAME_RATE):
            steps += 0 <= index % PERIOD_FRAMES - PERIOD_FRAMES // 2 < MOTION_FRAMES
            image, left = background.copy(), steps * height // 180 % (width - foreground.shape[1])
            image[side : 2 * side, left : left + foreground.shape[1]] = foreground
            image = cv2.add(image, noise_field[random.integers(height) :][:height], dtype=cv2.CV_8U)
            clock = f"2025-03-14 09:{index // FRAME_RATE // 60:02}:{index / FRAME_RATE % 60:06.3f}"
            cv2.rectangle(image, (0, 0), (width // 3, height // 15), (0, 0, 0), cv2.FILLED)
            cv2.putText(image, clock, (10, height // 20), cv2.FONT_HERSHEY_SIMPLEX, height / 900, (255, 255, 255), 2)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(image, np.uint8), "bgr24")))
        container.mux(stream.encode(None))
    return path


def collect_results(command: Command) -> list[Any]:
    """The lines of its detections.jsonl."""
    directory = workloads.create_temp_directory()
    run_command([*command, "--save-json"], directory)
    return [json.loads(line) for line in (directory / "runs/detect/exp/detections.jsonl").read_text().splitlines()]


def match_reference_boxes(expected: list[Any], actual: list[Any]) -> list[bool]:
    """For each confident box of the full run, whether the other has one of its class there in that frame."""
    matches = []
    for expected_record, actual_record in zip(expected, actual, strict=True):
        for reference in (
            detection for detection in expected_record["detections"] if detection["confidence"] > MIN_REFERENCE_SCORE
        ):
            boxes = np.array(
                [
                    detection["box"]
                    for detection in actual_record["detections"]
                    if detection["class"] == reference["class"]
                ]
            ).reshape(-1, 4)
            matches.append(
                bool((compute_overlap(np.array([reference["box"]]).T, boxes.T) >= MATCH_IOU_THRESHOLD).any())
            )
    return matches


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--source", type=os.path.abspath, help="a video to use in place of the scene")
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--noise", type=float, default=4, help="its standard deviation, in levels of 255")
    parser.add_argument("--scene", type=int, default=0, help="which photos")
    arguments = parser.parse_args()
    source = arguments.source or create_scene_video(
        arguments.height, arguments.seconds, arguments.noise, arguments.scene
    )
    full_command = [*DETECT_COMMAND, "--weights", arguments.weights, "--source", source, "--nosave"]
    skip_command = [*full_command, "--skip-still"]
    lines = collect_results(skip_command)
    matches = match_reference_boxes(collect_results(full_command), lines)
    print(f"reused {sum(line.get('reused', False) for line in lines)} of {len(lines)} frames")
    print(
        f"kept {sum(matches)} of {len(matches)} boxes above {MIN_REFERENCE_SCORE} "
        f"({sum(matches) / max(len(matches), 1):.2%})"
    )
    if arguments.rounds:
        compare_commands(
            f"{len(lines)} frames", {"--skip-still --nosave": skip_command, "--nosave": full_command}, arguments.rounds
        )


if __name__ == "__main__":
    main()
