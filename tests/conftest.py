import gc
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from tests.forking import IDLE_THREAD_ENVIRONMENT, ForkServer

# Only for this process: commands under test must configure their own threads.
with mock.patch.dict(os.environ, IDLE_THREAD_ENVIRONMENT):
    from tests import checkpoints, helpers


def pytest_runtest_setup(item):
    for mark, is_supported in (("posix", os.name == "posix"), ("linux", sys.platform == "linux")):
        if item.get_closest_marker(mark) and not is_supported:
            pytest.skip(f"needs {mark}")


def pytest_collection_finish():
    gc.freeze()  # or every full collection goes through torch and the list of tests


def pytest_unconfigure():
    gc.unfreeze()  # or triton lists its objects as leaks


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    worker_directory = tmp_path_factory.getbasetemp()
    # so a model is compiled once for all workers
    shared_directory = worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOKONCE_CACHE", str(shared_directory / "cache"))
        patch.setenv("LOOKONCE_WEIGHTS_URL", "http://127.0.0.1:9")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "PYTHONDONTWRITEBYTECODE"):
            patch.delenv(name, raising=False)
        with closing(ForkServer()) as server:
            patch.setattr(helpers, "fork_server", server)
            yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def require_dependency():
    """Return a function that skips the test if a dependency is missing, or fails it with LOOKONCE_REQUIRE_ALL."""

    def check(dependency, description):
        if not dependency:
            (pytest.fail if os.environ.get("LOOKONCE_REQUIRE_ALL") else pytest.skip)(f"needs {description}")
        return dependency

    return check


@pytest.fixture(scope="session")
def testdata(require_dependency):
    require_dependency(helpers.TESTDATA.is_dir(), "the reference data: set LOOKONCE_TESTDATA")
    return helpers.TESTDATA


@pytest.fixture(scope="session")
def yolov5n(testdata):
    return testdata / "checkpoints/real/yolov5n.pt"


@pytest.fixture(scope="session")
def square_weights(tmp_path_factory):
    return checkpoints.save_checkpoint(
        {"model": checkpoints.build_square_detector()}, tmp_path_factory.mktemp("weights") / "finder.pt"
    )


@pytest.fixture(scope="session")
def model_arguments(square_weights):
    """The model arguments with which test scenes are processed without resizing."""
    return ["--weights", square_weights, "--imgsz", 128, "--device", "cpu"]


@pytest.fixture(scope="session")
def run_detect_cli(model_arguments):
    return partial(helpers.run_cli, *model_arguments)


@pytest.fixture
def start_http_server():
    """Starts a server on loopback, for a handler class or else the working directory, and gives its URL."""
    servers = []

    def start(handler=SimpleHTTPRequestHandler):
        quiet = type("Quiet", (handler,), {"log_message": lambda *arguments: None})
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), quiet))
        threading.Thread(target=servers[-1].serve_forever, args=(0.02,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def web_driver(request, require_dependency):
    from tests.browsers import start_driver

    with start_driver(request.param, require_dependency) as driver:
        yield driver


@pytest.fixture
def browser(web_driver):
    """A new tab, in Chromium and then in Firefox. An uncaught script error fails the test."""
    from tests.browsers import open_tab

    with open_tab(web_driver) as tab:
        yield tab


@pytest.fixture(scope="session")
def installed_scripts(tmp_path_factory):
    """The scripts directory of a virtual environment with lookonce's wheel, which reuses the current dependencies."""
    directory = tmp_path_factory.mktemp("installed")
    shutil.copytree(
        helpers.ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "*.pt")
    )
    venv.create(directory / "env", symlinks=os.name != "nt")  # as `python -m venv` does
    scripts = directory / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    (next(directory.glob("env/**/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = [scripts / "python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-I"]
    subprocess.run([*pip, directory / "source"], check=True, capture_output=True)
    shutil.rmtree(directory / "source")
    return scripts
