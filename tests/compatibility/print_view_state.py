"""Print the view state that a workspace restores from the project at `sys.argv[1]`, as JSON.

It runs in a subprocess because the window's tests need a QApplication on another platform.
"""

import json
import sys
from contextlib import closing
from operator import attrgetter

from PySide6.QtWidgets import QApplication

from mpg.project import Project
from mpg_annotator.model.workspace import Workspace


def get_view_state(workspace: Workspace) -> dict:
    """Return the workspace's attributes that a project stores."""
    camera, display = workspace.scene.camera, workspace.scene.display
    return {
        "scan_ids": workspace.open_scans.selected_ids,
        "neighbours": workspace.open_scans.shows_neighbours,
        "camera_pose": [*camera.target, camera.yaw, camera.pitch, camera.span, camera.orthographic],
        "points": [display.colour_mode, display.opacity, display.point_size, display.eye_dome],
        "clip_height": display.ceiling,
        "thresholds": [display.ppf_threshold, display.plf_entropy_limit],
    }


if __name__ == "__main__":
    application = QApplication(["mpg", "-platform", "offscreen"])
    with closing(Workspace(Project(sys.argv[1]), auto_train=False)) as workspace:
        assert callable(attrgetter("session.tasks.start")(workspace))  # a documented name
        print(json.dumps(get_view_state(workspace)))
