"""Runs a command in a fork of a server that has done its imports, which take longer than most tests' work.

The fork runs the script as `__main__`, with its own arguments, working directory, environment, output and exit status.
"""

import atexit
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

# After a command imports one of these, the server preloads it for later commands. None starts a thread on import.
PRELOADED_LIBRARIES = (
    "numpy",
    "cv2",
    "openvino",
    "av",
    "PIL",
    "tqdm",
    "yaml",
    "torch",
    "scipy",
    "matplotlib",
    "aiohttp",
)
# Read at import time. Without them, idle threads spin and take CPU time from other tests.
IDLE_THREAD_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
# Variables with these prefixes are read at start-up, so a change has no effect in a fork.
STARTUP_ENV_PREFIXES = ("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "HOME", "TMPDIR", "OMP_", "OPENBLAS_", "CUDA_")


def get_startup_environment():
    return {name: value for name, value in os.environ.items() if name.startswith(STARTUP_ENV_PREFIXES)}


class ForkServer:
    def __init__(self):
        self._environment, self._process = get_startup_environment(), None

    def can_run(self):
        """macOS's libraries are not safe to fork, and Windows has no fork."""
        return sys.platform == "linux" and get_startup_environment() == self._environment

    def run(self, command, timeout):
        """As `subprocess.run` with captured text, for the command `python SCRIPT ...`."""
        if not self._process:
            self._start()
        with tempfile.TemporaryDirectory() as directory:
            outputs = [Path(directory, name) for name in ("stdout", "stderr")]
            try:
                self._connection.send((command[1:], os.getcwd(), dict(os.environ), outputs))
                if not self._connection.poll(timeout):
                    raise subprocess.TimeoutExpired(command, timeout)
                status = self._connection.recv()
            except BaseException:
                self.close()
                raise
            return subprocess.CompletedProcess(command, status, *(path.read_text() for path in outputs))

    def _start(self):
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | IDLE_THREAD_ENVIRONMENT | {"OPENVINO_TELEMETRY_OPTOUT": "1"},
                start_new_session=True,
            )

    def close(self):
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any command that is still running
            self._process.wait()
            self._connection.close()
            self._process = None


def serve_requests(connection):
    """Returns only in a fork, with what it is to run and where to list its imports."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    preload_modules = ["detect"]
    while True:
        try:
            request = connection.recv()
        except EOFError:
            sys.exit()
        for name in preload_modules:
            with suppress(ImportError):  # not every entry of sys.modules can be imported by its name
                importlib.import_module(name)
        gc.freeze()  # a collection in the fork would copy every page
        with tempfile.TemporaryFile("w+") as imports:
            if not (child := os.fork()):
                connection.close()
                return *request, os.dup(imports.fileno())
            connection.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            imports.seek(0)
            preload_modules = [name for name in imports.read().split() if name.partition(".")[0] in PRELOADED_LIBRARIES]


def run_forked_script(arguments, directory, environment, outputs, imports):
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv, inherited, status = arguments, set(sys.modules), 1

    @atexit.register  # runs after the command's handlers, and skips the slow interpreter teardown
    def exit_process():
        if "multiprocessing.util" in inherited:  # its handler, which frees tqdm's semaphore, would come too late
            sys.modules["multiprocessing.util"]._exit_function()
        os.write(imports, " ".join(name for name in sys.modules if name not in inherited).encode())
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)

    try:
        runpy.run_path(arguments[0], run_name="__main__")
        status = 0
    except SystemExit as exit_error:
        status = exit_error.code or 0


if __name__ == "__main__":
    run_forked_script(*serve_requests(Connection(int(sys.argv[1]))))
