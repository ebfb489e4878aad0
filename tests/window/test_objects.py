"""The Objects panel, and the tool that splits and merges objects."""

import numpy as np

from mpg.project import Origin, Stroke


def test_objects_are_listed_split_merged_and_restored(user_at_walls, walls):
    user, controller = user_at_walls, user_at_walls.workspace.objects
    panel, window_id = user.window.panels["Objects"], user.project.scheme.find("window").id
    pane = Stroke(1, np.flatnonzero(walls.pane_mask), window_id, Origin.IMPORTED)
    user.project.edit("Pane", [pane])

    def get_widths():
        return sorted(round(item.record.width, 1) for item in panel.object_list.items)

    user.press_keys("P")
    assert panel.summary_label.text() == "window: 1"
    whole_widths = get_widths()
    user.drag_mouse(user.project_wall_points((5.8, 4.0), (5.85, 2.0)))
    split_widths = get_widths()
    np.testing.assert_allclose(split_widths, [0.5, 0.9], atol=0.15)
    user.click_pixels(*user.project_wall_points((5.5, 3), (6.3, 3)))
    assert len(controller.selected_ids) == 2
    user.press_keys("Return")
    assert get_widths() == whole_widths
    user.press_keys("Ctrl+Z")
    assert get_widths() == split_widths

    panel.class_menu.aboutToShow.emit()
    next(action for action in panel.class_menu.actions() if action.text() == "window").trigger()
    user.wait_until_idle()
    assert not get_widths()
