"""The entry point of a worker process: it reads requests from stdin and writes events to stdout."""

import ctypes
import os
import pkgutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

from mpg.jobs.messages import Failed, Finished, Inbox, read_messages, write_message
from mpg.progress import Event

_PR_SET_PDEATHSIG = 1
# Windows has one useful priority class below normal, so the preview stays above training.
BACKGROUND_NICENESS = 10


def main(target: str, parent_pid: str, niceness: str) -> NoReturn:
    """Run the function `target` ("module:function"), report any exception, and exit."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    if sys.platform == "linux":
        _exit_with_parent(int(parent_pid))
        os.register_at_fork(after_in_child=lambda: _exit_with_parent(os.getppid()))
    if int(niceness):
        _lower_priority(int(niceness))
    request_pipe, event_pipe = _detach_standard_streams()
    send_lock = threading.Lock()

    def send_event(event: Event) -> None:
        """Write `event` to the parent. Any thread may call this."""
        with send_lock:
            write_message(event_pipe, event)

    inbox = Inbox(send_event)
    threading.Thread(target=_receive_requests, args=(request_pipe, inbox), daemon=True).start()
    with suppress(BrokenPipeError):
        try:
            pkgutil.resolve_name(target)(inbox, send_event)
        except Exception as error:
            send_event(Failed.from_exception(error))
        send_event(Finished())
    os._exit(0)


def _detach_standard_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Return private copies of stdin and stdout, and redirect both to the null device.

    Otherwise a library that prints would corrupt the messages.
    """
    request_pipe, event_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, 0)
    os.dup2(null_descriptor, 1)
    return request_pipe, event_pipe


def _receive_requests(request_pipe: IO[bytes], inbox: Inbox) -> NoReturn:
    """Put the parent's messages into `inbox`, and exit the process when the pipe closes.

    The pipe closes however the parent ends, so the worker exits with it on every platform.
    """
    try:
        for message in read_messages(request_pipe):
            inbox.put(message)
    finally:
        os._exit(1)


def _exit_with_parent(parent_pid: int) -> None:
    """Ask Linux to kill this process when its parent exits.

    Watching the pipe fails while the GIL is held or a forked child keeps a copy of it.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # the parent exited before the signal was requested
        os._exit(1)


def _lower_priority(niceness: int) -> None:
    """Lower this process's CPU priority by `niceness`, and raise its out-of-memory score."""
    if sys.platform != "win32":
        os.nice(niceness)
    elif niceness >= BACKGROUND_NICENESS:
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(50 * niceness))


if __name__ == "__main__":
    main(*sys.argv[1:])
