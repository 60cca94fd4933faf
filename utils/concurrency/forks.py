"""Mutual exclusion between `fork` and forward passes.

OpenVINO and torch hold internal locks during a forward pass. A fork would copy such a lock without its owning thread.
"""

import os
import threading
from functools import cache


class ForkGate:
    """A shared lock held by forward passes. A fork waits for the active passes, and new passes wait for the fork."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset)

    def __enter__(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._pending_fork_count)
            self._active_count += 1

    def __exit__(self, *error: object) -> None:
        with self._condition:
            self._active_count -= 1
            self._condition.notify_all()

    def _before_fork(self) -> None:
        with self._condition:
            self._pending_fork_count += 1
            self._condition.wait_for(lambda: not self._active_count)

    def _after_fork(self) -> None:
        with self._condition:
            self._pending_fork_count -= 1
            self._condition.notify_all()

    def _reset(self) -> None:
        self._condition, self._active_count, self._pending_fork_count = threading.Condition(), 0, 0


@cache
def get_fork_gate() -> ForkGate:
    return ForkGate()
