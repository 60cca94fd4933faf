"""Graceful shutdown on Ctrl-C or SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .scheduler import start_daemon_thread

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # SIGBREAK is Ctrl-Break, which stops a Windows service


@contextmanager
def handle_stop_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on a stop signal, and yield the list of received signal numbers.

    A second Ctrl-C goes to the previous handler. Outside the main thread, no handlers are installed.
    """
    received: list[int] = []
    signal_numbers = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers if in_main_thread
    }
    previous_handlers = {
        signal_number: handler for signal_number, handler in previous_handlers.items() if handler is not None
    }
    if hasattr(signal, "SIGHUP") and previous_handlers.get(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        del previous_handlers[signal.SIGHUP]

    def handle_signal(signal_number: int, frame: object) -> None:
        received.append(signal_number)
        if signal_number == signal.SIGINT:  # `timeout` and service managers resend the other signals automatically
            signal.signal(signal_number, previous_handlers[signal_number])
        start_daemon_thread(stop)  # the interrupted code may hold a lock that `stop` needs

    for signal_number in previous_handlers:
        signal.signal(signal_number, handle_signal)
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
