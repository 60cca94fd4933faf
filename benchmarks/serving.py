"""--serve: throughput against another server and the directory command, single-request overhead, and a soak test."""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .harness import BENCHMARK_ENVIRONMENT, DETECT_COMMAND, TESTDATA, resolve_weights, run_command

HOST, CLIENT_COUNT = "127.0.0.1", 16
STARTUP_TIMEOUT_SECONDS = 300
SOAK_QUERIES = {
    "": "",
    "conf_thres=0.5&agnostic_nms=true": "--conf-thres 0.5 --agnostic-nms",
    "conf_thres=0.1&classes=person&max_det=5": "--conf-thres 0.1 --classes person --max-det 5",
}
SOAK_REQUEST_WEIGHTS = {
    "good": 70, "jpeg": 5, "bad image": 5, "bad option": 5, "too large": 1, "abandoned": 7, "partial": 7,
}  # fmt: skip
SOAK_STATUSES = {"good": 200, "jpeg": 200, "bad image": 400, "bad option": 400, "too large": 413}


class ServerProcess(NamedTuple):
    port: int
    pid: int


def read_cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process and its children, from Linux's /proc."""
    total_ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            _, parent_pid, *fields = path.read_text().rpartition(")")[2].split()
            total_ticks += int(fields[9]) + int(fields[10]) if str(pid) in (path.parent.name, parent_pid) else 0
    return total_ticks / os.sysconf("SC_CLK_TCK")


def build_request(path: str, image: bytes, accept: str = "*/*", content_length: int | None = None) -> bytes:
    """Requests are encoded in advance, since the load generator shares the server's cores."""
    body = b'--boundary-7f3a\r\nContent-Disposition: form-data; name="image"; filename="image.jpg"\r\n\r\n'
    body += image + b"\r\n--boundary-7f3a--\r\n"
    return (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nAccept: {accept}\r\nContent-Length: {content_length or len(body)}\r\n"
        "Content-Type: multipart/form-data; boundary=boundary-7f3a\r\n\r\n"
    ).encode() + body


async def send_request(port: int, request: bytes) -> tuple[int, bytes]:
    """Return the status and body. Each request opens a connection, as `requests.post` does."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        return int(head.split()[1]), await (reader.readexactly(int(length[1])) if length else reader.read())


async def measure_rate(port: int, requests: Sequence[bytes]) -> float:
    """Return the requests per second of `CLIENT_COUNT` clients that share `requests`."""
    remaining, start_time = iter(requests), time.perf_counter()

    async def run_client() -> None:
        for request in remaining:
            status, body = await send_request(port, request)
            if status != 200:
                raise SystemExit(f"expected status 200 from port {port}, got {status}: {body[:200]!r}")

    await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return len(requests) / (time.perf_counter() - start_time)


@contextmanager
def start_server(command: Sequence[object], probe: bytes) -> Iterator[ServerProcess]:
    """Run `command` with a free port in place of {port}, and yield once `probe` succeeds."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    arguments = [str(argument).replace("{port}", str(port)) for argument in command]
    with subprocess.Popen(arguments, env=os.environ | BENCHMARK_ENVIRONMENT, stdout=sys.stderr) as process:
        try:
            deadline, status = time.monotonic() + STARTUP_TIMEOUT_SECONDS, 0
            while status != 200:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{shlex.join(arguments)} did not start; its last HTTP status was {status}")
                time.sleep(0.3)
                with suppress(OSError, asyncio.IncompleteReadError):
                    status, _ = asyncio.run(send_request(port, probe))
            yield ServerProcess(port, process.pid)
        finally:
            process.terminate()


def measure_directory_rate(model_arguments: Sequence[object], paths: Sequence[Path], count: int) -> float:
    """Return the command's images per second, less its start-up: `count` more images over the time that they add."""
    seconds = []
    with tempfile.TemporaryDirectory() as directory:
        for image_count in (count // 4, count // 4 + count):
            for index, path in enumerate(itertools.islice(itertools.cycle(paths), image_count)):
                with suppress(FileExistsError):
                    Path(directory, f"{index}{path.suffix}").symlink_to(path)
            command = [*DETECT_COMMAND, *model_arguments, "--source", directory, "--nosave", "--save-json"]
            seconds.append(run_command(command)[0].seconds)
    return count / (seconds[1] - seconds[0])


def compare_throughput(arguments: argparse.Namespace, server: ServerProcess, paths: Sequence[Path]) -> None:
    def build_requests(route: str) -> list[bytes]:
        requests = [build_request(route, path.read_bytes()) for path in paths]
        return list(itertools.islice(itertools.cycle(requests), arguments.requests))

    yolov5_requests = build_requests(f"/v1/object-detection/{arguments.weights.stem}")
    targets = {"/v1/detect": (server, build_requests("/v1/detect")), "YOLOv5's route": (server, yolov5_requests)}
    with ExitStack() as stack:
        for number, command in enumerate(arguments.peer_command, 1):
            peer = stack.enter_context(start_server(shlex.split(command), yolov5_requests[0]))
            targets[f"peer {number}"] = peer, yolov5_requests[: arguments.requests // 2]
        rates: dict[str, list[float]] = {name: [] for name in (*targets, "directory command")}
        cpu_seconds: dict[str, list[float]] = {name: [] for name in targets}
        for _ in range(arguments.rounds + 1):  # the first round warms every contestant up
            for name, ((port, pid), requests) in targets.items():
                previous_seconds = read_cpu_seconds(pid)
                rates[name].append(asyncio.run(measure_rate(port, requests)))
                cpu_seconds[name].append((read_cpu_seconds(pid) - previous_seconds) / len(requests))
            rates["directory command"].append(
                measure_directory_rate(arguments.model_arguments, paths, arguments.requests)
            )
    print(f"Images per second with {CLIENT_COUNT} clients; the median ratio of /v1/detect's rate to each; the rounds")
    for name, values in rates.items():
        ratio = statistics.median(a / b for a, b in zip(rates["/v1/detect"][1:], values[1:], strict=True))
        rounds = " ".join(f"{value:.1f}" for value in values[1:])
        print(f"  {name:<18}{statistics.median(values[1:]):>8.1f}{ratio:>8.2f}x   {rounds}", flush=True)
    print("CPU time per request")
    for name, values in cpu_seconds.items():
        print(f"  {name:<18}{statistics.median(values[1:]) * 1e3:>8.1f} ms", flush=True)


async def compare_latency(arguments: argparse.Namespace, port: int, paths: Sequence[Path]) -> None:
    from detect import Detector

    detector, pairs = Detector(arguments.weights, device=arguments.device, half=arguments.half), []
    for path in [*paths] * (arguments.rounds + 1):
        request, seconds = build_request("/v1/detect", image := path.read_bytes()), []
        for is_http in (False, True):
            await asyncio.sleep(0.02)  # until the other contestant's threads have stopped spinning
            start_time = time.perf_counter()
            if not is_http:
                detector(image)
            elif (status := (await send_request(port, request))[0]) != 200:
                raise SystemExit(f"expected status 200, got {status}")
            seconds.append(time.perf_counter() - start_time)
        pairs.append((*seconds, seconds[1] - seconds[0]))
    medians = (statistics.median(column) * 1e3 for column in zip(*pairs[len(paths) :], strict=True))
    print("One client, medians: Detector {:.2f} ms, HTTP {:.2f} ms, difference {:.2f} ms".format(*medians), flush=True)


def read_resident_megabytes(port: int) -> float:
    with urllib.request.urlopen(f"http://{HOST}:{port}/metrics") as response:
        return float(re.findall(r"(?m)^process_resident_memory_bytes (.+)", response.read().decode())[0]) / 1e6


def build_soak_cases(model_arguments: Sequence[object], paths: Sequence[Path]) -> list[tuple[str, bytes, Any]]:
    """Return (route with query, image, the command's record) for every image and query."""
    cases = []
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "images.txt").write_text("\n".join(map(str, paths)))
        for index, (query, flags) in enumerate(SOAK_QUERIES.items()):
            outputs = "--nosave", "--save-json", "--project", directory, "--name", index
            command = [*DETECT_COMMAND, *model_arguments, "--source", "images.txt", *outputs, *flags.split()]
            run_command(command, Path(directory))
            for record in map(json.loads, Path(directory, str(index), "detections.jsonl").read_text().splitlines()):
                image = Path(record["source"]).read_bytes()
                cases.append((f"/v1/detect?{query}", image, record | {"source": "image.jpg"}))
    return cases


async def run_soak(arguments: argparse.Namespace, port: int, paths: Sequence[Path]) -> bool:
    """Offer valid requests at twice the capacity, mixed with bad and abandoned ones. Return whether all were right."""
    cases, generator = build_soak_cases(arguments.model_arguments, paths), random.Random(0)
    requests = [build_request(route, image) for route, image, _ in cases]
    capacity = max([await measure_rate(port, requests) for _ in range(3)])  # other processes can only lower it
    outcomes: Counter[tuple[str, object]] = Counter()
    latencies: dict[int, list[float]] = {200: [], 503: []}

    async def run_request(request_type: str, route: str, image: bytes, expected: Any) -> None:
        route += "&iou_thres=7" if request_type == "bad option" else ""
        image = image[1000:] if request_type == "bad image" else image
        accept = "image/jpeg" if request_type == "jpeg" else "*/*"
        request = build_request(route, image, accept, 1 << 30 if request_type == "too large" else None)
        start_time, outcome = time.perf_counter(), "closed"
        try:
            if request_type in SOAK_STATUSES:
                status, body = await asyncio.wait_for(send_request(port, request), 60)
                latencies.get(status, []).append(time.perf_counter() - start_time)
                is_wrong = status not in (503, SOAK_STATUSES[request_type])
                if status == 200 and not is_wrong:
                    is_wrong = body[:2] != b"\xff\xd8" if request_type == "jpeg" else json.loads(body) != expected
                outcome = f"WRONG {status}" if is_wrong else str(status)
            else:
                with closing((await asyncio.open_connection(HOST, port))[1]) as writer:
                    writer.write(request[: len(request) // 2] if request_type == "partial" else request)
                    await asyncio.sleep(generator.uniform(0, 10 if request_type == "partial" else 1))
        except (OSError, asyncio.IncompleteReadError) as error:
            outcome = f"WRONG {type(error).__name__}"
        outcomes[request_type, outcome] += 1

    request_types, weights = zip(*SOAK_REQUEST_WEIGHTS.items(), strict=True)
    rate = 2 * capacity * sum(weights) / (SOAK_REQUEST_WEIGHTS["good"] + SOAK_REQUEST_WEIGHTS["jpeg"])
    print(f"Soak: capacity {capacity:.1f} a second, offering {rate:.1f} for {arguments.soak_seconds:g} s", flush=True)
    start_time, offset_seconds, memory_samples = time.monotonic(), 0.0, list[float]()
    async with asyncio.TaskGroup() as tasks:
        while (offset_seconds := offset_seconds + generator.expovariate(rate)) < arguments.soak_seconds:
            await asyncio.sleep(start_time + offset_seconds - time.monotonic())
            tasks.create_task(run_request(generator.choices(request_types, weights)[0], *generator.choice(cases)))
            if offset_seconds >= (len(memory_samples) + 1) * arguments.soak_seconds / 20.1:
                memory_samples.append(await asyncio.to_thread(read_resident_megabytes, port))
    for (request_type, outcome), count in sorted(outcomes.items()):
        print(f"  {request_type:<12}{outcome!s:<24}{count:>8}")
    for status, values in latencies.items():
        if len(values) > 1:
            percentiles = statistics.quantiles(values, n=100)
            print(f"  {status}: median {percentiles[49] * 1e3:.1f} ms, 99th percentile {percentiles[98] * 1e3:.1f} ms")
    print("  resident MB, at equal intervals:", " ".join(f"{value:.0f}" for value in memory_samples))
    return not any("WRONG" in str(outcome) for _, outcome in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=resolve_weights, default="yolov5n")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--half", action="store_true")
    parser.add_argument("--images", type=Path, default=TESTDATA / "coco/images", help="a directory of JPEG files")
    parser.add_argument(
        "--peer-command",
        action="append",
        default=[],
        help="starts a server with YOLOv5's route and the same weights on {port}; may be repeated",
    )
    parser.add_argument("--requests", type=int, default=512, help="in each round; a peer gets half as many")
    parser.add_argument("--rounds", type=int, default=3, help="0 skips the throughput and latency measurements")
    parser.add_argument("--soak-seconds", type=float, default=0)
    arguments = parser.parse_args()
    arguments.model_arguments = ["--weights", arguments.weights, "--device", arguments.device]
    arguments.model_arguments += ["--half"] * arguments.half
    paths = sorted(arguments.images.absolute().glob("*.jpg"))
    print(f"Load average before: {os.getloadavg()[0]:.1f}", flush=True)
    command = [*DETECT_COMMAND, *arguments.model_arguments, "--serve", "{port}"]
    with start_server(command, build_request("/v1/detect", paths[0].read_bytes())) as server:
        if arguments.rounds:
            compare_throughput(arguments, server, paths)
            asyncio.run(compare_latency(arguments, server.port, paths))
        is_correct = not arguments.soak_seconds or asyncio.run(run_soak(arguments, server.port, paths))
    print(f"Load average after: {os.getloadavg()[0]:.1f}")
    sys.exit(not is_correct)


if __name__ == "__main__":
    main()
