"""Host throughput: the full job with a stub model, batched as on a GPU. GIL time needs py-spy."""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from models.base import InferenceSession
from models.config import ModelConfig
from models.prediction import Prediction
from utils.cli.job import DetectionJob
from utils.config.options import Options
from utils.core.types import Array
from utils.preprocess.model_interface import AcceleratorLike

from . import workloads

OBJECT_COUNT, BOXES_PER_OBJECT, CLASS_COUNT = 5, 8, 80  # about what yolov5n gives for a COCO photo above 0.25
CASES = {
    "--nosave --save-txt": {"nosave": True, "save_txt": True},
    "--nosave --save-json": {"nosave": True, "save_json": True},
    "--save-txt": {"save_txt": True},
}
SAMPLES_PER_SECOND = 250


class StubModel:
    """Gives the same candidates for every image."""

    description, batch_size = "a model that costs nothing", 32
    accelerator: AcceleratorLike | None = None

    def __init__(self) -> None:
        self.config = ModelConfig(class_count=CLASS_COUNT, fractional_padding=True, round_boxes=True)
        self.weight_digests: dict[Path, str] = {}
        self.sidecar_digests: dict[str, str] = {}
        self.batch_sizes: list[int] = []
        random, count = np.random.default_rng(0), OBJECT_COUNT * BOXES_PER_OBJECT
        boxes = random.uniform(60, 240, (OBJECT_COUNT, 4)).repeat(BOXES_PER_OBJECT, 0) + random.normal(0, 2, (count, 4))
        scores = np.eye(CLASS_COUNT)[random.integers(3, size=OBJECT_COUNT).repeat(BOXES_PER_OBJECT)]
        objectness = random.uniform(0.3, 1, count)
        self._prediction = Prediction(
            boxes.astype(np.float32), objectness.astype(np.float32), scores.astype(np.float32)
        )

    def get_session_count(self, concurrency: int) -> int:
        return 2

    def open_sessions(self, session_count: int) -> list[InferenceSession]:
        return [self._predict] * session_count

    def _predict(self, images: Array, min_score: float) -> list[Prediction]:
        self.batch_sizes.append(len(images))
        return [self._prediction] * len(images)


def measure_job(source: str, case: str) -> dict[str, float]:
    model, options = StubModel(), Options(source=source, project=str(workloads.create_temp_directory()), **CASES[case])  # type: ignore[arg-type]
    start, processor_start = time.perf_counter(), time.process_time()
    frames = DetectionJob(options, lambda *_: model).run().frames
    return {
        "rate": frames / (time.perf_counter() - start),
        "processor_ms": (time.process_time() - processor_start) / frames * 1e3,
        "batch": float(np.mean(model.batch_sizes)),
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def sample_gil_seconds(command: list[str], py_spy: str) -> float:
    """Run `command`, and return the time for which any of its threads held the GIL, excluding imports."""
    stacks = workloads.create_temp_directory() / "stacks"
    record = [py_spy, "record", "--gil", "--nonblocking", "-r", str(SAMPLES_PER_SECOND), "-f", "raw", "-o", str(stacks)]
    subprocess.run([*record, "--", *command], capture_output=True, check=False)  # its exit status is unreliable
    lines = [line for line in stacks.read_text().splitlines() if line and "_find_and_load" not in line]
    return sum(int(line.rpartition(" ")[2]) for line in lines) / SAMPLES_PER_SECOND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=2048)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)  # each job gets a process of its own
    arguments = parser.parse_args()
    if arguments.one:
        print(json.dumps(measure_job(arguments.one[0], list(CASES)[int(arguments.one[1])])))
        return
    source = workloads.create_sample_images(arguments.photos)
    py_spy = shutil.which("py-spy", path=Path(sys.executable).parent)
    for number, case in enumerate(CASES):
        command = [sys.executable, "-m", "benchmarks.host", "--one", str(source), str(number)]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        metrics = json.loads(output.splitlines()[-1])
        gil = f"{sample_gil_seconds(command, py_spy) / arguments.photos * 1e3:.3f} ms" if py_spy else "an unknown time"
        print(
            f"{case}: {metrics['rate']:.0f} photos a second, {metrics['processor_ms']:.2f} ms of processor time each, "
            f"{gil} with the GIL; mean batch {metrics['batch']:.1f}, {metrics['megabytes']:.0f} MB"
        )


if __name__ == "__main__":
    main()
