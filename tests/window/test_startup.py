"""The modules that the window imports before its first frame, since imports dominate a start."""

import json
import subprocess
import sys

PROGRAM = """
import json, sys
from pathlib import Path
import platformdirs
from PySide6.QtCore import Qt
from mpg_annotator.application import ApplicationController
from mpg_annotator.opengl_check import start_qt

def print_modules():
    print(json.dumps(list(sys.modules)))

platformdirs.user_data_path = lambda *_, **__: Path(sys.argv[2])
application = start_qt()
controller = ApplicationController(application)
controller.show_welcome()
print_modules()
controller.open_project(Path(sys.argv[1]))
scene = controller.workspace.scene
scene.render_data_changed.connect(lambda: scene.render_data.layers and print_modules())
scene.first_frame_completed.connect(controller.window.close, Qt.ConnectionType.QueuedConnection)
application.exec()
"""


def test_first_frames_import_no_unneeded_library(user_at_walls, tmp_path):
    user = user_at_walls  # Drawing this project has cached the compiled functions.
    user.click_pixels(user.project_position(4, 0, 2))
    project_directory = user.project.paths.root
    user.controller.show_welcome()

    command = [sys.executable, "-c", PROGRAM, project_directory, tmp_path / "home"]
    lines = subprocess.check_output(command, text=True, timeout=240).splitlines()
    welcome_modules, project_modules = (set(json.loads(line)) for line in lines[:2])

    assert not welcome_modules & {"laspy", "numba", "pyproj", "scipy", "vtkmodules"}
    assert {"numba", "vtkmodules"} <= project_modules
    assert not project_modules & {"matplotlib", "pyqtgraph", "pyvista.core", "torch"}
    # Numba imports the empty top level of SciPy, to check its version.
    assert not project_modules & {"scipy.linalg", "scipy.sparse", "scipy.special"}
