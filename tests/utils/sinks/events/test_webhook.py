import json
import logging
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

import detect as lookonce
from tests.helpers import read_output_files
from tests.scenes import RUN_DIRECTORY, make_moving_frames, make_static_frames, read_events, write_scene_video
from utils.sinks.events import webhook

SECRET = "hunter2"  # too short for redaction to take for a key


def make_receiver(get_status=lambda count: 200):
    class Receiver(BaseHTTPRequestHandler):
        attempts, accepted = [], []

        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json" and self.path == f"/hook/{SECRET}"
            Receiver.attempts.append(message := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if (status := get_status(len(Receiver.attempts))) == 200:
                Receiver.accepted.append(message)
            self.send_response(status)
            self.end_headers()

    return Receiver


@pytest.fixture
def run(square_weights, caplog, monkeypatch):
    monkeypatch.setattr(webhook, "WEBHOOK_RETRY_DELAYS_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(webhook, "SHUTDOWN_RETRY_SECONDS", 0.01)
    caplog.set_level(logging.INFO)
    yield partial(
        lookonce.run,
        square_weights,
        write_scene_video(make_moving_frames(1) + make_static_frames(4) + make_moving_frames(1)),
        imgsz=128,
        device="cpu",
        nosave=True,
    )
    assert SECRET not in "".join(log_record.getMessage() for log_record in caplog.get_records("call"))
    assert not any(SECRET.encode() in path.read_bytes() for path in Path().glob("runs/**/*") if path.is_file())


def test_messages_arrive_in_order_after_retries(run, start_http_server):
    flaky = make_receiver(lambda count: 200 if count % 3 == 0 else 503)
    Path("hook.txt").write_text(f"\ufeff{start_http_server(flaky)}/hook/{SECRET}\r\n")
    run(webhook="hook.txt", save_events=True)
    assert [(message["type"], message["start"], message["end"]) for message in flaky.accepted[::2]] == [
        ("start", 0, None),
        ("start", 5, None),
    ]
    assert flaky.accepted[1::2] == [{"type": "end", **event} for event in read_events()]


def test_webhook_without_save_events_writes_and_removes_no_clips(run, start_http_server):
    run(save_events=True)
    before, accepting_receiver = read_output_files(RUN_DIRECTORY / "events"), make_receiver()
    run(webhook=f"{start_http_server(accepting_receiver)}/hook/{SECRET}", exist_ok=True)
    assert len(accepting_receiver.accepted) == 4 and "clip" not in accepting_receiver.accepted[1]
    assert read_output_files(RUN_DIRECTORY / "events") == before and len(read_events()) == 2


def test_client_error_is_not_retried(run, start_http_server, caplog):
    rejecting_receiver = make_receiver(lambda count: 404)
    assert run(webhook=f"{start_http_server(rejecting_receiver)}/hook/{SECRET}").exit_status == 1
    assert len(rejecting_receiver.attempts) == 4 and caplog.text.count("the webhook failed") == 1
    assert "did not accept 4 of 4 messages: the server answered 404" in caplog.text


def test_outage_that_outlasts_run_loses_no_message(run, start_http_server, caplog, monkeypatch):
    monkeypatch.setattr(webhook, "SHUTDOWN_TIMEOUT_SECONDS", 0.05)
    restarting = make_receiver(lambda count: 503 if count < 40 else 200)
    run(webhook=f"{start_http_server(restarting)}/hook/{SECRET}")
    assert [message["type"] for message in restarting.accepted] == [
        "start",
        "end",
    ] * 2 and "did not accept" not in caplog.text


def test_run_ends_after_drain_timeout(run, start_http_server, caplog, monkeypatch):
    monkeypatch.setattr(webhook, "DRAIN_TIMEOUT_SECONDS", 1)
    run(webhook=f"{start_http_server(make_receiver(lambda count: 500))}/hook/{SECRET}")
    assert "did not accept 4 of 4 messages: the server answered 500" in caplog.text


def test_shutdown_waits_for_slow_receiver(start_http_server, monkeypatch):
    monkeypatch.setattr(webhook, "DRAIN_TIMEOUT_SECONDS", 1)
    slow = make_receiver(lambda count: time.sleep(0.1) or 200)
    hook = webhook.WebhookClient(f"{start_http_server(slow)}/hook/{SECRET}", None)
    hook.post_events([{"end": None}] * 13)
    hook.close()
    assert len(slow.accepted) == 13


def test_unresponsive_receiver_does_not_block_and_queue_is_bounded(start_http_server, monkeypatch, caplog):
    monkeypatch.setattr(webhook, "SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    released = threading.Event()
    hook = webhook.WebhookClient(
        f"{start_http_server(make_receiver(lambda count: released.wait(30) and 200))}/hook/{SECRET}", None
    )
    start_time = time.monotonic()
    hook.post_events([{"end": None}] * 3000)
    hook.close(is_interrupted=lambda: True)
    assert (
        time.monotonic() - start_time < webhook.WEBHOOK_TIMEOUT_SECONDS
        and len(hook._queue) <= webhook.MAX_QUEUED_MESSAGES
    )
    assert "did not accept 3000 of 3000" in caplog.text
    released.set()


@pytest.mark.parametrize(
    "invalid_url", ["example.org/{}", "ftp://a/{}", "http:///{}", "http://a:port/{}", "http://[{}", "\0{}"]
)
def test_invalid_url_is_rejected_without_being_logged(run, invalid_url):
    with pytest.raises(lookonce.UsageError, match="--webhook takes") as error_info:
        run(webhook=invalid_url.format(SECRET))
    assert SECRET not in str(error_info.value) and error_info.value.__context__ is None and not Path("runs").exists()
