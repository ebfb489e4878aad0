"""Worker processes that send events, can be killed at any time, and exit with their parent."""

from mpg.jobs.messages import Failed, Inbox
from mpg.jobs.worker import Worker

__all__ = ["Failed", "Inbox", "Worker"]
