"""Overload, slow clients and shutdown. The server runs in this process, where a test can block its model."""

import json
import signal
import socket
import threading
from contextlib import closing
from functools import partial

import pytest

from detect import load_model
from tests.helpers import wait_until
from tests.utils.serving.helpers import TIMEOUT_SECONDS, TWO_SQUARES_PNG, ServerClient, start_server
from utils.concurrency.scheduler import start_daemon_thread
from utils.concurrency.task_queue import QueueFullError
from utils.config.options import Options
from utils.engine.engine import Engine
from utils.server.access import AccessControl, create_listener
from utils.serving import app, limits, service
from utils.serving.limits import ApiError, QueueLimit, SharedMemoryBudget

QUEUE_CAPACITY = 6


class BlockableServer(ServerClient):
    def __init__(self, weights, **options):
        options = Options(weights, imgsz=128, device="cpu", threads=1, serve=0, **options)
        model = load_model(options)
        self.model_gate, self.pass_count, open_sessions = threading.Event(), 0, model.open_sessions
        self.model_gate.set()
        model.open_sessions = lambda count: [partial(self._run_session, session) for session in open_sessions(count)]
        self.service, listener = service.InferenceService(Engine(model, options)), create_listener(options.serve)
        self.service.engine.cpu_limiter._semaphore = None  # the blocked model would hold the only core
        self.worker_count = self.service.engine.requests.max_workers
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        self.server = app.InferenceServer(self.service, AccessControl(options.serve), listener)
        self.thread = start_daemon_thread(self.server.run)

    def _run_session(self, session, images, min_score):
        self.pass_count += 1
        assert self.model_gate.wait(TIMEOUT_SECONDS)
        return session(images, min_score)

    def fill_queue(self, queue_depth):
        """Block the model, and return the connections that occupy every worker and `queue_depth` queue entries."""
        self.model_gate.clear()
        connections = []
        for count in range(1, self.worker_count + 1):
            connections.append(self.start_request())
            wait_until(lambda count=count: self.read_metric("lookonce_queue_wait_seconds_count") == count)
        connections += [self.start_request() for _ in range(queue_depth)]
        wait_until(lambda: self.read_metric("lookonce_queue_depth") == queue_depth)
        return connections

    def close(self):
        self.model_gate.set()
        self.server.stop()
        self.thread.join()
        self.service.close()


@pytest.fixture
def start_blockable_server(square_weights, monkeypatch, request):
    monkeypatch.setattr(limits, "MIN_QUEUE_CAPACITY", QUEUE_CAPACITY)

    def start(is_ready=True, **options):
        server = BlockableServer(square_weights, **options)
        request.addfinalizer(server.close)
        if is_ready:
            server.service.warm_up()
            server.service.status, server.pass_count = "ready", 0
        return server

    return start


def read_counts(connection):
    with closing(connection):
        return json.loads(connection.getresponse().read())["counts"]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def test_not_ready_before_warm_up(start_blockable_server):
    server = start_blockable_server(is_ready=False)
    for response in (server.get("/health"), server.post()):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert response.json()["error"] == "the server is starting"


def test_full_queue_gives_503_and_then_recovers(start_blockable_server):
    server = start_blockable_server()
    connections = server.fill_queue(QUEUE_CAPACITY)
    for path in ("/v1/detect", "/v1/vision/detection", "/v1/object-detection/finder"):
        response = server.post_form(path)
        assert response.status_code == 503 and int(response.headers["Retry-After"]) >= 1
    assert server.get("/health").status_code == 200
    server.model_gate.set()
    assert list(map(read_counts, connections)) == [{"red": 1, "blue": 1}] * len(connections)
    assert server.post().status_code == 200


def test_disconnected_clients_leave_the_queue(start_blockable_server):
    server = start_blockable_server()
    connections = server.fill_queue(QUEUE_CAPACITY)
    for connection in connections[server.worker_count :]:
        connection.close()
    wait_until(lambda: server.read_metric("lookonce_requests_total", status="499") == QUEUE_CAPACITY)
    assert server.read_metric("lookonce_queue_depth") == 0
    server.model_gate.set()
    assert all(map(read_counts, connections[: server.worker_count]))
    assert server.pass_count == server.worker_count


def test_disconnect_interrupts_tiling(start_blockable_server):
    server = start_blockable_server()
    server.model_gate.clear()
    with closing(server.start_request("/v1/detect?tile=32&tile_overlap=0.8")):  # over 200 tiles
        wait_until(lambda: server.pass_count)
    wait_until(lambda: server.read_metric("lookonce_requests_total", status="499") == 1)
    server.close()
    assert server.pass_count < 10


def test_requests_with_different_options_share_a_batch(start_blockable_server):
    server = start_blockable_server(batch_size=4, backend="torch")
    server.model_gate.clear()
    connections = [server.start_request()]
    wait_until(lambda: server.pass_count)
    connections += [server.start_request(f"/v1/detect?{query}") for query in ("classes=red", "conf_thres=1")]
    (batcher,) = server.service.engine.warm_up_requests([])
    wait_until(lambda: len(batcher._pending) == 2)
    server.model_gate.set()
    assert list(map(read_counts, connections)) == [{"red": 1, "blue": 1}, {"red": 1}, {}]
    assert [server.read_metric(f"lookonce_batch_size_{name}") for name in ("count", "sum")] == [2, 3]


def test_stalled_uploads_occupy_no_worker_and_time_out(start_blockable_server, monkeypatch):
    server = start_blockable_server()
    connections = [server.start_request(sent_bytes=10) for _ in range(3 * QUEUE_CAPACITY)]
    assert server.post().status_code == 200
    monkeypatch.setattr(limits, "TRANSFER_TIMEOUT_SECONDS", 0.2)
    connections.append(server.start_request(sent_bytes=10))
    assert connections[-1].getresponse().status == 408
    for connection in connections:
        connection.close()


def test_exhausted_pixel_budget_gives_503(start_blockable_server, monkeypatch):
    monkeypatch.setattr(service, "DECODED_BUDGET_BYTES", 128 * 128 * 4)
    monkeypatch.setattr(service, "EXEMPT_DECODED_BYTES", 0)
    server = start_blockable_server()
    server.model_gate.clear()
    connection = server.start_request()
    wait_until(lambda: server.pass_count)
    assert server.post().status_code == 503
    server.model_gate.set()
    assert read_counts(connection)
    assert server.post().status_code == 200


def test_stop_finishes_queued_requests_and_uploads(start_blockable_server):
    server = start_blockable_server()
    uploading = server.start_request(sent_bytes=10)
    connections = server.fill_queue(3)
    server.server.stop()
    wait_until(lambda: not is_listening(server.port))
    uploading.send(TWO_SQUARES_PNG[10:])
    server.model_gate.set()
    assert all(map(read_counts, [*connections, uploading]))


@pytest.mark.posix
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_finishes_an_accepted_request(model_arguments, signal_number):
    with start_server(*model_arguments) as server:
        connection = server.start_request(sent_bytes=10)
        assert server.post().status_code == 200  # so the earlier request's headers have been read
        server.process.send_signal(signal_number)
        wait_until(lambda: not is_listening(server.port))
        connection.send(TWO_SQUARES_PNG[10:])
        assert read_counts(connection) == {"red": 1, "blue": 1}
        assert server.process.wait(TIMEOUT_SECONDS) == 0


def test_slow_model_gets_a_shorter_queue_and_one_slow_request_does_not():
    queue_limit = QueueLimit(worker_count=4)
    for seconds in (0.1, 0.1, 600):
        queue_limit.record_duration(seconds)
    queue_limit.validate_depth(63)
    for _ in range(4):
        queue_limit.record_duration(2)
    queue_limit.validate_depth(10)
    with pytest.raises(ApiError) as raised:
        queue_limit.validate_depth(11)
    assert (raised.value.status, raised.value.retry_after_seconds) == (503, 6)


def test_memory_budget_never_refuses_a_small_request():
    budget = SharedMemoryBudget(capacity_bytes=100, exempt_bytes=10)
    with budget.open_reservation() as resize_first, budget.open_reservation() as resize_second:
        resize_first(100)
        resize_second(10)
        with pytest.raises(QueueFullError):
            resize_second(11)
    with budget.open_reservation() as resize_reservation:
        resize_reservation(100)
