"""Background threads and subprocesses. Worker processes import this file, so it imports no Qt."""
