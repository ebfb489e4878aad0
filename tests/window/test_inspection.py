"""The ruler, the vertical section, typed depths, the clip box's handles and viewpoints."""

import math

import laspy
import numpy as np
import pytest
from PySide6.QtTest import QTest

from mpg.workflows.events import Suggested, Suggestion
from mpg_annotator.model.pointcloud.wall_outlines import WallOutlines
from mpg_annotator.tools.box_handles import MIN_BOX_SIZE, list_box_handles


def get_drawn_xyz(user, walls):
    (layer,) = user.scene.render_data.layers
    return walls.xyz[layer.point_indices]


def type_length(user, spin_box, text):
    user.click_button(spin_box)
    user.press_keys("Ctrl+A")
    QTest.keyClicks(spin_box, text)
    user.press_keys("Return")


def test_ruler_measures_between_two_clicks_without_labelling(user_at_walls):
    user = user_at_walls
    user.press_keys("D")
    user.click_pixels(*user.project_wall_points((7, 1), (3, 1), (1, 1), (4, 4.5)))
    distance_text, components_text = user.input_overlay.tool.describe_measurement()
    assert float(distance_text.removesuffix(" m")) == pytest.approx(math.hypot(3, 3.5), abs=0.08)
    components = [float(word) for word in components_text.split()[::2]]
    assert components == pytest.approx([3, 3.5], abs=0.08)
    assert not user.get_labels().any()
    user.press_keys("Escape")
    assert not user.input_overlay.tool.describe_measurement()


def test_section_and_slab_follow_typed_lengths(user_at_walls, walls):
    user, panel = user_at_walls, user_at_walls.window.panels["View"]
    camera = user.scene.camera
    user.move_mouse(user.project_position(3, 0, 2))
    user.press_keys("S", "Y")
    assert user.scene.camera.forward == pytest.approx([-1, 0, 0], abs=1e-3)
    type_length(user, panel.section_thickness_box, "0.4")
    type_length(user, panel.section_offset_box, "3")
    x, y, _ = get_drawn_xyz(user, walls).T
    assert (x.min(), x.max()) == pytest.approx((5.8, 6.2), abs=0.08)
    assert y.min() < -2.5, "the slab does not clip a section"
    user.press_keys("Y")
    assert user.scene.camera.eye == pytest.approx(camera.eye, abs=1e-3, rel=0)

    type_length(user, panel.slab_slider.spin_boxes[0], "-0.2")
    type_length(user, panel.slab_slider.spin_boxes[1], "-0.1")
    assert np.array_equal(np.unique(get_drawn_xyz(user, walls)[:, 1]), [0.15]), "only the pane"
    type_length(user, panel.slab_slider.spin_boxes[0], "12")
    assert user.scene.display.slab == pytest.approx((12, 12.1))


def test_dragged_handle_moves_its_face_of_the_clip_box(user, walls):
    user.open_paths(walls.path, classes=["wall"])
    user.move_mouse(user.project_position(4, 0, 2.5))
    user.press_keys("X")
    box = user.scene.display.box

    def drag_right_face(distance):
        handle = next(h for h in list_box_handles(user.scene) if h.axis == 0 and h.is_high)
        end = user.scene.camera.project_points(handle.position + distance * box.axes[0])[0, :2]
        user.drag_mouse([handle.pixel, end])

    drag_right_face(-1.5)
    assert user.scene.display.box.high == pytest.approx(box.high - (1.5, 0, 0), abs=0.05)
    assert get_drawn_xyz(user, walls)[:, 0].max() == pytest.approx(2.5 + box.high[0], abs=0.1)
    drag_right_face(-2 * box.high[0] + 1)
    assert user.scene.display.box.high[0] == pytest.approx(box.low[0] + MIN_BOX_SIZE)
    assert np.array_equal(user.scene.display.box.low, box.low)
    assert not user.get_labels().any()


def test_top_view_is_north_up_whatever_the_direction_of_the_wall(user, write_walls):
    path = write_walls().path
    scan = laspy.read(path)
    scan.X, scan.Y = scan.X + scan.Y, scan.Y - scan.X
    scan.write(path)
    user.open_paths(path)
    user.press_keys("Ctrl+5")
    assert user.scene.camera.axes == pytest.approx(np.diag([1, 1, -1]), abs=1e-6)


def test_suggestions_are_viewed_from_the_outward_side_of_the_detected_wall(assisted_user, walls):
    user = assisted_user
    user.open_paths(walls.path, classes=("wall", "floor"))
    user.click_pixels(user.project_position(2, -2, 0))
    user.press_keys("1")
    user.click_pixels(user.project_position(4, 0, 2))
    user.wait_for_workers()
    user.wait_until(lambda: not user.scene.walls.is_busy)
    for position in [(4, 0, 4), (6, 0.15, 3), (4, -2.8, 0)]:
        user.press_keys("Escape", "Ctrl+2")
        point_index = int(np.linalg.norm(walls.xyz - position, axis=1).argmin())
        suggestion = Suggestion(1, point_index, (0, 0.1, 1) if position[1] < 0 else None, (1, 2))
        user.workspace.session.event_received.emit(Suggested(0, (suggestion,), (), {}))
        user.press_keys("Space")
        assert user.workspace.review.hit.point_index == point_index
        assert user.scene.camera.forward[1] > 0.5
        assert user.scene.display.cutaway is None


def test_nearest_wall_prefers_a_facade_to_a_small_plane_behind_it():
    outlines = WallOutlines(
        centres=np.array([(0, 0, 5), (0, 2, 5), (40, 0, 5)]),
        normals=np.array([(0, -1, 0), (0, 1, 0), (1, 0, 0)]),
        sizes=np.array([(30, 10), (2, 2), (8, 10)]),
        areas=np.array([250, 3, 70]),
    )
    origin = np.array([691_000.0, 5_336_000.0, 510.0])

    def find_normal(*position):
        wall = outlines.find_nearest_wall(origin + position, origin)
        return wall and tuple(wall.normal)

    assert find_normal(0, 1.9, 5) == find_normal(14, -6, 0) == (0, -1, 0)
    assert find_normal(42, 3, 1) == (1, 0, 0)
    assert find_normal(0, -20, 0) is None
