"""Verify that the checks of the soak benchmark can fail, without its half-hour run."""

from datetime import UTC, datetime

from benchmarks.soak import LOOP_SECONDS, VISIT_SECONDS, ResourceSample, check_samples, check_visits


def make_event(start, end):
    first, last = (datetime.fromtimestamp(timestamp, UTC).isoformat() for timestamp in (start, end))
    return {"source": "gate", "end": end, "time_of_day": first, "end_time_of_day": last}


def test_check_fails_on_missed_split_merged_or_false_events():
    def passes_checks(*spans):
        return all(check_visits([make_event(*span) for span in spans], {"gate": 1}, 0, 2 * LOOP_SECONDS).values())

    first, second = (1, 1 + VISIT_SECONDS), (1 + LOOP_SECONDS, 1 + LOOP_SECONDS + VISIT_SECONDS)
    assert passes_checks(first, second)
    assert not passes_checks(first) and not passes_checks((1, 4), (7, 9), second) and not passes_checks((1, second[1]))
    assert not passes_checks(first, (VISIT_SECONDS + 4, VISIT_SECONDS + 6), second)


def test_check_fails_on_resource_growth_full_disk_or_stalled_viewer():
    def count_failures(change):
        samples = [ResourceSample(400, 20, 28, 900, n)._replace(**change(n)) for n in range(100)]
        return list(check_samples(samples, 1000).values()).count(False)

    assert count_failures(lambda n: {}) == 0
    assert count_failures(lambda n: {"megabytes": 400 + n / 5, "open_file_count": n, "thread_count": n}) == 3
    assert count_failures(lambda n: {"disk_bytes": 12 * n, "viewer_frame_count": min(n, 80)}) == 2
