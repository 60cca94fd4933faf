"""A snapshot of the tracks that cameras still have in view, from which their rows are recovered after SIGKILL."""

import time

from ..analytics.tracked_object import TrackedObject
from ..analytics.tracking import MultiSourceTracker
from ..storage.run_directory import RunDirectory
from .track_tables import TRACKS_FORMAT, format_track_rows

# The file has the columns of tracks.csv. The number is the version of its format, and the run ID follows.
OPEN_TRACKS_PREFIX, OPEN_TRACKS_SUFFIX = "open-tracks-1-", ".csv"
SNAPSHOT_INTERVAL_SECONDS = 1.0


class OpenTracksSnapshot:
    def __init__(self, run_directory: RunDirectory) -> None:
        self._run_directory = run_directory
        self._filename = OPEN_TRACKS_PREFIX + run_directory.run_id + OPEN_TRACKS_SUFFIX
        self._saved_objects: set[TrackedObject] = set()
        self._next_write_time = 0.0  # by time.monotonic

    def update_file(self, trackers: MultiSourceTracker) -> None:
        """Rewrite the file if a track has started or ended, or it is old. Call it once ended tracks are journaled."""
        by_source = trackers.list_camera_objects()
        objects = {tracked_object for _, open_objects in by_source for tracked_object in open_objects}
        if objects and (objects != self._saved_objects or time.monotonic() >= self._next_write_time):
            text = TRACKS_FORMAT.header + "".join(format_track_rows(*pair) for pair in by_source)
            self._run_directory.write_untracked(self._filename, [text.encode(errors="backslashreplace")])
            self._next_write_time = time.monotonic() + SNAPSHOT_INTERVAL_SECONDS
        elif self._saved_objects and not objects:
            self._run_directory.remove_untracked(self._filename)
        self._saved_objects = objects
