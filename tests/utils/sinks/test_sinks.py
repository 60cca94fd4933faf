"""Sinks cannot affect each other."""

import itertools
from pathlib import Path

import cv2
import numpy as np
import pytest

from detect import Options, load_model
from tests.helpers import TWO_SQUARES, read_output_files, write_image, write_video
from utils.engine.engine import Engine
from utils.sinks.base import Sink
from utils.sinks.factory import OutputPlan
from utils.sinks.files import AnnotatedImageSink, CropSink
from utils.sinks.video import VideoSink
from utils.sinks.writer import write_results
from utils.sources.discovery import list_inputs
from utils.sources.reader import FrameReader
from utils.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def write(square_weights):
    """Return a function that runs a source through the given sinks, and returns their files."""
    options = Options(square_weights, imgsz=128, device="cpu")
    engine, numbers = Engine(load_model(options), options), itertools.count()

    def run_sinks(source, sinks):
        directory = RunDirectory(Path(f"run{next(numbers)}"))
        directory.path.mkdir()
        with FrameReader(options, engine.cpu_limiter) as reader:
            reader.add_inputs(list_inputs(str(source)).inputs, is_last=True)
            list(write_results(engine, reader, 1, OutputPlan(list(sinks), []), directory))
        return read_output_files(directory.path)

    return run_sinks


def test_sink_output_is_independent_of_other_sinks_and_order(write):
    write_image("in/a.png", TWO_SQUARES), write_video("in/v.mp4", [TWO_SQUARES] * 3)
    crops, images, videos = (write("in", [sink]) for sink in (CropSink, AnnotatedImageSink, VideoSink))
    assert len(crops) == 8 and set(images | videos) == {"a.png", "v.mp4"}
    drawn = cv2.imdecode(np.frombuffer(images["a.png"], np.uint8), cv2.IMREAD_COLOR)
    assert (
        drawn[36:68, 20:52] != TWO_SQUARES[36:68, 20:52]
    ).any()  # so a crop that came after the drawing would differ
    for order in itertools.permutations([CropSink, AnnotatedImageSink, VideoSink]):
        assert write("in", order) == crops | images | videos


@pytest.mark.parametrize("is_annotated", [False, True])
def test_sink_image_is_read_only(write, is_annotated):
    class Eraser(Sink):
        output_type, needs_annotation = "eraser", is_annotated

        def prepare(self, output):
            pixels = output.get_annotated_image() if is_annotated else output.get_original_image()
            pixels[:] = 0

    with pytest.raises(ValueError, match="read-only"):
        write(write_image("a.png", TWO_SQUARES), [Eraser, CropSink, AnnotatedImageSink])
