"""Peak memory measurement of a process and its descendants."""

from contextlib import suppress

import psutil

SAMPLE_INTERVAL_SECONDS = 0.1


def measure_peak_megabytes(process: psutil.Popen) -> float:
    """Wait for `process` to exit, and return the peak memory of it and its descendants in MB.

    Shared pages and memory-mapped files are excluded.
    """
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            process_tree = (process, *process.children(recursive=True))
            usages = [member.memory_info() for member in process_tree]
            peak_bytes = max(peak_bytes, sum(usage.rss - usage.shared for usage in usages))
        with suppress(psutil.TimeoutExpired):
            process.wait(SAMPLE_INTERVAL_SECONDS)
    return peak_bytes / 2**20
