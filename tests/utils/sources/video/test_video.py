"""Decoding and encoding of video files."""

import gc
import os
import signal
import struct
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from detect import Detector
from tests.helpers import (
    ONE_SQUARE,
    ROOT,
    TESTDATA,
    TWO_SQUARES,
    build_command,
    make_scene,
    mark_slow,
    read_output_files,
    read_records,
    read_video,
    wait_until,
    write_video,
)
from utils.sinks.video_encoder import VideoEncoder
from utils.sources.frame import InputItem, VideoStreamInfo
from utils.sources.reader import apply_stride
from utils.sources.video import decoder

OUTPUT_PATH = "runs/detect/exp/clip.mp4"


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx264"),
        ("mkv", "libx264"),
        ("ts", "libx264"),
        ("m4v", "libx264"),
        ("avi", "mpeg4"),
    ]
    + [
        ("webm", "libvpx-vp9"),
        ("wmv", "wmv2"),
        ("asf", "wmv2"),
        ("mpg", "mpeg2video"),
        ("mpeg", "mpeg1video"),
        ("gif", "gif"),
    ],
)
def test_every_container_is_read_to_its_end(run_detect_cli, suffix, codec):
    write_video(
        f"clip.{suffix}",
        [TWO_SQUARES, make_scene(), ONE_SQUARE] * 5,
        codec=codec,
        pixel_format="rgb8" if codec == "gif" else "yuv420p",
    )
    process = run_detect_cli("--source", f"clip.{suffix}", "--save-txt", "--save-json")
    assert [(record["frame"], len(record["detections"])) for record in read_records()] == list(enumerate([2, 0, 1] * 5))
    assert (
        "labels/clip_1.txt" in read_output_files()
        and "labels/clip_15.txt" in read_output_files()
        and "video 1/1 (15/" in process.stdout
    )
    frames, _, duration = read_video(OUTPUT_PATH)
    assert len(frames) == 15 and duration == pytest.approx(0.5, abs=0.04)
    with av.open(OUTPUT_PATH) as container:
        codec_context = container.streams[0].codec_context
        assert (codec_context.name, codec_context.format.name) == ("h264", "yuv420p")


def test_tags_need_not_be_utf8(run_detect_cli):
    path = write_video("clip.mp4", [ONE_SQUARE] * 3, audio="aac")
    path.write_bytes(path.read_bytes().replace(b"Handler", b"Hand\xe9\xff\xfe"))
    assert b"Hand\xe9" in path.read_bytes()
    run_detect_cli("--source", path)
    assert len(read_video(OUTPUT_PATH)[0]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted((TESTDATA / "videos").glob("*")) or [None], ids=lambda path: path and path.name)
def test_real_video_frames_match_opencv(testdata, square_weights, path):
    capture = cv2.VideoCapture(str(path))
    for result in Detector(square_weights, imgsz=32, device="cpu").stream(path):
        assert result.error is None and np.abs(cv2.absdiff(result.image, capture.read()[1])).max() <= 3
    assert not capture.read()[0]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_is_applied_once(run_detect_cli, degrees):
    expected = make_scene((4, 4, (0, 0, 255)), size=(64, 128))
    write_video("clip.mp4", [np.rot90(expected, -degrees // 90).copy()] * 5, rotation=degrees)
    run_detect_cli("--source", "clip.mp4", "--save-json", "--conf", 1)
    assert np.abs(read_video(OUTPUT_PATH)[0][0].astype(int) - expected).mean() < 8
    with av.open(OUTPUT_PATH) as container:
        assert next(container.decode(video=0)).rotation == 0


def test_variable_frame_timestamps_are_preserved(run_detect_cli):
    times = [0, 0.04, 0.08, 0.5, 0.54]
    run_detect_cli("--source", write_video("clip.mp4", [ONE_SQUARE] * 5, times), "--save-json")
    assert [record["time"] for record in read_records()] == pytest.approx(times) and read_video(OUTPUT_PATH)[
        1
    ] == pytest.approx(times)


@pytest.mark.parametrize("stride", [3, 7, 50])
def test_stride_preserves_duration(run_detect_cli, stride):
    Path("in").mkdir()
    for name in ("clip", "other"):
        write_video(f"in/{name}.mp4", [ONE_SQUARE] * 30)
    run_detect_cli("--source", "in", "--vid-stride", stride, "--save-json", "--save-txt")
    expected_indices = list(range(stride - 1, 30, stride)) or [29]
    assert [
        record["frame"] for record in read_records()
    ] == expected_indices * 2 and f"labels/other_{len(expected_indices)}.txt" in read_output_files()
    frames, times, duration = read_video(OUTPUT_PATH)
    assert duration == pytest.approx(1, abs=0.002) and times[1:] == pytest.approx(
        [n / 30 for n in expected_indices[1:]]
    )


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("mp4", "aac"), ("mkv", "libopus"), ("avi", "pcm_s16le"), ("ts", "mp2"), ("ts", "aac"), ("mkv", "libmp3lame")],
)
def test_audio_stays_synchronized(run_detect_cli, suffix, codec):
    run_detect_cli("--source", write_video(f"clip.{suffix}", [ONE_SQUARE] * 30, audio=codec, bf="0"), "--vid-stride", 2)
    with av.open(OUTPUT_PATH) as container:
        audio_frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in audio_frames])
    assert (
        len(samples) / 48_000 == pytest.approx(1, abs=0.08)
        and abs(audio_frames[0].time - read_video(OUTPUT_PATH)[1][0]) < 0.05
    )
    assert np.abs(np.fft.rfft(samples, 48_000)).argmax() == pytest.approx(440, abs=1)


@pytest.mark.parametrize(("matrix", "full_range"), [(1, False), (6, False), (2, False), (1, True)])
def test_output_colors_match_source(run_detect_cli, matrix, full_range):
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=64)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full_range
        planes = np.repeat(np.array([120] * 4 + [90, 170], np.uint8), 16 * 64).reshape(96, 64)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    run_detect_cli("--source", "clip.mp4", "--conf", 1)
    assert np.abs(read_video(OUTPUT_PATH)[0][0].astype(int) - read_video("clip.mp4")[0][0]).max() <= 3


@pytest.mark.linux
@pytest.mark.parametrize("threads", [2, 12])
def test_closed_encoder_leaves_no_threads(threads):
    """A forked child that garbage-collected the encoder would deadlock joining threads that it does not have."""
    gc.disable()
    try:
        initial_threads = set(os.listdir("/proc/self/task"))
        encoder = VideoEncoder("saved.mp4", TWO_SQUARES, VideoStreamInfo(Fraction(30)), Fraction(30), False, threads)
        for index in range(20):
            encoder.add_frame(TWO_SQUARES, index / 30, (index + 1) / 30)
        assert set(os.listdir("/proc/self/task")) - initial_threads
        encoder.close(is_complete=True)
        del encoder
        wait_until(lambda: set(os.listdir("/proc/self/task")) <= initial_threads, timeout_seconds=10)
    finally:
        gc.enable()


def test_output_is_independent_of_thread_count(run_detect_cli):
    texture = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (1400, 128, 3), np.uint8), (0, 0), 3)
    frames = [cv2.normalize(texture[n * n :][:480], None, 0, 255, cv2.NORM_MINMAX) for n in range(30)]
    for threads in (1, 2, 12):
        encoder = VideoEncoder(f"{threads}.mp4", frames[0], VideoStreamInfo(Fraction(30)), Fraction(30), False, threads)
        for index, frame in enumerate(frames):
            encoder.add_frame(frame, index / 30, (index + 1) / 30)
        encoder.close(is_complete=True)
    assert Path("1.mp4").read_bytes() == Path("2.mp4").read_bytes() == Path("12.mp4").read_bytes()
    run_detect_cli("--source", "1.mp4")
    run_detect_cli("--source", "1.mp4", "--threads", 1, "--name", "capped")
    assert Path("runs/detect/exp/1.mp4").read_bytes() == Path("runs/detect/capped/1.mp4").read_bytes()


def test_odd_dimensions_are_padded(run_detect_cli):
    run_detect_cli(
        "--source", write_video("clip.mkv", [make_scene(size=(33, 65))] * 4, pixel_format="yuv444p"), "--save-json"
    )
    assert [frame.shape for frame in read_video(OUTPUT_PATH)[0]] == [(34, 66, 3)] * 4 and read_records()[0][
        "width"
    ] == 65


def test_concatenated_recordings_of_different_sizes(run_detect_cli):
    parts = [
        write_video(f"{n}.ts", [make_scene(size=size)] * 30, audio="aac")
        for n, size in enumerate([(64, 64), (96, 128)])
    ]
    Path("clip.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    process = run_detect_cli("--source", "clip.ts", "--save-json")
    assert [record["width"] for record in read_records()] == [64] * 30 + [128] * 30 and not process.stderr
    frames, times, duration = read_video(OUTPUT_PATH)
    assert len(frames) == 60 and duration == pytest.approx(2, abs=0.15)


def decode_video(path):
    frames = list(apply_stride(decoder.read_video(InputItem(str(path), "video"), str(path), 1, 1), 1))
    return frames, [frame.load(lambda size: None)[0] for frame in frames]


def make_panning_frames(count, step, size=(96, 128)):
    """Return frames of a gray texture that moves `step` pixels per frame."""
    noise = np.random.default_rng(0).integers(0, 256, (size[0], size[1] + count * step), np.uint8)
    texture = cv2.normalize(cv2.GaussianBlur(noise, (0, 0), 2), None, 0, 255, cv2.NORM_MINMAX)
    return [cv2.cvtColor(texture[:, n * step :][:, : size[1]], cv2.COLOR_GRAY2BGR) for n in range(count)]


def write_interlaced(path, fields):
    """Take each frame's even rows from one image of `fields` and its odd rows from the next."""
    frames = [top.copy() for top in fields[::2]]
    for frame, bottom in zip(frames, fields[1::2], strict=True):
        frame[1::2] = bottom[1::2]
    return write_video(path, frames, flags="+ildct", crf="4")


def test_deinterlacing_removes_combing_and_preserves_timestamps():
    parts = [make_panning_frames(20, 6), make_panning_frames(20, 6, (64, 96))]
    Path("clip.ts").write_bytes(b"".join(write_interlaced("part.ts", part).read_bytes() for part in parts))
    frames, images = decode_video("clip.ts")
    assert [frame.time for frame in frames] == pytest.approx([n / 30 for n in range(20)], abs=0.001)
    for image, combed, fields in zip(images, read_video("clip.ts")[0], np.split(np.arange(40), 20), strict=True):
        originals = [(parts[0] + parts[1])[n] for n in fields]
        error, combed_error = (
            min(cv2.absdiff(frame, original).mean() for original in originals) for frame in (image, combed)
        )
        assert error < combed_error / 2


@pytest.mark.parametrize("step", [0, 6])
def test_progressive_video_flagged_as_interlaced_keeps_its_pixels(step):
    path = write_video("clip.ts", make_panning_frames(10, step), flags="+ildct", crf="4")
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).interlaced_frame
    for image, expected in list(zip(decode_video(path)[1], read_video(path)[0], strict=True))[1:-1]:
        assert cv2.absdiff(image, expected).mean() < 0.5


def test_people_are_detected_in_real_interlaced_video(testdata, yolov5n):
    results = Detector(yolov5n, classes=[0], device="cpu").stream(testdata / "faults/interlaced.mts")
    assert sum(len(result.detections) for result in results) > 105  # 81 without deinterlacing


def encode_hlg(light):
    """Return the BT.2100 HLG signal for display `light`, given as a fraction of 1,000 nits."""
    scene_light = light * (light @ [0.2627, 0.678, 0.0593])[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene_light - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene_light <= 1 / 12, np.sqrt(3 * scene_light), bright)


def encode_pq(light):
    power = (light / 10) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


@pytest.mark.parametrize(("transfer", "curve"), [(18, encode_hlg), mark_slow(16, encode_pq)])
def test_hdr_is_converted_to_sdr_for_inference_and_output(transfer, curve):
    expected = cv2.resize(cv2.imread(str(ROOT / "data/images/coffee.jpg")), (192, 128), interpolation=cv2.INTER_AREA)
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
    light = (expected[..., ::-1].clip(1) / 255) ** 2.4 @ to_bt2020.T * 0.203  # white is 203 nits, by BT.2408
    frame = av.VideoFrame.from_ndarray((curve(light) * 65535).astype(np.uint16), "rgb48le")
    frame.colorspace = 9
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, {"crf": "1"}, width=192, height=128, pix_fmt="yuv420p10le")
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc = 9, 9, transfer
        container.mux([*stream.encode(frame.reformat(format="yuv420p10le", dst_color_range=1)), *stream.encode(None)])
    (frame,), (image,) = decode_video("clip.mp4")
    assert cv2.absdiff(image, expected).mean() < 7 < 14 < cv2.absdiff(read_video("clip.mp4")[0][0], expected).mean()

    encoder = VideoEncoder("saved.mp4", image, frame.stream_info, frame.stream_info.frame_rate, False, 1)
    encoder.add_frame(image, *frame.display_interval)
    encoder.close(is_complete=True)
    with av.open("saved.mp4") as container:
        saved = next(container.decode(video=0))
    assert (saved.colorspace, saved.color_primaries, saved.color_trc) == (1, 1, 1)
    assert cv2.absdiff(saved.to_ndarray(format="bgr24"), image).mean() < 5


@pytest.mark.parametrize(("rotation", "aspect"), [(0, 2), (90, Fraction(1, 2)), (180, 2)])
def test_pixel_aspect_follows_rotation(rotation, aspect):
    path = write_video("clip.mp4", [ONE_SQUARE] * 2, rotation=rotation, **{"x264-params": "sar=2/1"})
    assert decode_video(path)[0][0].stream_info.pixel_aspect == aspect


@pytest.mark.parametrize(("suffix", "codec"), [("h264", "libx264"), ("hevc", "libx265"), ("m2v", "mpeg2video")])
def test_raw_stream_has_constant_frame_rate_and_unknown_length(suffix, codec):
    frames, _ = decode_video(write_video(f"clip.{suffix}", [ONE_SQUARE, TWO_SQUARES] * 5, codec=codec))
    assert len(frames) == 10 and frames[0].stream_info.frame_count == 0
    assert np.diff([frame.time for frame in frames[1:]]) == pytest.approx(1 / 30, abs=0.001)


def write_dav(path, count):
    """Write a Dahua recorder file at 30 FPS with a tone. Its timestamps jitter, as those of a real clock do."""
    jitter = iter(np.random.default_rng(0).integers(0, 20, 2 * count).tolist())

    def pack_chunk(chunk_type, index, extension_bytes, data):
        size, milliseconds = 32 + len(extension_bytes) + len(data), index * 1000 // 30 + next(jitter)
        date = (24 << 26 | 1 << 22 | 1 << 17) + milliseconds // 1000
        header = struct.pack("<4sB3xIIIHBx", b"DHAV", chunk_type, index, size, date, milliseconds, len(extension_bytes))
        return header + bytes(extension_bytes) + data + struct.pack("<4sI", b"dhav", size)

    tone = (np.sin(np.arange(1600 * count) * 2 * np.pi * 440 / 48_000) * 9000).astype("<i2").reshape(count, -1)
    with av.open(str(write_video("raw.h264", [ONE_SQUARE] * count, bf="0"))) as raw, open(path, "wb") as file:
        for index, packet in enumerate(frame for frame in raw.demux() if frame.size):
            chunk_type = 0xFD if packet.is_keyframe else 0xFC
            file.write(pack_chunk(chunk_type, index, [0x80, 0, 16, 16, 0x81, 0, 8, 30], bytes(packet)))
            file.write(pack_chunk(0xF0, index, [0x83, 1, 0x10, 9], tone[index].tobytes()))
    return path


@pytest.mark.parametrize("suffix", ["dav", "vob", "mxf"])
def test_recorder_files_are_saved_completely_with_audio(run_detect_cli, suffix):
    if suffix == "dav":
        write_dav("clip.dav", 60)
    else:
        write_video(
            f"clip.{suffix}", [ONE_SQUARE] * 60, codec="mpeg2video", audio="ac3" if suffix == "vob" else "pcm_s16le"
        )
    run_detect_cli("--source", f"clip.{suffix}")
    frames, _, duration = read_video(OUTPUT_PATH)
    with av.open(OUTPUT_PATH) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert len(frames) == 60 and [duration, len(samples) / 48_000] == pytest.approx([2, 2], abs=0.08)
    assert np.abs(np.fft.rfft(samples, 48_000)).argmax() == pytest.approx(440, abs=1)


def write_noise_video(path):
    noise = np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8)
    return write_video(path, noise, g="10", bf="0")


def test_corrupt_packet_is_skipped_and_reported(run_detect_cli):
    with av.open(str(path := write_noise_video("clip.mp4"))) as container:
        packet = list(container.demux())[25]
        start, size = packet.pos, packet.size
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * size + data[start + size :])
    process = run_detect_cli("--source", path, "--save-json", expected_status=1)
    assert len(read_records()) >= 58 and read_records()[-1]["time"] == pytest.approx(59 / 30)
    assert "corrupt packet" in process.stderr and process.stderr.count("\n") == 1


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_truncated_video_is_reported(run_detect_cli, suffix):
    path = write_noise_video(f"clip.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "is truncated" in run_detect_cli("--source", path, expected_status=1).stderr
    assert len(read_video(OUTPUT_PATH)[0]) > 20


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", None)])
@pytest.mark.posix
def test_stop_signal_finalizes_all_outputs(model_arguments, signal_number):
    write_video("clip.mp4", [make_scene((4, 4, (0, 0, 255)), size=(64, 64))] * 5000, preset="ultrafast")
    arguments = build_command(*model_arguments, "--source", "clip.mp4", "--save-json", "--save-txt", "--save-coco")
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        wait_until(Path("runs/detect/exp/labels/clip_50.txt").exists)
        process.send_signal(signal_number)
        assert not process.communicate(timeout=20)[1]
    if signal_number == signal.SIGKILL:
        assert not Path(OUTPUT_PATH).exists()
    else:
        assert process.returncode == 128 + signal_number and "coco.json" in read_output_files()
        assert (
            len(read_video(OUTPUT_PATH)[0])
            == len(read_records())
            == len(list(Path("runs/detect/exp/labels").iterdir()))
            < 5000
        )
