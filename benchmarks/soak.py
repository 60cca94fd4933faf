"""Four RTSP cameras that disconnect every minute, with tracks, events, a flaky webhook, a viewer and a disk quota.

The run ends with SIGKILL. Each camera shows a stationary cat, and a person who crosses the frame on a timetable. It
needs mediamtx and Linux.
"""

import csv
import json
import math
import os
import random
import re
import socket
import statistics
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from datetime import datetime
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np

from . import workloads
from .harness import DETECT_COMMAND, ROOT, build_parser
from .observers import start_viewer, start_webhook_receiver, wait_for_page_url

CAMERA_COUNT, FRAME_RATE, FRAME_SIZE = 4, 5, (180, 320)
# In seconds. A visit outlasts a disconnect and its retries, and disconnects occur at every phase of the loop.
LOOP_SECONDS, VISIT_SECONDS, DISCONNECT_INTERVAL_SECONDS, DISCONNECT_SECONDS, STAGGER_SECONDS = 23, 10, 60, 2, 5
WARMUP_SECONDS = 20  # for the cat to be stationary at the start, and for the webhook's retries at the end
QUOTA_BYTES_PER_MINUTE = 300_000  # far less than the clips take, with room for the snapshots, which stay
MAX_GROWTH_MEGABYTES = 5  # between the second quarter of the run and the last
EventRecord = dict[str, Any]
CheckResults = dict[str, bool]  # whether each claim holds


class ResourceSample(NamedTuple):
    megabytes: float
    open_file_count: int
    thread_count: int
    disk_bytes: int
    viewer_frame_count: int  # frames received by the dashboard client


def create_loop_video() -> Path:
    person, cat = (workloads.read_image(ROOT / "data/images" / name) for name in ("astronaut.jpg", "chelsea.jpg"))
    path = workloads.create_temp_directory() / "loop.mp4"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"g": str(FRAME_RATE), "bf": "0", "crf": "22"})
        stream.codec_context.height, stream.codec_context.width = FRAME_SIZE
        for index in range(LOOP_SECONDS * FRAME_RATE):
            image = np.full((*FRAME_SIZE, 3), 120, np.uint8)
            image[:64, 220:316] = cv2.resize(cat, (96, 64), interpolation=cv2.INTER_AREA)
            if index < VISIT_SECONDS * FRAME_RATE:
                image[70:, 4 * index : 4 * index + 110] = cv2.resize(person, (110, 110), interpolation=cv2.INTER_AREA)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return path


def publish_stream(video_path: Path, url: str, start_time: float) -> None:
    """For ever, in step with the time of day: visits start at `start_time` and every `LOOP_SECONDS` seconds after."""
    with av.open(str(video_path)) as source:
        frames = [bytes(packet) for packet in source.demux() if packet.size]
        while True:
            with suppress(av.FFmpegError), av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
                stream = output.add_stream_from_template(source.streams[0])
                first = (int(time.time() - start_time) + 1) * FRAME_RATE  # a key frame
                for index in range(first, first + (DISCONNECT_INTERVAL_SECONDS - DISCONNECT_SECONDS) * FRAME_RATE):
                    time.sleep(max(start_time + index / FRAME_RATE - time.time(), 0))
                    packet = av.Packet(frames[index % len(frames)])
                    packet.stream, packet.time_base, packet.is_keyframe = (
                        stream,
                        Fraction(1, FRAME_RATE),
                        not index % FRAME_RATE,
                    )
                    packet.pts = packet.dts = index - first
                    output.mux(packet)
            time.sleep(DISCONNECT_SECONDS - 1)


def start_process(stack: ExitStack, command: list[object], log_path: Path) -> subprocess.Popen[bytes]:
    file, environment = stack.enter_context(log_path.open("w")), os.environ | {"MTX_MOQ": "no"}
    process = subprocess.Popen(list(map(str, command)), cwd=log_path.parent, stdout=file, stderr=file, env=environment)
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def start_cameras(stack: ExitStack, directory: Path) -> dict[str, float]:
    """Each one's URL, and when its first visit starts."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    server_config = {"rtspAddress": address, "rtspTransports": ["tcp"], "paths": {"all_others": {}}}
    (directory / "server.yml").write_text(
        json.dumps(server_config | dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False))
    )
    start_process(stack, ["mediamtx", "server.yml"], directory / "server.log")
    loop = create_loop_video()
    start_times = {f"rtsp://{address}/camera{n}": time.time() - STAGGER_SECONDS * n for n in range(CAMERA_COUNT)}
    for url, first_visit_time in start_times.items():
        threading.Thread(target=publish_stream, args=(loop, url, first_visit_time), daemon=True).start()
    return start_times


def sample_resources(process: subprocess.Popen[bytes], run_directory: Path, viewer_frame_count: int) -> ResourceSample:
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
    disk = 0
    for path in run_directory.rglob("*"):
        with suppress(FileNotFoundError):
            disk += path.stat().st_size if path.is_file() else 0
    files = len(os.listdir(f"/proc/{process.pid}/fd"))
    # Not VmRSS: the kernel may drop the libraries' pages meanwhile, which would hide a leak.
    megabytes = (int(status["RssAnon"]) + int(status["VmSwap"])) / 1024
    return ResourceSample(megabytes, files, int(status["Threads"]), disk, viewer_frame_count)


def get_playable_seconds(path: Path) -> float:
    """Zero if any of it fails to decode."""
    with suppress(av.FFmpegError, IndexError), av.open(str(path)) as clip:
        return max(((frame.time or 0) + 1 / FRAME_RATE for frame in clip.decode(video=0)), default=0)
    return 0


def read_events(run_directory: Path) -> list[EventRecord]:
    """Read all events. Those that were open at the kill exist only as marker files."""
    records = [*run_directory.glob("events/*.json"), *run_directory.glob("events*.jsonl")]
    return list(
        {event["id"]: event for path in records for event in map(json.loads, path.read_bytes().splitlines())}.values()
    )


def get_event_interval(event: EventRecord) -> tuple[float, float]:
    end = datetime.fromisoformat(event["end_time_of_day"]).timestamp() if event["end"] else math.inf
    return datetime.fromisoformat(event["time_of_day"]).timestamp(), end


def check_visits(
    events: list[EventRecord], start_times: dict[str, float], start_time: float, end_time: float
) -> CheckResults:
    def overlaps_visit(event: EventRecord, url: str, visit_start: float) -> bool:
        return (
            event["source"] == url
            and get_event_interval(event)[0] < visit_start + VISIT_SECONDS
            and get_event_interval(event)[1] > visit_start
        )

    visits = [
        (url, float(visit_start))
        for url, first_visit_time in start_times.items()
        for visit_start in np.arange(first_visit_time, end_time, LOOP_SECONDS)
    ]
    complete_visits = [visit for visit in visits if start_time < visit[1] < end_time - VISIT_SECONDS]
    later_events = [event for event in events if get_event_interval(event)[0] > start_time]
    matched_visit_count = sum(sum(overlaps_visit(event, *visit) for event in events) == 1 for visit in complete_visits)
    matched_event_count = sum(sum(overlaps_visit(event, *visit) for visit in visits) == 1 for event in later_events)
    return {
        f"{matched_visit_count} of {len(complete_visits)} visits are in exactly one event": 0
        < matched_visit_count
        == len(complete_visits),
        f"{matched_event_count} of {len(later_events)} events have exactly one visit": matched_event_count
        == len(later_events),
    }


def check_samples(samples: list[ResourceSample], quota_bytes: float) -> CheckResults:
    quarter = len(samples) // 4
    parts = samples[quarter : 2 * quarter], samples[-quarter:]
    early, late = (ResourceSample(*map(statistics.median_low, zip(*part, strict=True))) for part in parts)
    disk, recent_frame_count = (
        max(sample.disk_bytes for sample in samples),
        samples[-1].viewer_frame_count - samples[-10].viewer_frame_count,
    )
    return {
        f"memory is {early.megabytes:.1f} MB in the second quarter and {late.megabytes:.1f} MB in the last": (
            late.megabytes - early.megabytes < MAX_GROWTH_MEGABYTES
        ),
        # An open event takes two files, and its encoder may take threads.
        f"open files go from {early.open_file_count} to {late.open_file_count}": late.open_file_count
        <= early.open_file_count + 2 * CAMERA_COUNT,
        f"threads go from {early.thread_count} to {late.thread_count}": late.thread_count
        <= early.thread_count + 2 * CAMERA_COUNT,
        f"the directory took at most {disk / 1e6:.2f} MB, with a cap of {quota_bytes / 1e6:.2f}": disk
        < 1.15 * quota_bytes,
        f"the viewer got {samples[-1].viewer_frame_count} frames, {recent_frame_count} in the last 20 s": (
            recent_frame_count > 0
        ),
    }


def check_files(run_directory: Path, events: list[EventRecord], completed_events: list[EventRecord]) -> CheckResults:
    """`completed_events` are the events that ended well before the kill."""
    lengths = {event["clip"]: event["end"] - event["start"] for event in events if event["end"]}
    clips = [path.relative_to(run_directory).as_posix() for path in run_directory.rglob("*.mp4")]
    playable = sum(get_playable_seconds(run_directory / clip) > lengths.get(clip, 0) for clip in clips)
    truncated_count, removed = len(set(clips) - lengths.keys()), len(lengths.keys() - set(clips))
    kept = [event for event in events if event["clip"] in clips]
    snapshots = sum(cv2.imread(str(run_directory / event["snapshot"])) is not None for event in kept)
    tables = [path.read_text().splitlines() for path in run_directory.glob("tracks*.csv")]
    people = {
        (row["source"], int(row["track"])) for rows in tables for row in csv.DictReader(rows) if row["name"] == "person"
    }
    tracked = sum(
        any((event["source"], track) in people for track in event.get("tracks", ())) for event in completed_events
    )
    return {
        f"{playable} of {len(clips)} clips play in full after SIGKILL, which cut {truncated_count} short": (
            playable == len(clips) and truncated_count > 0
        ),
        f"the cap removed {removed} clips, and {snapshots} of the other {len(kept)} have their snapshot": (
            removed > 0 and snapshots == len(kept)
        ),
        f"{tracked} of {len(completed_events)} events have their person in tracks.csv": 0
        < tracked
        == len(completed_events),
        f"tracks.csv rolled over into {len(tables)} files": len(tables) > 1,
    }


def is_recording(run_directory: Path) -> bool:
    return any(marker.with_suffix(".mp4").exists() for marker in run_directory.glob("events/*.json"))


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="3 at least")
    arguments = parser.parse_args()
    directory, rng, responses = workloads.create_temp_directory(), random.Random(0), []
    run, log, seconds = directory / "runs/detect/exp", directory / "log", 60 * arguments.minutes
    quota_bytes, samples = QUOTA_BYTES_PER_MINUTE * arguments.minutes, []

    def choose_response() -> str:
        responses.extend(rng.choices(["accept", "fail", "stall"], [82, 15, 3]))
        return responses[-1]

    webhook, messages = start_webhook_receiver(choose_response)
    with ExitStack() as stack:
        start_times = start_cameras(stack, directory)
        (directory / "all.streams").write_text("\n".join(start_times))
        flags = "--source all.streams --imgsz 320 --device cpu --hide-window --classes person cat --track --save-events"
        flags += f" --event-still 8 --webhook {webhook} --web 0"
        flags += f" --max-disk {quota_bytes / 1000:.0f}K --roll-over {seconds / 4}"
        process = start_process(stack, [*DETECT_COMMAND, "--weights", arguments.weights, *flags.split()], log)
        frames, start_time = start_viewer(wait_for_page_url(log, process)), time.time()
        while (elapsed := time.time() - start_time) < seconds or not is_recording(run):  # the kill must hit an event
            if process.poll() is not None or elapsed > seconds + 2 * LOOP_SECONDS:
                raise SystemExit("the run exited or produced no events:\n" + log.read_text()[-2000:])
            time.sleep(2)
            samples.append(sample_resources(process, run, frames[0]))
            if len(samples) % 30 == 0:
                latest = samples[-1]
                print(
                    f"{elapsed:5.0f} s: {latest.megabytes:.1f} MB, {latest.disk_bytes / 1e6:.2f} MB on disk", flush=True
                )
        kill_time = time.time()

    events = read_events(run)
    completed_events = [
        event
        for event in events
        if start_time + WARMUP_SECONDS < get_event_interval(event)[0]
        and get_event_interval(event)[1] < kill_time - WARMUP_SECONDS
    ]
    posted_messages = {(message["id"], message["type"]) for message in messages}
    delivered_count = sum(
        {(event["id"], "start"), (event["id"], "end")} <= posted_messages for event in completed_events
    )
    failures, reconnect_count = (
        len(responses) - responses.count("accept"),
        log.read_text().count("Success") - CAMERA_COUNT,
    )
    checks = check_visits(events, start_times, start_time + WARMUP_SECONDS, kill_time) | check_samples(
        samples, quota_bytes
    )
    checks |= check_files(run, events, completed_events) | {
        (
            f"the webhook failed {failures} times, and got both messages of {delivered_count} of "
            f"{len(completed_events)} events"
        ): (failures > 0 and delivered_count == len(completed_events)),
        f"the cameras came back {reconnect_count} times": reconnect_count
        >= CAMERA_COUNT * (int(arguments.minutes) - 1),
    }
    for description, has_passed in checks.items():
        print("ok    " if has_passed else "FAILED", description)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
