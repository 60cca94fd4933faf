"""`--start` and `--end`: seeking gives the frames, indices and times of a full decode."""

import itertools
import random
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest

from detect import Detector
from tests.helpers import RED, assert_usage_error, make_scene, read_records, read_video, write_image, write_video
from utils.concurrency.cpu_limits import CpuLimiter
from utils.concurrency.ordered_map import skip_reservation
from utils.config.converters import parse_timestamp
from utils.config.options import Options
from utils.sources.frame import InputItem
from utils.sources.reader import FrameReader
from utils.sources.video.decoder import VideoDecoder

FRAME_COUNT = 120
IMAGES = [make_scene((index % 96, 36, RED)) for index in range(FRAME_COUNT)]
CLOSED_GOP = {"x264-params": "keyint=10:scenecut=0"}
OPEN_GOP = {"x264-params": "keyint=10:scenecut=0:open-gop=1:b-adapt=0"}
VARIABLE_TIMES = list(itertools.accumulate(random.Random(0).choices([0.02, 0.033, 0.05], k=FRAME_COUNT)))


def read_frames(path, **options):
    """Return the index, number, time, error and pixels of each frame."""
    with FrameReader(Options(**options), CpuLimiter(1)) as reader:
        reader.add_inputs([InputItem(str(path), "video")], is_last=True)
        return [
            (
                frame.index,
                frame.number,
                round(frame.time, 9),
                frame.error_message,
                frame.load and frame.load(skip_reservation)[0].tobytes(),
            )
            for frame in reader
        ]


def assert_ranges_match_full_decode(path, stride=1):
    all_frames = read_frames(path, vid_stride=stride)
    for first in (0, 1, *random.Random(1).sample(range(len(all_frames) - 6), 8), len(all_frames) - 6):
        start, end = all_frames[first][2], all_frames[first + 5][2]
        actual = read_frames(path, start=start, end=end, vid_stride=stride)
        assert [frame[:3] for frame in actual] == [frame[:3] for frame in all_frames[first : first + 5]]
        assert [frame[3:] for frame in actual] == [(None, frame[4]) for frame in all_frames[first : first + 5]]


@pytest.mark.parametrize(
    ("filename", "encoder_options"),
    [
        ("closed.mp4", CLOSED_GOP | {"audio": "aac"}),
        ("open.mp4", OPEN_GOP),
        ("variable.mp4", CLOSED_GOP | {"times": VARIABLE_TIMES}),
        ("fragmented.mp4", CLOSED_GOP | {"movflags": "frag_keyframe+empty_moov"}),
        ("refresh.mp4", {"x264-params": "keyint=10:intra-refresh=1"}),
        ("variable.mkv", OPEN_GOP | {"times": VARIABLE_TIMES}),
        ("open.ts", OPEN_GOP),
        ("mpeg2.ts", {"codec": "mpeg2video", "g": "9", "bf": "2"}),
        ("mpeg4.avi", {"codec": "mpeg4", "g": "9"}),
    ],
)
def test_seeking_gives_the_same_frames_and_skips_decoding(filename, encoder_options):
    path = write_video(filename, IMAGES, **encoder_options)
    assert_ranges_match_full_decode(path)
    with mock.patch.object(
        VideoDecoder, "_decode_packet", autospec=True, side_effect=VideoDecoder._decode_packet
    ) as decode_packet:
        frame_count = len(read_frames(path, start=3.5))
    assert frame_count < decode_packet.call_count < frame_count + 45


@pytest.mark.parametrize("filename", ["raw.h264", "b_frames.avi"])
def test_streams_without_reliable_timestamps_keep_their_indices(filename):
    assert_ranges_match_full_decode(write_video(filename, IMAGES, **CLOSED_GOP))


def test_truncated_and_concatenated_recordings_keep_their_indices():
    data = write_video("part.ts", IMAGES[:60], **CLOSED_GOP).read_bytes()
    header_size = 3 * 188
    Path("joined.ts").write_bytes(data + data)
    Path("truncated.ts").write_bytes(data[:header_size] + data[188 * 14 :])
    assert_ranges_match_full_decode("joined.ts")
    assert len(read_frames("truncated.ts")) < 60
    assert_ranges_match_full_decode("truncated.ts")


def test_stride_counts_from_the_start_of_the_file():
    assert_ranges_match_full_decode(write_video("v.mp4", IMAGES, **CLOSED_GOP), stride=7)


@pytest.mark.parametrize(
    ("text", "expected"), [("90", 90), (1.5, 1.5), ("1:30", 90), ("90:00", 5400), ("1:02:03.5", 3723.5), ("0", 0)]
)
def test_timestamp_formats(text, expected):
    assert parse_timestamp(text) == expected


@pytest.mark.parametrize("text", ["-1", "1:60", "1:75:00", "1:2:3:4", "nan", "", "1:5"])
def test_invalid_timestamps_are_rejected(text):
    with pytest.raises(ValueError, match="expected seconds or H:MM:SS"):
        parse_timestamp(text)


def test_empty_ranges_are_reported(run_detect_cli, model_arguments):
    write_video("v.mp4", IMAGES[:30])
    assert "--end: expected a time after" in assert_usage_error(*model_arguments, "--start", 2, "--end", "0:02")
    stderr = run_detect_cli("--source", "v.mp4", "--start", 5, expected_status=1).stderr
    assert "v.mp4: video has no frames from --start 5: the video ends at 1s" in stderr


def test_labels_and_tables_keep_source_numbers(run_detect_cli):
    write_video("v.mp4", IMAGES, **CLOSED_GOP)
    run_detect_cli("--source", "v.mp4", "--start", "0:02", "--end", 2.5, "--save-json", "--save-empty", "--nosave")
    assert [(record["frame"], record["time"]) for record in read_records()] == [
        (n, round(n / 30, 6)) for n in range(60, 75)
    ]
    assert {path.name for path in Path("runs/detect/exp/labels").iterdir()} == {f"v_{n}.txt" for n in range(61, 76)}


@pytest.mark.parametrize(("source", "extra"), [("v.mp4", ["--nosave"]), ("v.mp4", []), ("frames", ["--fps", 30])])
def test_replay_narrows_the_saved_range(run_detect_cli, source, extra):
    write_video("v.mp4", IMAGES[:30])
    for index, image in enumerate(IMAGES[:30]):
        write_image(f"frames/{index}.png", image)
    common = ["--source", source, "--save-json", *extra]
    run_detect_cli(*common, "--start", 0.2, "--save-candidates", "--name", "saved")
    run_detect_cli(*common, "--replay", "runs/detect/saved", "--name", "inherited")
    run_detect_cli(*common, "--replay", "runs/detect/saved", "--start", 0.5, "--end", 0.7, "--name", "narrowed")
    expected = read_records("runs/detect/saved")
    assert read_records("runs/detect/inherited") == expected and len(expected) == 24
    assert read_records("runs/detect/narrowed") == expected[9:15]
    stderr = run_detect_cli("--replay", "runs/detect/saved", "--start", 0, expected_status=2).stderr
    assert "--start 0 is before the 0.2" in stderr


def test_detector_stream_takes_a_range(square_weights):
    detector = Detector(square_weights, imgsz=128, device="cpu")
    for source in (write_video("v.mp4", IMAGES[:30]), IMAGES[:30]):
        assert [result.frame for result in detector.stream(source, start=0.5, end="0:00.6")] == [15, 16, 17]


@pytest.mark.parametrize("audio", ["aac", "pcm_s16le"])
def test_saved_video_and_its_audio_cover_only_the_range(run_detect_cli, audio):
    write_video("v.mov", IMAGES, audio=audio, **CLOSED_GOP)
    run_detect_cli("--source", "v.mov", "--start", 2, "--end", 3)
    _, times, duration = read_video("runs/detect/exp/v.mp4")
    assert times == pytest.approx(np.arange(30) / 30, abs=1e-4) and duration == pytest.approx(1, abs=0.06)
    with av.open("runs/detect/exp/v.mp4") as container:
        assert sum(frame.samples for frame in container.decode(audio=0)) / 48_000 == pytest.approx(1, abs=0.06)
