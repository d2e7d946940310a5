"""Ending a command on SIGTERM, SIGHUP or Ctrl-C, so that it always stops and leaves nothing.

An exception from a signal handler is not enough. Python drops it if it lands in a finalizer or
in a callback of the garbage collector, and runs no handler at all during a long native call. So
a thread repeats the signal until the command has unwound, and at a deadline ends the process.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_GRACE_SECONDS = 8  # Docker kills a container 10 seconds after SIGTERM
_SECONDS_BETWEEN_TRIES = 0.1


class _Stopper:
    def __init__(self) -> None:
        self.exit_status: int | None = None
        self.has_unwound = False

    def handle(self, number: int, _frame: object) -> None:
        self.exit_status = self.exit_status or 128 + number
        is_cleaning_up = sys.exception() is not None
        if not is_cleaning_up and not self.has_unwound:
            raise SystemExit(self.exit_status)

    def watch(self, wakeups: socket.socket) -> None:
        with wakeups:
            for (number,) in iter(lambda: wakeups.recv(1), b""):
                # The training loop sets its own handler, and may take long to save.
                if signal.getsignal(number) == self.handle:
                    self._repeat_until_deadline(number)

    def _repeat_until_deadline(self, number: int) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_TRIES)
            if signal.getsignal(number) != self.handle:
                signal.raise_signal(number)  # the training loop has just begun, and takes over
                return
            if not self.has_unwound:
                signal.pthread_kill(threading.main_thread().ident or 0, number)
        _remove_staging()
        os._exit(128 + number)


def _remove_staging() -> None:
    # If the module was never imported then nothing was staged, and an import here could block.
    if writing := sys.modules.get("jaxemb.storage.writing"):
        writing.remove_own_staging()


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A signal that the process was told to ignore, as `nohup` does, stays ignored."""
    stopper = _Stopper()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=stopper.watch, args=(receiver,), name="signals", daemon=True).start()
    earlier_wakeup = signal.set_wakeup_fd(sender.fileno(), warn_on_full_buffer=False)
    numbers = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    earlier_handlers = {number: signal.signal(number, stopper.handle) for number in numbers}
    try:
        yield
    finally:
        stopper.has_unwound = True
        if stopper.exit_status:  # a library may have turned our exception into one of its own
            _remove_staging()
            sender.detach()
            sys.exit(stopper.exit_status)
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        signal.set_wakeup_fd(earlier_wakeup)
        sender.close()
