"""Resource limits of the current process."""

import sys
from contextlib import suppress

OPEN_FILE_LIMIT = 10_240  # OPEN_MAX, the largest soft limit that every macOS version accepts


def raise_open_file_limit() -> None:
    """Raise the soft `RLIMIT_NOFILE` to `OPEN_FILE_LIMIT`, or to the hard limit if that is lower.

    Each memory map holds a file descriptor, and the default soft limit is 256 on macOS and 1,024
    on Linux. Windows has no such limit.
    """
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = (
            sys.maxsize if limit == resource.RLIM_INFINITY else limit
            for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
        )
        if soft_limit < (new_limit := min(OPEN_FILE_LIMIT, hard_limit)):
            _, original_hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            with suppress(OSError, ValueError):  # a sandbox may forbid it
                resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, original_hard_limit))
