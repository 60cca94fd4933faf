"""Replaying a part of a video's saved candidates, for `--start` and `--end`."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..sources.time_range import TimeRange
from .records import CandidateRecord

HEADER_FIELDS = ("file", "clip", "created")  # only an input's first record has these


def select_records(records: Iterable[CandidateRecord], time_range: TimeRange) -> Iterator[CandidateRecord]:
    """Yield the `records` of one input that lie in `time_range`, as if no others had been saved.

    Raises:
        InputError: The input is a video with no frame in `time_range`.
    """
    header: dict[str, Any] = {}
    pending, end_time = None, 0.0
    for record in records:
        if "frame" in record.fields:
            _, _, time, _, end_time = record.fields["frame"]
            if time_range.has_ended(time):
                if pending:
                    pending.fields.pop("more", None)
                break
            if not time_range.has_started(time):
                header |= {name: record.fields[name] for name in HEADER_FIELDS if name in record.fields}
                continue
        if pending:
            yield pending
        pending, header = record._replace(fields=header | record.fields), {}
    if pending is None:
        raise time_range.make_empty_error(end_time)
    yield pending
