"""Exception types. Each message is a single user-facing line."""

import importlib.util
from typing import Any


class UsageError(ValueError):
    """An option or a source is invalid. No input was processed."""


class InputError(Exception):
    """One image, video or camera cannot be read. A run continues with the other inputs."""


class OutputError(Exception):
    """A result cannot be written. A run stops."""


class NonFiniteError(ValueError):
    """A prediction contains NaN or infinity."""


def describe_error(error: BaseException) -> str:
    """Return the cause of `error`, without the path or URL that libraries add."""
    return str(getattr(error, "strerror", None) or getattr(error, "reason", None) or error) or type(error).__name__


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import the optional dependency `module`.

    Raises:
        UsageError: `module` is missing, and the message names the command that installs `extra`; or it fails to load.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if not isinstance(error, ModuleNotFoundError):
            raise UsageError(f"{purpose} needs {module}, which is installed but failed to load: {error}") from error
        # Pip would add torch, and the OpenCV build that needs libGL.
        is_light = importlib.util.find_spec("torch") is None
        command = f"python -m utils.install_light {extra}" if is_light else f'pip install ".[{extra}]"'
        raise UsageError(f"{purpose} needs {module}: run `{command}` in lookonce's directory") from error
