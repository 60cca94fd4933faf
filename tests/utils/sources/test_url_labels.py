"""URLs that differ only in a redacted part are different inputs."""

import json
import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests.helpers import ONE_SQUARE, ROOT, TWO_SQUARES, read_records, write_image
from utils.core.errors import UsageError
from utils.sources.frame import InputItem
from utils.sources.url_labels import URL_LABELS_FILENAME, UrlLabels


@pytest.fixture
def urls(start_http_server):
    """Five URLs. The image at an even index has one object, and at an odd index two."""

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return f"{int(path[-1]) % 2}.png"

    write_image("0.png", ONE_SQUARE), write_image("1.png", TWO_SQUARES)
    origin = start_http_server(Handler)
    return [f"{origin}/image?id=hunter{index}" for index in range(5)]


def count_detections(directory="runs/detect/exp"):
    return [len(record["detections"]) for record in read_records(directory)]


def assign_labels(registry, *identifiers):
    inputs = [
        InputItem("http://host/a?id=***", "image", address=f"http://host/a?id={identifier}")
        for identifier in identifiers
    ]
    registry.assign_labels(inputs)
    return [item.label.removeprefix("http://host/a?id=***") for item in inputs]


def test_piped_urls_keep_their_own_results(run_detect_cli, urls):
    flags = "--source", "-", "--save-json", "--save-txt", "--resume"
    run_detect_cli(*flags, input="\n".join(urls[:4]))
    assert "Resumed: 1 input" in run_detect_cli(*flags, input=f"{urls[4]}\n{urls[1]}").stdout
    assert count_detections() == [1, 2, 1, 2, 1] and len(list(Path("runs/detect/exp/labels").iterdir())) == 5
    assert not any(b"hunter" in path.read_bytes() for path in Path("runs").rglob("*") if path.is_file())


def test_edited_list_is_resumed_and_replayed_by_url(run_detect_cli, urls):
    flags = "--source", "list.txt", "--save-json", "--save-candidates", "--resume"
    Path("list.txt").write_text(urls[0])
    run_detect_cli(*flags)
    Path("list.txt").write_text(f"{urls[1]}\n{urls[0]}")
    assert "Resumed: 1 input" in run_detect_cli(*flags).stdout
    assert {record["source"].endswith("(2)"): len(record["detections"]) for record in read_records()} == {
        False: 1,
        True: 2,
    }
    run_detect_cli("--replay", "runs/detect/exp", "--source", "list.txt", "--save-json", "--name", "replay")
    assert count_detections("runs/detect/replay") == [2, 1]


def test_image_sequence_with_a_replaced_url_is_processed_again(run_detect_cli, urls):
    flags = "--source", "list.txt", "--fps", 5, "--save-json", "--save-candidates", "--resume"
    for second_url in urls[1:3]:
        Path("list.txt").write_text(f"{urls[0]}\n{second_url}")
        run_detect_cli(*flags)
    assert count_detections() == [1, 1] and "Resumed: 1 input" in run_detect_cli(*flags).stdout
    run_detect_cli("--replay", "runs/detect/exp", "--nosave", "--save-json", "--name", "replay")
    assert count_detections("runs/detect/replay") == [1, 1]


def test_directory_without_digests_keeps_its_results(run_detect_cli, urls):
    flags = "--source", "-", "--save-json", "--resume"
    run_detect_cli(*flags, input=urls[0])
    Path("runs/detect/exp", URL_LABELS_FILENAME).unlink()
    run_detect_cli(*flags, input=urls[1])
    assert count_detections() == [1, 2]


def test_concurrent_runs_agree_after_a_truncated_line():
    first, second = UrlLabels(Path()), UrlLabels(Path())
    assert assign_labels(first, "a") == [""]
    with open(URL_LABELS_FILENAME, "a") as file:
        file.write('{"digest": "12')
    assert assign_labels(second, "b", "a") == [" (2)", ""]
    assert assign_labels(first, "c", "b") == [" (3)", " (2)"]


def test_stored_format():
    shutil.copy(ROOT / "tests/formats/urls-1.jsonl", URL_LABELS_FILENAME)
    assert assign_labels(UrlLabels(Path()), "new", "b", "a") == [" (3)", " (2)", ""]
    Path(URL_LABELS_FILENAME).write_text(json.dumps({"format": 2}) + "\n")
    with pytest.raises(UsageError, match="expected format 1, got 2"):
        assign_labels(UrlLabels(Path()), "a")
