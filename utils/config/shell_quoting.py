"""Quoting of arguments in commands that users paste into a shell."""

import re
import shlex
import sys
from collections.abc import Iterable


def join_shell_arguments(arguments: Iterable[str]) -> str:
    """Quote and join `arguments` for the platform's shell."""
    # Cmd and PowerShell treat & and | in double quotes as literals; file names have no quotes.
    if sys.platform == "win32":
        return " ".join(
            argument if re.fullmatch(r"[\w:\\./=-]+", argument) else '"{}"'.format(argument.replace('"', '""'))
            for argument in arguments
        )
    return shlex.join(arguments)


def format_class_argument(class_id: int, name: str) -> str:
    """Return `name`, or `class_id` if `name` is untypable or would parse as an id, an option or several classes."""
    is_typable = name.isprintable() and name == name.strip() and not re.match(r"-|\d*$|.*,", name)
    is_quotable = sys.platform != "win32" or re.fullmatch(r"[\w -]+", name)  # % and $ are expanded even in quotes
    return name if is_typable and is_quotable else str(class_id)
