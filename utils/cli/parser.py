"""Parsing of command-line arguments, and mapping of errors to exit statuses."""

import argparse
import difflib
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any, NoReturn

from ..config.options import YOLOV5_GROUP, Options, format_flag
from ..core import log
from ..core.errors import OutputError, UsageError, describe_error
from ..core.version import VERSION
from ..sources.images.decoder_warnings import disable_decoder_warnings

FLAG_ALIASES = {"imgsz": ["--img", "--img-size"]}
USAGE_EXAMPLES = {
    "Draw boxes and write label files, in runs/detect/exp": "--weights best.pt --source photos --save-txt",
    "Pre-label a directory, and review the result": "--source photos --save-dataset yolo --save-report",
    "Sort photos by detected class": "--source photos --recursive --save-sorted --save-table --nosave",
    "Count people who cross a line": "--source door.mp4 --classes person --count-line 0,0.6,1,0.6",
    "Record a camera's events, and watch in a browser": "--source rtsp://camera/stream --save-events --web 8000",
}
COMMON_OPTIONS = (
    "weights", "source", "conf_thres", "classes", "imgsz", "device", "recursive", "save_txt", "save_crop",
    "save_table", "nosave", "track", "name", "resume",
)  # fmt: skip


class OptionParser(argparse.ArgumentParser):
    def __init__(
        self,
        description: str,
        option_names: Collection[str] | None = None,
        help_overrides: Mapping[str, str] = {},
        examples: Mapping[str, str] = USAGE_EXAMPLES,
        common_options: Sequence[str] = COMMON_OPTIONS,
    ) -> None:
        """`option_names` names the options to offer, if not all. `help_overrides` replaces their descriptions."""
        example_text = "".join(f"\n  # {purpose}\n  %(prog)s {arguments}" for purpose, arguments in examples.items())
        super().__init__(
            usage="%(prog)s [options]",
            description=f"{description}\n\nexamples:{example_text}",
            formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30),
            argument_default=argparse.SUPPRESS,
            add_help=False,
        )
        self._yolov5_flags = {"--help": "help"}
        get_group = cache(self.add_argument_group)
        fields_by_name = {
            field.name: field for field in fields(Options) if option_names is None or field.name in option_names
        }
        for name in dict.fromkeys([*filter(fields_by_name.__contains__, common_options), *fields_by_name]):
            metadata, flags = fields_by_name[name].metadata, [format_flag(name), *FLAG_ALIASES.get(name, [])]
            title = "most used" if name in common_options else metadata["group"].title
            action = get_group(title).add_argument(*flags, **metadata["argparse"])
            action.help = help_overrides.get(name, action.help)
            if metadata["group"] == YOLOV5_GROUP:
                self._yolov5_flags |= dict.fromkeys(flags, name)
        if option_names is None:
            get_group("most used").add_argument(
                "--config", metavar="FILE", help="read options from YAML or a run's run.json; flags take precedence"
            )
        get_group("about").add_argument("-h", "--help", action="help", help="show this text")
        get_group("about").add_argument(
            "--version", action="version", version=f"lookonce {VERSION}", help="show the version"
        )

    def parse_options(self, arguments: Sequence[str] | None = None) -> dict[str, Any]:
        """Return the explicitly set options as unconverted strings. Raises UsageError for an unknown argument."""
        expanded = [
            self._expand_abbreviation(argument) for argument in (sys.argv[1:] if arguments is None else arguments)
        ]
        explicit_options, unknown_arguments = self.parse_known_args(expanded)
        if unknown_arguments:
            self.error(
                f"unrecognized arguments: {' '.join(unknown_arguments)}{self._format_hint(unknown_arguments[0])}"
            )
        return vars(explicit_options)

    def _format_hint(self, argument: str) -> str:
        if not argument.startswith("-"):
            # A shell turns an unquoted pattern into several paths.
            return "; --source takes one file, directory or quoted pattern" if os.path.exists(argument) else ""
        suggestions = difflib.get_close_matches(argument.partition("=")[0], self._option_string_actions, 1, cutoff=0.8)
        return f"; did you mean {suggestions[0]}?" if suggestions else ""

    def _expand_abbreviation(self, argument: str) -> str:
        """Expand a prefix that is unique among YOLOv5's flags, even if it also matches a lookonce flag."""
        prefix, equals, value = argument.partition("=")
        matches = {name for flag, name in self._yolov5_flags.items() if flag.startswith(prefix)}
        if len(prefix) > 2 and len(matches) == 1 and prefix not in self._option_string_actions:
            return format_flag(matches.pop()) + equals + value
        return argument

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see --help)")


def run_with_exit_status(command: Callable[[], int], model_error_type: type[Exception]) -> int:
    """Run `command` and return its exit status. An expected error is logged as one line, without a traceback."""
    disable_decoder_warnings()
    with log.log_to_console():
        try:
            return command()
        except (UsageError, model_error_type, OutputError) as error:
            log.error(str(error))
            return 1 if isinstance(error, OutputError) else 2
        except MemoryError as error:
            log.error(f"out of memory ({describe_error(error)})")
            return 1
        except KeyboardInterrupt:
            return 130
