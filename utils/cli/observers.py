"""External observers of a run: the webhook and the dashboard."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from ..config.options import Options, format_flag
from ..core import log
from ..core.errors import UsageError
from ..sinks.events.sink import has_event_ended
from ..sinks.records import FrameRecord
from ..sinks.writer import Viewer
from ..sources.discovery import InputListing
from ..sources.reader import FrameReader
from ..storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from ..server.dashboard import Dashboard
    from ..server.dashboard_state import DashboardState
    from ..sinks.events.webhook import WebhookClient

RecordBatches = Generator[list[FrameRecord]]


class RunObservers:
    """The constructor only validates options. The modules of disabled observers are not imported."""

    def __init__(self, options: Options, listing: InputListing) -> None:
        self._options = options
        self._detects_events = bool(options.save_events or options.webhook)
        _validate_observer_options(options, listing, self._detects_events)
        self._webhook: WebhookClient | None = None
        self._dashboard: Dashboard | None = None
        self._dashboard_state: DashboardState | None = None
        self._ended_event_count, self._can_keep_serving = 0, not (listing.is_live or options.watch or options.duration)
        if options.webhook:
            from ..sinks.events import webhook

            self._webhook = webhook.WebhookClient(options.webhook, options.trust_cert)
        if options.web:
            from ..server import dashboard

            self._dashboard = dashboard.Dashboard(options.web, options.quiet)

    def open(
        self, reader: FrameReader, run_directory: RunDirectory, stack: ExitStack, signals: list[int]
    ) -> list[Viewer]:
        if self._webhook:
            stack.callback(self._webhook.close, lambda: signals)
        if not self._dashboard:
            return []
        from ..server.dashboard_state import DashboardState

        self._dashboard_state = DashboardState(reader, run_directory, self._options, self._detects_events)
        stack.enter_context(self._dashboard.serve_in_background(self._dashboard_state))
        return [self._dashboard]

    def publish_events(self, records: RecordBatches) -> RecordBatches:
        """Yield each batch of `records`, and publish its events after the caller has committed the batch."""
        with closing(records):
            for batch in records:
                yield batch
                if events := [event for record in batch for event in record.events]:
                    self._ended_event_count += sum(map(has_event_ended, events))
                    if self._webhook:
                        self._webhook.post_events(events)
                    if self._dashboard_state:
                        self._dashboard_state.add_events(events)
        if self._detects_events:
            log.info(f"Events: {self._ended_event_count}")

    def get_errors(self) -> dict[str, str]:
        """Return error messages by flag. Call it after the stack given to `open` has closed."""
        return {"--webhook": self._webhook.loss_message} if self._webhook and self._webhook.loss_message else {}

    def wait_for_viewers(self, signals: list[int]) -> None:
        if self._dashboard and self._can_keep_serving and not signals:
            self._dashboard.wait_for_viewers(signals)


def _validate_observer_options(options: Options, listing: InputListing, detects_events: bool) -> None:
    if (
        detects_events
        and listing.inputs
        and all(item.media_type == "image" and not item.address for item in listing.inputs)
    ):
        raise UsageError("--save-events and --webhook need a video or a camera; --fps makes a video of a directory")
    for name in ("event_before", "event_after", "event_still"):
        if not detects_events and getattr(options, name) != getattr(Options, name):
            raise UsageError(f"{format_flag(name)} needs --save-events or --webhook")
    if options.web and options.ray:
        raise UsageError("--ray cannot be combined with --web")
