import pytest

from tests.utils.serving.helpers import start_server


@pytest.fixture(scope="package")
def server(model_arguments):
    with start_server(*model_arguments) as running_server:
        yield running_server


@pytest.fixture(scope="package")
def yolov5n_server(yolov5n):
    with start_server("--weights", yolov5n, "--device", "cpu") as running_server:
        yield running_server
