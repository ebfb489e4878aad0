"""Indoor scans, in which the ceiling and the walls occlude the interior."""

import laspy
import numpy as np
import pytest

from mpg.scans.plane_detection import find_ceiling
from mpg.workflows.events import Suggested, Suggestion

ROOM_SIZE = np.array([6.0, 4.0, 2.8])


def sample_box_faces(size=ROOM_SIZE):
    """Return (60000, 3) random points on the six faces of a box of `size` metres."""
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, size, (60_000, 3))
    axis = rng.integers(3, size=len(xyz))
    xyz[np.arange(len(xyz)), axis] = size[axis] * rng.integers(2, size=len(xyz))
    return xyz


@pytest.fixture
def room(user, tmp_path):
    header = laspy.LasHeader(point_format=0)
    header.offsets, header.scales = [0, 0, 500], [0.001] * 3
    scan = laspy.LasData(header)
    scan.xyz = sample_box_faces() + header.offsets
    scan.write(tmp_path / "room.las")
    user.open_paths(tmp_path / "room.las", classes=("floor", "ceiling"))
    return scan.xyz


def pick_centre_point(user):
    return user.scene.pick_point((user.scene.camera.width / 2, user.scene.camera.height / 2))


def test_find_ceiling_detects_only_rooms(walls):
    room = sample_box_faces()
    assert find_ceiling(room) == pytest.approx(ROOM_SIZE[2], abs=0.16)
    for outdoor_xyz in (walls.xyz, room[room[:, 2] < 2.7], room[room[:, 2] > 0.1]):
        assert find_ceiling(outdoor_xyz) is None
    assert find_ceiling(sample_box_faces(np.array([30.0, 30.0, 15.0]))) is None


def test_room_opens_with_its_ceiling_clipped_and_unselectable(user, room, tmp_path):
    floor_pixel = user.scene.camera.project_points(np.array([3, 2, 500]))[0, :2]
    assert user.scene.pick_point(floor_pixel).position[2] == pytest.approx(500)
    user.press_keys("R", "T")
    user.drag_mouse([(2, 2), (user.input_overlay.width() - 2, user.input_overlay.height() - 2)])
    assert user.get_labels()[room[:, 2] < 502].all()
    assert not user.get_labels()[room[:, 2] > 502.7].any()

    user.window.panels["View"].ceiling_slider.slider.setValue((501.0,))
    user.press_keys("Ctrl+W")
    user.open_paths(tmp_path / "room.las")
    (layer,) = user.scene.render_data.layers
    assert room[layer.point_indices, 2].max() == pytest.approx(501, abs=0.02)
    user.press_keys("K")
    assert user.scene.pick_point(floor_pixel).position[2] == pytest.approx(502.8)


@pytest.mark.parametrize("position", [(3, 2, 500), (3, 2, 502.8), (0, 2, 501), (3, 4, 501.5)])
def test_suggestion_is_viewed_from_inside_the_room(user, room, position):
    point = int(np.linalg.norm(room - position, axis=1).argmin())
    user.workspace.session.event_received.emit(
        Suggested(0, (Suggestion(1, point, None, (1, 2)),), (), {})
    )
    user.press_keys("Space")
    assert pick_centre_point(user).point_index == point
    viewpoint = room[point] - user.scene.camera.forward / 2 - (0, 0, 500)
    assert ((viewpoint > 0) & (viewpoint < ROOM_SIZE)).all()
