"""Starts Qt and checks for OpenGL. Without these checks Qt aborts or shows an empty window."""

import os
import sys

from PySide6.QtCore import QMessageLogContext, QtMsgType, qInstallMessageHandler
from PySide6.QtGui import QOffscreenSurface, QOpenGLContext, QSurfaceFormat
from PySide6.QtWidgets import QApplication

from mpg.errors import MpgError

MIN_OPENGL_VERSION = (3, 2)
GL_RENDERER = 0x1F01
NO_DISPLAY_MESSAGE = (
    "Qt cannot reach the display. Check the variable DISPLAY, or work without one: 'mpg segment'."
)
OPENGL_REMEDIES = {
    "linux": "Update the graphics driver or, on Debian or Ubuntu, run: "
    "sudo apt install libgl1-mesa-dri libglx-mesa0",
    "win32": "Install the graphics card maker's driver. In a virtual machine or over Remote "
    "Desktop, enable 3D acceleration.",
    "darwin": "Update macOS. In a virtual machine, enable 3D acceleration.",
}
NO_OPENGL_MESSAGE = "The window needs OpenGL 3.2, which this display lacks. " + OPENGL_REMEDIES.get(
    sys.platform, "Update the graphics driver."
)


def start_qt() -> QApplication:
    """Create the `QApplication`, or exit the process with a message if Qt cannot start.

    MPG_DEBUG=1 also prints Qt's own startup messages.
    """
    # On macOS, contexts share resources only if this is set before the application exists.
    QSurfaceFormat.setDefaultFormat(create_surface_format())
    qInstallMessageHandler(_handle_qt_message)
    application = QApplication(sys.argv[:1])
    qInstallMessageHandler(None)
    return application


def create_surface_format() -> QSurfaceFormat:
    """Return the format that VTK requires. pyvistaqt keeps it in place of its own default."""
    surface_format = QSurfaceFormat()
    surface_format.setRenderableType(QSurfaceFormat.RenderableType.OpenGL)
    surface_format.setProfile(QSurfaceFormat.OpenGLContextProfile.CoreProfile)
    surface_format.setVersion(*MIN_OPENGL_VERSION)
    surface_format.setSwapBehavior(QSurfaceFormat.SwapBehavior.DoubleBuffer)
    surface_format.setRedBufferSize(8)
    surface_format.setGreenBufferSize(8)
    surface_format.setBlueBufferSize(8)
    surface_format.setAlphaBufferSize(8)
    surface_format.setDepthBufferSize(8)
    surface_format.setStencilBufferSize(0)
    surface_format.setSamples(0)
    return surface_format


def _handle_qt_message(message_type: QtMsgType, _: QMessageLogContext, text: str) -> None:
    """Print a Qt startup message if MPG_DEBUG is set, and exit with status 1 if it is fatal."""
    if os.environ.get("MPG_DEBUG"):
        print(text, file=sys.stderr)
    if message_type == QtMsgType.QtFatalMsg:
        print(NO_DISPLAY_MESSAGE, file=sys.stderr, flush=True)
        os._exit(1)  # Qt would abort as soon as this returned.


def check_opengl() -> str:
    """Return the OpenGL version and renderer that VTK will use, as text.

    Raises `MpgError` if no context of at least `MIN_OPENGL_VERSION` can be created.
    """
    surface, context = QOffscreenSurface(), QOpenGLContext()
    surface.setFormat(create_surface_format())
    context.setFormat(create_surface_format())
    surface.create()
    if not (context.create() and context.makeCurrent(surface)):
        raise MpgError(NO_OPENGL_MESSAGE)
    major, minor = context.format().majorVersion(), context.format().minorVersion()
    renderer = context.functions().glGetString(GL_RENDERER)
    context.doneCurrent()
    # Qt reports success even if it falls back to an older version.
    if (major, minor) < MIN_OPENGL_VERSION:
        raise MpgError(NO_OPENGL_MESSAGE)
    return f"OpenGL {major}.{minor}, {renderer}"


if __name__ == "__main__":  # `mpg doctor` runs this in a subprocess, to survive a driver crash.
    application = start_qt()
    print(check_opengl())
