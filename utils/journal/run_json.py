"""run.json: a run's options, weights, status and totals."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.converters import NamedShape
from ..config.options import SHAPE_OPTIONS, Options
from ..core.errors import UsageError
from ..storage.run_directory import RunDirectory
from .history import JOURNAL_FORMAT_VERSION
from .resume import (
    RunManifest,
)

RUN_JSON_FILENAME = "run.json"


def get_stored_options(content: dict[str, Any]) -> dict[str, Any]:
    """Return the validated values of the non-default options in a parsed run.json, as keywords of `Options`.

    Raises:
        UsageError: `content` is malformed or has a newer format. The message does not name the file.
    """
    try:
        if content["format"] > JOURNAL_FORMAT_VERSION:
            raise UsageError(f"expected format {JOURNAL_FORMAT_VERSION}, got {content['format']}: upgrade lookonce")
        values = content["options"] | {name: content.get(name) for name in ("watch", "max_disk")}
        values["weights"] = [file["path"] for file in content["weights"]]
        values |= {name: [NamedShape(*pair) for pair in values.get(name, ())] for name in SHAPE_OPTIONS}
        if unknown_names := values.keys() - Options.__dataclass_fields__:
            raise UsageError(f"unknown option {min(unknown_names)!r}: correct it, or upgrade lookonce")
        values = {name: Options.convert_value(name, value) for name, value in values.items()}
    except (LookupError, TypeError) as error:
        raise UsageError(f"not a valid run.json ({type(error).__name__}: {error})") from None
    return {name: value for name, value in values.items() if value != getattr(Options, name)}


class RunJsonWriter:
    def __init__(self, run_directory: RunDirectory, run_manifest: RunManifest, options: Options) -> None:
        self._run_directory = run_directory
        files = [{"path": str(path), "sha256": digest} for path, digest in run_manifest.weight_digests.items()]
        self._fields = {"format": JOURNAL_FORMAT_VERSION, "options": run_manifest.options, "weights": files}
        if run_manifest.calibration:
            self._fields["calibration"] = run_manifest.calibration
        if options.watch:
            self._fields["watch"] = True
        if options.max_disk:
            self._fields["max_disk"] = options.max_disk

    def adopt_existing(self) -> None:
        """Take ownership of a run.json from a release without a manifest, if it is still exactly as serialized."""
        if not self._run_directory.manifest.get_entries(RUN_JSON_FILENAME):
            with suppress(OSError, ValueError):
                data = Path(self._run_directory.get_absolute_path(RUN_JSON_FILENAME)).read_bytes()
                if data == json.dumps(json.loads(data), indent=2).encode() + b"\n":
                    self._run_directory.track_file(RUN_JSON_FILENAME)

    def write_status(self, outcome: dict[str, Any]) -> None:
        self._run_directory.write_atomic(
            RUN_JSON_FILENAME, [json.dumps(self._fields | outcome, indent=2).encode(), b"\n"]
        )
