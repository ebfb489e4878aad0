"""Exit with a message if the dependencies cannot be installed for this Python on this system."""

import ctypes
import platform
import sys
from pathlib import Path

SUPPORTED_MACHINES = {"Linux": ("x86_64", "aarch64"), "Darwin": ("arm64",), "Windows": ("AMD64",)}
# Windows limits a directory's path to 247 characters, and the licences of PyTorch 2.13 lie up to
# 187 characters below the checkout.
MAX_CHECKOUT_PATH_LENGTH = 60


def check_platform(python_version: tuple, system: str, machine: str) -> None:
    """Raise SystemExit unless `python_version` is 3.11 to 3.14 and `machine` suits `system`."""
    major, minor = python_version[:2]
    if not (3, 11) <= (major, minor) <= (3, 14):
        sys.exit(
            f"This needs Python 3.11 to 3.14, not {major}.{minor}. "
            "Install one, and set the environment variable PYTHON to its path."
        )
    if machine not in SUPPORTED_MACHINES.get(system, ()):
        sys.exit(
            f"The dependencies have no wheels for {system} on {machine}. Use a 64-bit Python: on "
            "Linux on x86-64 or ARM, on Windows on x86-64, or its arm64 build on macOS."
        )


def check_path_length(checkout: str, has_long_paths: bool) -> None:
    """Raise SystemExit if Windows cannot create PyTorch's files below the path `checkout`."""
    if len(checkout) > MAX_CHECKOUT_PATH_LENGTH and not has_long_paths:
        sys.exit(
            f"The checkout's path {checkout} has {len(checkout)} characters, and PyTorch needs "
            f"{MAX_CHECKOUT_PATH_LENGTH} or fewer. Move it, or enable long paths in Windows."
        )


if __name__ == "__main__":
    machine = platform.machine() if sys.maxsize > 2**32 else "a 32-bit Python"
    check_platform(sys.version_info, platform.system(), machine)
    if sys.platform == "win32":
        are_long_paths_enabled = ctypes.windll.ntdll.RtlAreLongPathsEnabled
        are_long_paths_enabled.restype = ctypes.c_bool
        check_path_length(str(Path(__file__).absolute().parents[1]), are_long_paths_enabled())
