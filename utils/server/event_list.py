"""The most recent events of this run and of earlier runs."""

import glob
import itertools
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ..sinks.events.recorder import EVENTS_DIRECTORY
from ..sinks.events.sink import has_event_ended
from ..storage.atomic_files import is_run_active

MAX_EVENTS = 48
MAX_TABLES = 2000  # the newest are read: three months of hourly rotations
MEDIA_SUFFIXES = {"clip": ".mp4", "snapshot": ".jpg"}
REQUIRED_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    "id": str,
    "source": str,
    "start": (int, float),
    "end": (int, float, type(None)),
    "counts": dict,
}
OPTIONAL_FIELD_TYPES = {"time_of_day": str, "regions": list, "clip": str, "snapshot": str}

EventRecord = dict[str, Any]  # a line of events.jsonl


class EventEntry(NamedTuple):
    number: int  # identifies it in URLs
    event: EventRecord
    directory: Path  # the resolved run directory that has its files
    is_from_earlier_run: bool

    def find_media(self, field: str) -> Path | None:
        """The existing "clip" or "snapshot". A table may have been edited, so only media in events/ qualifies."""
        with suppress(KeyError, OSError, ValueError):
            path = self.directory / self.event[field]
            is_media = path.suffix == MEDIA_SUFFIXES[field] and path.is_file() and not path.is_symlink()
            if is_media and path.resolve().is_relative_to((self.directory / EVENTS_DIRECTORY).resolve()):
                return path
        return None


class EventList:
    """The run's thread writes it, and the server's thread reads it, so each update replaces `_entries`."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._numbers = directory.resolve(), itertools.count(1)
        self._entries: dict[str, EventEntry] = {}  # by event id, oldest first

    def load_earlier_events(self, other_directories: Sequence[Path], camera_labels: Collection[str]) -> None:
        """Reads all events of the run directory, and those of `camera_labels` in `other_directories`."""
        directories = [self._directory, *other_directories]
        paths = [
            (directory, path)
            for directory in directories
            for path in (*directory.glob("events*.jsonl"), *directory.glob(f"{EVENTS_DIRECTORY}/*.json"))
        ]
        paths.sort(key=lambda pair: _get_modified_time(pair[1]), reverse=True)
        events_by_id: dict[str, tuple[float, EventRecord, Path]] = {}
        for directory, path in paths[:MAX_TABLES]:
            modified_time = _get_modified_time(path)
            if sum(start_time > modified_time for start_time, _, _ in events_by_id.values()) >= MAX_EVENTS:
                break  # an event starts before its file is written
            for event in _read_events(path, directory):
                if directory == self._directory or event["source"] in camera_labels:
                    events_by_id.setdefault(event["id"], (_get_start_time(event, modified_time), event, directory))
        for _, event, directory in sorted(events_by_id.values(), key=lambda item: item[0])[-MAX_EVENTS:]:
            self._entries[event["id"]] = EventEntry(next(self._numbers), event, directory, True)

    def remove_earlier_events(self, source: str) -> None:
        """For a file that is processed again, which replaces its events."""
        entries = self._entries.items()
        self._entries = {key: x for key, x in entries if not (x.is_from_earlier_run and x.event["source"] == source)}

    def add_event(self, event: EventRecord) -> bool:
        """Adds an event that starts, or updates one that ends. Returns whether it starts."""
        entry, is_start = self._entries.get(event["id"]), not has_event_ended(event)
        if is_start:
            entry = EventEntry(next(self._numbers), event, self._directory, False)
        if entry:  # or else it is no longer among the most recent
            entries = self._entries | {event["id"]: entry._replace(event=event)}
            self._entries = dict(list(entries.items())[-MAX_EVENTS:])
        return is_start

    def find_media(self, number: int, field: str) -> Path | None:
        """The "clip" or "snapshot" of a listed event, if it exists. No other file is ever served."""
        return next((entry.find_media(field) for entry in self._entries.values() if entry.number == number), None)

    def get_status(self) -> list[EventRecord]:
        """List events newest first, with `number`, and `clip` and `snapshot` as whether the file exists."""
        return [
            entry.event
            | {"number": entry.number}
            | {
                media_field: bool(entry.find_media(media_field))
                for media_field in MEDIA_SUFFIXES
                if media_field in entry.event
            }
            for entry in reversed(self._entries.values())
        ]


def find_sibling_directories(directory: Path, name: str) -> list[Path]:
    """The other run directories of `--name`: exp, exp2 and so on. A restart without `--exist-ok` creates the next."""
    base_name = Path(name).name
    siblings = directory.parent.glob(glob.escape(base_name) + "*") if base_name else ()
    pattern = re.compile(re.escape(base_name) + r"\d*")
    return [path.resolve() for path in siblings if path.name != directory.name and pattern.fullmatch(path.name)]


def _read_events(path: Path, directory: Path) -> Iterator[EventRecord]:
    """The valid lines of a table, or of the file that a killed run leaves for an unfinished event."""
    with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError, RecursionError):  # truncated, or not an event
                event = json.loads(line)
                json.dumps(event, allow_nan=False)  # browsers cannot parse NaN
                is_valid = all(isinstance(event[key], x) for key, x in REQUIRED_FIELD_TYPES.items())
                is_valid &= all(isinstance(event[key], x) for key, x in OPTIONAL_FIELD_TYPES.items() if key in event)
                if is_valid and has_event_ended(event):
                    yield event
                elif is_valid and not is_run_active(directory, event["run"]):
                    yield event | {"interrupted": True}


def _get_start_time(event: EventRecord, default: float) -> float:
    """As a POSIX timestamp. An event in a video file has none."""
    try:
        return datetime.fromisoformat(event["time_of_day"]).timestamp()
    except (KeyError, ValueError):
        return default


def _get_modified_time(path: Path) -> float:
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0.0
