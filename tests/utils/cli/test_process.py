"""Closed streams, forks, threads and logging."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import ROOT, TWO_SQUARES, build_command, read_output_files, read_records, write_image, write_video


@pytest.mark.slow
@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-", ">/dev/full 2>&1"])
@pytest.mark.linux
def test_run_completes_with_closed_standard_streams(model_arguments, redirection):
    write_image("in/a.png"), write_image("in/bad.png").write_text("no"), write_image("in/c.png")
    process = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *build_command(*model_arguments, "--source", "in", "--save-json")]
    )
    assert process.returncode == 1 and len(read_records()) == 3 and {"a.png", "c.png"} <= set(read_output_files())


def run_program(code, *arguments):
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=120,
    )  # fmt: skip
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return process


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.linux
def test_detectors_work_after_a_fork(square_weights, backend):
    write_image("a.png", TWO_SQUARES), write_video("v.mp4", [TWO_SQUARES] * 40)
    program = """
        import multiprocessing, os, sys
        from detect import Detector, run

        options = dict(imgsz=128, device="cpu", backend=sys.argv[2])
        detector, tiled = Detector(sys.argv[1], **options), Detector(sys.argv[1], tile=64, **options)
        detector(["a.png"] * 4), detector("a.png"), tiled("a.png"), run(sys.argv[1], "v.mp4", **options)
        Detector(sys.argv[1], **options)(["a.png"] * 4)  # garbage-collected before the fork
        open_stream = detector.stream("v.mp4")
        next(open_stream)

        def work(number):
            os.environ["LOOKONCE_CACHE"] += str(number % 2 or "")  # so that some compile afresh
            results = [detector("a.png"), *detector(["a.png"] * 3), *Detector(sys.argv[1], **options)(["a.png"] * 3)]
            frames = len(list(detector.stream("v.mp4"))), run(sys.argv[1], "v.mp4", **options).frames
            return {len(x) for x in results}, frames, len(tiled("a.png")) > 0

        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            assert pool.map_async(work, range(4), 1).get(90) == [({2}, (40, 40), True)] * 4
        assert len(list(open_stream)) == 39
    """
    run_program(program, square_weights, backend)


@pytest.mark.posix
def test_fork_waits_for_forward_pass_holding_lock():
    program = """
        import os, threading, time
        import numpy as np
        from utils.concurrency.batching import Batcher
        from utils.concurrency.cpu_limits import CpuLimiter
        from utils.concurrency.scheduler import start_daemon_thread

        batcher, library_lock, started = Batcher(1, CpuLimiter(None), 1, False), threading.Lock(), threading.Event()

        def session(images, min_score):
            with library_lock:
                started.set(), time.sleep(0.1)
            return [min_score]

        start_daemon_thread(batcher.run_worker, session)
        futures = [batcher.submit(np.zeros((1, 1, 1, 3)), min_score) for min_score in range(3)]
        started.wait()
        if not os.fork():
            os._exit(library_lock.locked())
        assert os.wait()[1] == 0 and [future.result(60)[0] for future in futures] == [[0], [1], [2]]
    """
    run_program(program)


@pytest.mark.linux
def test_inherited_stream_raises_in_child_and_continues_in_parent(square_weights):
    write_video("v.mp4", [TWO_SQUARES] * 40)
    program = """
        import multiprocessing, sys
        from detect import Detector, UsageError

        detector = Detector(sys.argv[1], imgsz=128, device="cpu")
        read, closed = detector.stream("v.mp4"), detector.stream("v.mp4")
        next(read), next(closed)

        def work():
            closed.close()
            try:
                list(read)
            except UsageError as error:
                return str(error), len(list(detector.stream("v.mp4")))

        with multiprocessing.get_context("fork").Pool(1) as pool:
            message, frames = pool.apply_async(work).get(30)
        assert "began before the fork" in message and frames == 40
        assert len(list(read)) == len(list(closed)) == 39
    """
    run_program(program, square_weights)


def test_detector_works_after_main_thread_exits(square_weights):
    write_video("v.mp4", [TWO_SQUARES] * 5)
    program = """
        import sys, threading
        from detect import Detector

        def detect_after_exit():
            threading.main_thread().join()
            print(len(list(detector.stream("v.mp4"))))

        detector = Detector(sys.argv[1], imgsz=128, device="cpu")
        threading.Thread(target=detect_after_exit).start()
    """
    assert run_program(program, square_weights).stdout == "5\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "prints_to_stdout", "expected_stderr"),
    [
        ("", True, "error: "),
        ("logging.getLogger('lookonce').setLevel('WARNING')", False, "error: "),
        ("logging.basicConfig(level='INFO')", False, "INFO:lookonce:Results saved"),
        ("logging.basicConfig()", False, "ERROR:lookonce:"),
        ("logging.getLogger('lookonce').addHandler(logging.NullHandler())", False, None),
    ],
)
def test_a_program_controls_the_messages_through_logging(square_weights, setup, prints_to_stdout, expected_stderr):
    write_image("in/a.png"), write_image("in/bad.png").write_text("no")
    process = run_program(
        f"import logging, sys, detect\n{setup}\ndetect.run(sys.argv[1], 'in', device='cpu')", square_weights
    )
    assert ("image 1/2" in process.stdout) if prints_to_stdout else process.stdout == ""
    assert expected_stderr in process.stderr if expected_stderr else process.stderr == ""
