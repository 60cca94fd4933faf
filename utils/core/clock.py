"""Local timestamps. All include the UTC offset, which disambiguates the repeated hour when DST ends."""

from datetime import datetime


def get_local_time() -> datetime:
    return datetime.now().astimezone()


def format_timestamp(timestamp: datetime) -> str:
    """Format as ISO 8601 with milliseconds: 2027-03-28T14:05:09.250+02:00."""
    return timestamp.isoformat(timespec="milliseconds")


def format_filename_timestamp(timestamp: datetime) -> str:
    """Format as ISO 8601 without colons, which Windows file names forbid: 20270328T140509.250+0200."""
    return f"{timestamp:%Y%m%dT%H%M%S}.{timestamp.microsecond // 1000:03}{timestamp:%z}"
