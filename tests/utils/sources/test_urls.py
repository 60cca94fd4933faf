"""Classification of URLs, and exactly-once delivery of their frames."""

import hashlib
import pickle
import re
import signal
import subprocess
import time
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from detect import run
from tests.cameras import make_mjpeg_handler
from tests.helpers import build_command, list_recordings, read_records, read_video, wait_until, write_image
from tests.servers import make_file_handler, write_noisy_video, write_playlist
from utils.concurrency.cpu_limits import CpuLimiter
from utils.config.options import Options
from utils.core.errors import UsageError
from utils.net import download
from utils.sources import url_probe
from utils.sources.discovery import list_inputs
from utils.sources.live import cameras, feeds
from utils.sources.reader import FrameReader


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0.05, 0.2))
    monkeypatch.setattr(cameras, "MAX_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(url_probe, "BODY_PROBE_SECONDS", 0.3)


def read_frame_summaries(source, delay_seconds=0.0, **options):
    """Return (time, frame rate, pixel digest, error) for each frame. `delay_seconds` simulates a slow model."""
    inputs = list_inputs(source, trust_cert=options.get("trust_cert")).inputs
    summaries = []
    with FrameReader(Options(**{"duration": 20, **options}), CpuLimiter(None)) as reader:
        reader.add_inputs(inputs, is_last=True)
        for frame in reader:
            digest = frame.load and hashlib.md5(frame.load(lambda size: None)[0].tobytes()).digest()
            summaries.append(
                (
                    frame.time and round(frame.time, 2),
                    frame.stream_info and frame.stream_info.frame_rate,
                    digest,
                    frame.error_message,
                )
            )
            time.sleep(delay_seconds)
    return summaries


def write_streams_file(url):
    Path("one.streams").write_text(url)
    return "one.streams"


def list_media_types(source):
    return [item.media_type for item in list_inputs(source).inputs]


def test_response_determines_media_type_with_one_request(start_http_server):
    (
        write_image("images/1234", suffix=".jpg"),
        write_image("photo.mp4", suffix=".png"),
        write_noisy_video("clip.mp4").rename("watch"),
    )
    url = start_http_server(server := make_file_handler())
    for name, count in {"images/1234": 1, "photo.mp4": 1, "watch": 60}.items():
        assert [summary[3] for summary in read_frame_summaries(f"{url}/{name}")] == [None] * count
    assert server.requests == ["/images/1234", "/photo.mp4", "/watch"]
    assert [list_media_types(f"{url}/{name}") for name in ("images/1234", "watch")] == [["image"], ["video"]]
    assert list_media_types(start_http_server(make_mjpeg_handler()) + "/video.jpg") == ["stream"]
    assert pickle.loads(pickle.dumps(list_inputs(f"{url}/watch").inputs))[0].address == f"{url}/watch"


def test_long_url_list_probes_only_a_sample(start_http_server):
    for index in range(40):
        write_image(f"images/{index}", suffix=".jpg")
    url = start_http_server(server := make_file_handler())
    assert list_media_types([f"{url}/images/{index}" for index in range(3000)]) == ["image"] * 3000
    assert len(server.requests) <= url_probe.MAX_PROBED_URLS


def test_cameras_are_classified_when_some_are_offline(start_http_server):
    write_noisy_video("cam.flv"), write_image("a.png")
    offline_camera, url = make_mjpeg_handler(), start_http_server(make_file_handler("endless"))
    offline_camera.state = "down"
    assert list_media_types([f"{start_http_server(offline_camera)}/cam.flv", f"{url}/cam.flv"]) == ["stream"] * 2
    assert (
        list_media_types([f"{start_http_server(offline_camera)}/a", f"{start_http_server(offline_camera)}/b"])
        == ["stream"] * 2
    )
    assert list_media_types(["a.png", f"{start_http_server(offline_camera)}/a"]) == ["image"] * 2
    assert (
        "URL is a stream" in read_frame_summaries(["a.png", f"{start_http_server(make_mjpeg_handler())}/a.mp4"])[1][3]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cam1.live.flv", "cam.ts"])
def test_endless_body_is_classified_as_live_and_drops_frames(start_http_server, monkeypatch, name):
    monkeypatch.setattr(feeds, "LIVE_PROBE_SECONDS", 0.5)
    write_noisy_video(name, 240)
    summaries = read_frame_summaries(
        f"{start_http_server(make_file_handler('endless', duration_seconds=8))}/{name}", delay_seconds=0.2, duration=2.5
    )
    times = [summary[0] for summary in summaries]
    assert times == sorted(times) and len(summaries) < 15 and times[-1] > 1.5 and summaries[0][1] == 30


@pytest.mark.slow
def test_camera_yields_frames_when_duration_is_shorter_than_probe(start_http_server, square_weights, monkeypatch):
    monkeypatch.setattr(url_probe, "BODY_PROBE_SECONDS", 1.2)
    write_noisy_video("cam.flv", 240)
    summary = run(
        square_weights,
        start_http_server(make_file_handler("endless", duration_seconds=8)) + "/cam.flv",
        imgsz=128,
        device="cpu",
        duration=1,
    )
    assert summary.frames > 0


@pytest.mark.slow
@pytest.mark.parametrize("framing", ["chunks", "closing"])
@pytest.mark.parametrize(("name", "seconds"), [("a.ts", 0), ("a.ts", 1.5), ("a.mp4", 0.6), ("a.mkv", 0.6)])
def test_video_without_content_length_drops_no_frames(start_http_server, framing, name, seconds):
    expected = read_frame_summaries(str(write_noisy_video(name)))
    assert (
        read_frame_summaries(
            f"{start_http_server(make_file_handler(framing, seconds))}/{name}", delay_seconds=0.03 if seconds > 1 else 0
        )
        == expected
    )


@pytest.mark.slow
def test_long_video_arriving_faster_than_real_time_drops_no_frames(start_http_server, monkeypatch):
    monkeypatch.setattr(feeds, "LIVE_PROBE_SECONDS", 0.8)
    expected = read_frame_summaries(str(write_noisy_video("a.ts", 600)))
    assert (
        read_frame_summaries(f"{start_http_server(make_file_handler('chunks', 2))}/a.ts", delay_seconds=0.003)
        == expected
    )


@pytest.mark.slow
def test_camera_without_content_length_reconnects(start_http_server):
    clips = [write_noisy_video(f"{seed}.ts", 20, seed=seed).read_bytes() for seed in range(3)]

    def write_next_clip(request):
        return clips and Path("cam").write_bytes(clips.pop())

    assert (
        len(
            read_frame_summaries(
                start_http_server(make_file_handler("closing", 0.7, is_allowed=write_next_clip)) + "/cam", duration=8
            )
        )
        > 20
        and not clips
    )


@pytest.mark.slow
@pytest.mark.parametrize("truncations", [[0.65], [0.65, 0.1, 0.1, 0.1, 0.1, 0.8]])
@pytest.mark.parametrize(("framing", "supports_ranges"), [("length", True), ("length", False), ("chunks", False)])
def test_recording_yields_each_frame_once_after_disconnects(start_http_server, truncations, framing, supports_ranges):
    expected = read_frame_summaries(str(write_noisy_video("a.ts")))
    url = start_http_server(
        make_file_handler(framing, truncations={"/a.ts": truncations}, supports_ranges=supports_ranges)
    )
    assert read_frame_summaries(write_streams_file(f"{url}/a.ts")) == expected
    assert (
        read_frame_summaries(
            start_http_server(
                make_file_handler(framing, truncations={"/a.ts": truncations[:1]}, supports_ranges=supports_ranges)
            )
            + "/a.ts"
        )
        == expected
    )


@pytest.mark.slow
def test_recording_without_progress_is_reported_as_truncated(start_http_server, square_weights):
    write_noisy_video("a.ts")
    url = start_http_server(make_file_handler(truncations={"/a.ts": [0.5] * 99})) + "/a.ts"
    summary = run(square_weights, write_streams_file(url), imgsz=128, device="cpu", save_json=True)
    assert "truncated" in summary.failed[url] and 15 < summary.frames < 35
    assert [record["frame"] for record in read_records() if "error" not in record] == list(range(summary.frames))
    assert len(read_video(*list_recordings("a"))[0]) == summary.frames


def test_download_fails_if_file_changes_between_connections(start_http_server):
    seeds = iter(range(9))
    url = start_http_server(
        make_file_handler(
            truncations={"/a.ts": [0.5]}, is_allowed=lambda request: write_noisy_video("a.ts", seed=next(seeds))
        )
    )
    assert "different content" in read_frame_summaries([f"{url}/a.ts", str(write_image("a.png"))])[1][3]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_mp4_with_trailing_index_plays_as_stream(start_http_server, supports_ranges):
    expected = read_frame_summaries(str(write_noisy_video("a.mp4")))
    assert (
        read_frame_summaries(
            write_streams_file(start_http_server(make_file_handler(supports_ranges=supports_ranges)) + "/a.mp4")
        )
        == expected
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"hls_segment_type": "fmp4"}, {"hls_flags": "single_file"}, {"hls_key_info_file": "key.info"}],
    ids=["plain", "fragments", "ranges", "encrypted"],
)
def test_hls_fetches_only_best_variant_at_original_frame_rate(start_http_server, options):
    Path("key.bin").write_bytes(b"a dummy key 1234"), Path("key.info").write_text("../key.bin\nkey.bin\n")
    write_playlist("low/v.m3u8", 64), write_playlist("high/v.m3u8", **options)
    variants = [
        ("low", "BANDWIDTH=1,RESOLUTION=64x64"),
        ("high", "BANDWIDTH=2,RESOLUTION=128x128"),
        ("x", "BANDWIDTH=3"),
    ]
    Path("all.m3u8").write_text(
        "#EXTM3U\n" + "".join(f"#EXT-X-STREAM-INF:{attributes}\r\n{name}/v.m3u8\r\n" for name, attributes in variants)
    )
    server = make_file_handler(
        supports_ranges=True, truncations={"/high/v2.ts": [0.5]}, redirects={"/go/now": "/all.m3u8"}
    )
    assert read_frame_summaries(start_http_server(server) + "/go/now") == read_frame_summaries("source.mp4")
    assert not any("low" in path for path in server.requests)


def test_hls_reports_missing_segment_and_rejects_file_urls(start_http_server):
    write_playlist("v.m3u8")
    Path("v1.ts").unlink()
    summaries = read_frame_summaries(start_http_server(make_file_handler()) + "/v.m3u8")
    assert 30 < len(summaries) < 60 and "lacks 1 segment" in summaries[-1][3]
    Path("v.m3u8").write_text(re.sub(r"v\d.ts", Path("v0.ts").absolute().as_uri(), Path("v.m3u8").read_text()))
    with pytest.raises(UsageError, match="only http"):
        read_frame_summaries(start_http_server(make_file_handler()) + "/v.m3u8")


@pytest.mark.slow
def test_yt_dlp_headers_and_chunk_size_are_used(start_http_server, monkeypatch):
    expected, sizes = read_frame_summaries(str(write_noisy_video("a.mp4"))), []
    Path("page.html").write_text('<html><title>Gate</title><video src="a.mp4"></video></html>')

    def is_allowed(request):
        if range_match := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            sizes.append(int(range_match[2]) + 1 - int(range_match[1]))
        return request.path == "/page.html" or (range_match and request.headers["Referer"] == f"{url}/page.html")

    url = start_http_server(make_file_handler(supports_ranges=True, is_allowed=is_allowed))
    find_video = feeds.find_embedded_video
    monkeypatch.setattr(feeds, "find_embedded_video", lambda page: find_video(page)._replace(chunk_size=50_000))
    assert read_frame_summaries(f"{url}/page.html") == expected and max(sizes) == 50_000


def test_digest_credentials_are_not_sent_to_redirect_target(start_http_server):
    def compute_md5(*parts):
        return hashlib.md5(":".join(parts).encode()).hexdigest()

    class Camera(SimpleHTTPRequestHandler):
        def do_GET(self):
            fields = dict(re.findall(r'(\w+)="?([^",]+)', self.headers.get("Authorization", "")))
            expected_response = compute_md5(
                compute_md5("me", "cam", "p@ss"),
                "n",
                fields.get("nc", ""),
                fields.get("cnonce", ""),
                "auth",
                compute_md5("GET", self.path),
            )
            self.send_response(302 if fields.get("response") == expected_response else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="cam"')
            self.send_header("WWW-Authenticate", 'Digest realm="cam", nonce="n", qop="auth"')
            self.send_header("Location", f"{target_url}/a.png")
            self.end_headers()

    write_image("a.png")
    target_url, camera_url = (
        start_http_server(make_file_handler(is_allowed=lambda request: "Authorization" not in request.headers)),
        start_http_server(Camera),
    )
    assert read_frame_summaries(camera_url.replace("//", "//me:p@ss@") + "/snap?channel=1")[0][3] is None
    with pytest.raises(UsageError, match="401"):
        read_frame_summaries(camera_url.replace("//", "//me:wrong@") + "/snap")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.posix
def test_signal_interrupts_stalled_download(start_http_server, model_arguments, signal_number):
    write_noisy_video("a.mp4"), write_image("a.png")
    Path("list.txt").write_text(f"a.png\n{start_http_server(server := make_file_handler('endless'))}/a.mp4")
    with subprocess.Popen(build_command(*model_arguments, "--source", "list.txt"), stdout=subprocess.PIPE) as process:
        wait_until(lambda: server.requests)
        process.send_signal(signal_number)
        assert process.wait(timeout=4) == 128 + signal_number


@pytest.mark.parametrize("is_listed", [False, True])
def test_duration_interrupts_download(start_http_server, square_weights, is_listed):
    write_noisy_video("a.mp4")
    url = start_http_server(make_file_handler(duration_seconds=60)) + "/a.mp4"
    Path("list.txt").write_text(f"{write_image('a.png')}\n{url}")
    start_time = time.monotonic()
    summary = run(square_weights, "list.txt" if is_listed else url, imgsz=128, device="cpu", duration=1)
    assert time.monotonic() - start_time < 15 and (summary.frames, summary.failed, summary.complete) == (
        is_listed,
        {},
        False,
    )
