"""Checking for the display and the system libraries that the window needs."""

import ctypes
import os
import sys

# Qt's wheels leave these to the system. Debian and Ubuntu package them under these names.
LIBRARIES = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libdbus-1.so.3": "libdbus-1-3",
    "libfontconfig.so.1": "libfontconfig1",
    "libxkbcommon.so.0": "libxkbcommon0",
}
X11_LIBRARIES = {
    "libX11-xcb.so.1": "libx11-xcb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-util.so.1": "libxcb-util1",
    "libxcb-xkb.so.1": "libxcb-xkb1",
}


def has_display() -> bool:
    """Return whether a display is configured. Only Linux can lack one."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def describe_missing_libraries() -> str | None:
    """Return instructions for installing the missing libraries, or None if none is missing.

    Qt's own message names libxcb-cursor, whichever library is missing.
    """
    if sys.platform != "linux":
        return None
    required = LIBRARIES if os.environ.get("WAYLAND_DISPLAY") else LIBRARIES | X11_LIBRARIES
    if packages := [
        package for library, package in required.items() if not _can_load_library(library)
    ]:
        return (
            "The window needs system libraries that are missing. On Debian or Ubuntu, run: "
            f"sudo apt install {' '.join(packages)}"
        )
    return None


def _can_load_library(library: str) -> bool:
    """Return whether the dynamic linker can load `library`."""
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
