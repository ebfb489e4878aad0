"""Label building scans from a few clicks."""

import os

from mpg.limits import raise_open_file_limit

# Read once, when torch loads. With spinning threads, a step on busy cores takes 100 times longer.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
raise_open_file_limit()
