"""The bundle's entry point: runs `mpg`, or emulates `python -m` for a worker process."""

import os
import runpy
import sys

from mpg.locations import get_user_cache_directory
from mpg_annotator.cli import main

# Numba would write beside the source, and so break a signed bundle.
os.environ.setdefault("NUMBA_CACHE_DIR", str(get_user_cache_directory() / "numba"))

if sys.platform == "linux":
    # Other programs, such as the browser that shows a report, must not load our libraries.
    os.environ["LD_LIBRARY_PATH"] = os.environ.pop("LD_LIBRARY_PATH_ORIG", "")
    os.environ["PYINSTALLER_RESET_ENVIRONMENT"] = "1"  # Our own workers set the path again.

match sys.argv[1:]:
    case ["-P", "-m", module, *arguments]:  # Here, sys.executable is this program.
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__")
    case _:
        main()
