"""Runs spread over Ray."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.helpers import ROOT, build_command, read_output_files, read_records, wait_until
from tests.utils.journal.test_resume import COMMON_FLAGS, read_journal_lines, write_inputs

NODE_ADDRESS = "127.0.0.2"  # also loopback; Ray replaces 127.0.0.1 with the address of a network interface


def list_descendant_pids(pid):
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return children + [child_pid for child in children for child_pid in list_descendant_pids(child)]


def list_listening_addresses(pids):
    sockets = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*") if fd.exists()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.slow
@pytest.mark.linux
def test_a_local_ray_instance_is_private_and_gives_the_same_outputs(
    run_detect_cli, model_arguments, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))  # which has no token
    write_inputs(1000)
    run_detect_cli(*COMMON_FLAGS, "--name", "reference")
    with subprocess.Popen(build_command(*model_arguments, *COMMON_FLAGS, "--ray"), stdout=subprocess.DEVNULL) as run:
        wait_until(lambda: read_journal_lines() > 5)
        addresses = list_listening_addresses([run.pid, *list_descendant_pids(run.pid)])
        run.send_signal(signal.SIGTERM)
    assert addresses and addresses <= {
        "0100007F",
        "0000000000000000FFFF00000100007F",
        "00000000000000000000000001000000",
    }
    assert run.returncode == 143 and len(read_records()) < 1000
    assert "Ray worker" in run_detect_cli(*COMMON_FLAGS, "--ray", "--resume").stdout
    assert read_output_files() == read_output_files("runs/detect/reference")


def read_documented_commands():
    """The arguments of each line in the manual's block for a cluster."""
    block = re.search(r"```sh\n(# On the first node.*?)```", (ROOT / "docs/scaling.md").read_text(), re.S)[1]
    return [arguments for line in block.splitlines() if (arguments := shlex.split(line, comments=True))]


@pytest.fixture
def two_node_cluster(monkeypatch, request, form, tmp_path):
    """Runs the manual's commands, each node with an empty home directory. Yields the address and the nodes' pids."""
    python = sys.executable if form == "checkout" else request.getfixturevalue("installed_scripts") / "python"
    generate_token, start_head, export_token, start_worker, detect_command = read_documented_commands()
    assert detect_command[-2:] == ["--ray", "HEAD:6379"]
    with socket.create_server((NODE_ADDRESS, 0)) as listener:
        port = listener.getsockname()[1]
    # Two small nodes share this machine, and stay in the foreground so that the test can terminate them.
    test_flags = [
        "--block",
        "--node-ip-address",
        NODE_ADDRESS,
        "--num-cpus",
        "1",
        "--num-gpus",
        "0",
        "--object-store-memory",
        "100000000",
        "--dashboard-agent-listen-port",
        "0",
        "--min-worker-port",
        "0",
        "--max-worker-port",
        "0",
    ]

    def enter_node(name):
        (tmp_path / name).mkdir()
        monkeypatch.setenv("HOME", str(tmp_path / name))

    def build_command(arguments):
        assert arguments[0] == "ray"
        arguments = [argument.replace("HEAD", NODE_ADDRESS).replace("6379", str(port)) for argument in arguments[1:]]
        return [python, "-u", "-m", "ray.scripts.scripts", *arguments]

    def start_node(arguments):
        node = subprocess.Popen(build_command(arguments + test_flags), stdout=subprocess.PIPE, cwd=os.environ["HOME"])
        stack.enter_context(node)
        stack.callback(node.terminate)
        assert any(b"Ray runtime started" in line for line in node.stdout)
        return node.pid

    with ExitStack() as stack:
        monkeypatch.setenv("RAY_TMPDIR", stack.enter_context(TemporaryDirectory()))  # short enough for a socket's path
        enter_node("head")
        token = subprocess.run(build_command(generate_token), capture_output=True, text=True, check=True).stdout
        head_pid = start_node(start_head)
        enter_node("worker")
        monkeypatch.setenv(*export_token[1].replace("=TOKEN", f"={token}").split("=", 1))
        yield f"{NODE_ADDRESS}:{port}", [head_pid, start_node(start_worker)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkout", "installed"])
@pytest.mark.linux
def test_a_worker_killed_on_a_cluster_of_two_nodes_loses_nothing(
    run_detect_cli, model_arguments, two_node_cluster, request, form
):
    address, node_pids = two_node_cluster
    write_inputs(1200)
    run_detect_cli(*COMMON_FLAGS, "--name", "reference")
    program = (
        [sys.executable, ROOT / "detect.py"]
        if form == "checkout"
        else [request.getfixturevalue("installed_scripts") / "lookonce"]
    )
    killed = []

    def kill_a_busy_worker():
        pids = [child_pid for pid in node_pids for child_pid in list_descendant_pids(pid)]
        busy = [child_pid for child_pid in pids if b"process_shard" in Path(f"/proc/{child_pid}/cmdline").read_bytes()]
        if len(busy) == 2:
            os.kill(busy[0], signal.SIGKILL)
            killed.append(busy[0])
        return killed

    with subprocess.Popen(
        list(map(str, [*program, *model_arguments, *COMMON_FLAGS, "--ray", address])), stdout=subprocess.DEVNULL
    ) as run:
        wait_until(lambda: read_journal_lines() > 100)
        wait_until(kill_a_busy_worker)
    assert run.returncode == 0 and read_output_files() == read_output_files("runs/detect/reference")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkout"])
@pytest.mark.linux
def test_missing_or_invalid_token_is_a_usage_error(model_arguments, two_node_cluster, monkeypatch):
    address, _ = two_node_cluster
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    for token in ({}, {"RAY_AUTH_TOKEN": "0" * 64}):
        process = subprocess.run(
            build_command(*model_arguments, "--ray", address), env=os.environ | token, capture_output=True, text=True
        )
        assert process.returncode == 2 and "set RAY_AUTH_TOKEN" in process.stderr.splitlines()[-1], process.stderr
        assert "Traceback" not in process.stderr and not Path("runs").exists()
