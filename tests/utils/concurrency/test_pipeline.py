import random
import threading
import time
from contextlib import closing

import pytest

from utils.concurrency.pipeline import OrderedPipeline


@pytest.mark.parametrize("worker_count", [0, 1, 3])
@pytest.mark.parametrize("item_count", [0, 1, 6, 7, 40])
def test_each_result_is_returned_once_in_order(worker_count, item_count):
    delays, thread_count = random.Random(0).choices([0, 0.003], k=item_count), threading.active_count()
    pipeline = OrderedPipeline(lambda n: time.sleep(delays[n]) or -n, worker_count)
    submit_results = [result for n in range(item_count) for result in pipeline.submit(n)]
    assert [*submit_results, *pipeline.drain()] == [-n for n in range(item_count)]
    assert len(submit_results) == max(item_count - 2 * worker_count, 0) and threading.active_count() <= thread_count


@pytest.mark.parametrize("item_count", [4, 20])
def test_error_propagates_to_caller_and_stops_workers(item_count):
    thread_count, pipeline = threading.active_count(), OrderedPipeline(lambda n: 1 / (n - 3), 2)
    with pytest.raises(ZeroDivisionError), closing(pipeline.drain()) as remaining:
        for n in range(item_count):
            pipeline.submit(n)
        list(remaining)
    assert threading.active_count() <= thread_count
