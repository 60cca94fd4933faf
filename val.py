"""Score detection models, and NMS settings, on labeled images."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import detect
    from utils.cli.parser import run_with_exit_status
    from utils.cli.val_command import run_validation
else:
    from . import detect
    from .utils.cli.parser import run_with_exit_status
    from .utils.cli.val_command import run_validation


def main(arguments: Sequence[str] | None = None) -> int:
    return run_with_exit_status(lambda: run_validation(__doc__, arguments, detect.load_model), detect.ModelError)


if __name__ == "__main__":
    sys.exit(main())
