"""The series of /metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)  # seconds
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)


class ServerMetrics:
    def __init__(self, get_queue_depth: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "lookonce_requests",
            "Requests by route and status. Status 499 means that the client disconnected first.",
            ("route", "status"),
            registry=registry,
        )
        self.request_seconds = Histogram(
            "lookonce_request_duration_seconds",
            "Time from the headers of a successful request to the end of its response.",
            ("route",),
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.queue_seconds = Histogram(
            "lookonce_queue_wait_seconds",
            "Time that a request waited for a worker.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self.batch_size = Histogram(
            "lookonce_batch_size", "Images in a forward pass.", buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        Gauge("lookonce_queue_depth", "Requests waiting for a worker.", registry=registry).set_function(get_queue_depth)
