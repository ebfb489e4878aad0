"""The dialog for the column roles of text scans."""

import numpy as np
import pytest
from PySide6.QtGui import QFileOpenEvent
from PySide6.QtWidgets import QApplication, QLabel

from mpg_annotator import project_locations
from mpg_annotator.dialogs.file_dialogs import SCAN_FILTER
from mpg_annotator.welcome_window import WelcomeWindow

POINT_COUNT = 400
XYZ = np.random.default_rng(0).uniform(0, (8, 4, 2), (POINT_COUNT, 3)).round(3)
ROW_INDICES, COLUMN_INDICES = np.divmod(np.arange(POINT_COUNT), 20)
GRID_ROLES = ("skip", "skip", "x", "y", "z")


@pytest.fixture
def write_text_scan(tmp_path):
    """Return a function that writes a headerless scan with integer columns before x, y and z."""

    def write_scan(name, integer_columns=(ROW_INDICES, COLUMN_INDICES), x_offset=0):
        path = tmp_path / "scans" / name
        path.parent.mkdir(exist_ok=True)
        table = np.column_stack([*integer_columns, np.add(XYZ, (x_offset, 0, 0))])
        np.savetxt(path, table, ["%d"] * len(integer_columns) + ["%.3f"] * 3)
        return path

    return write_scan


def choose_roles(dialog, roles):
    for combo, role in zip(dialog.role_combos, roles, strict=True):
        combo.setCurrentIndex(combo.findData(role))


def answer_dialog(user, roles):
    dialog = user.wait_for_dialog()
    choose_roles(dialog, roles)
    user.click_in_dialog(dialog.accept_button)


def get_stored_roles(user):
    return {entry.name: entry.orientation.columns for entry in user.project.scans.values()}


def wait_for_coordinates(user):
    """Return the current scan's coordinates, as the window has decoded them."""
    user.wait_until(lambda: user.workspace and user.workspace.open_scans.current_cloud)
    user.activate_window()
    return user.workspace.open_scans.current_cloud.get_positions(np.arange(POINT_COUNT))


@pytest.mark.parametrize("route", ["open", "directory", "system event", "add", "drop"])
def test_every_open_route_prompts_once_per_layout(user, write_text_scan, tmp_path, route):
    paths = [write_text_scan("a.xyz"), write_text_scan("b.xyz", x_offset=50)]
    if route in ("add", "drop"):
        user.controller.open_project(tmp_path / "project", create=True)
        if route == "add":
            user.workspace.scan_list.add_scans(paths)
        else:
            user.window.open_dropped_paths(paths)
    elif route == "system event":
        QApplication.instance().installEventFilter(user.controller.file_open_filter)  # as on macOS
        for path in paths:
            QApplication.sendEvent(QApplication.instance(), QFileOpenEvent(str(path)))
    else:
        user.controller.open_paths(paths if route == "open" else [paths[0].parent])
    answer_dialog(user, GRID_ROLES)
    assert wait_for_coordinates(user) == pytest.approx(XYZ, abs=1e-4)
    assert get_stored_roles(user) == {"a.xyz": GRID_ROLES, "b.xyz": GRID_ROLES}
    user.assert_no_dialog()


def test_dialog_shows_rows_and_ranges_and_rejects_incomplete_roles(user, write_text_scan):
    path = write_text_scan("a.xyz")
    user.controller.open_paths([path])
    dialog = user.wait_for_dialog()
    texts = {label.text() for label in dialog.findChildren(QLabel)}
    assert {*path.read_text().splitlines()[0].split(), "19", f"{XYZ[:, 0].max():g}"} <= texts
    assert dialog.rect().contains(
        dialog.role_combos[-1].mapTo(dialog, dialog.role_combos[-1].rect().topRight())
    )
    choose_roles(dialog, ("skip", "skip", "x", "y", "skip"))
    assert not dialog.accept_button.isEnabled()
    assert "x, y and z" in dialog.error_label.text()
    user.click_in_dialog(dialog.cancel_button)
    user.assert_no_dialog()
    assert isinstance(user.window, WelcomeWindow)
    assert not list(path.parent.glob(f"*{project_locations.PROJECT_SUFFIX}"))


def test_each_layout_prompts_separately_and_a_skipped_file_is_not_added(user, write_text_scan):
    paths = [
        write_text_scan("a.xyz"),
        write_text_scan("b.xyz", x_offset=50),
        write_text_scan("wide.xyz", (ROW_INDICES, COLUMN_INDICES, ROW_INDICES)),
    ]
    user.controller.open_paths(paths)
    dialog = user.wait_for_dialog()
    assert dialog.get_paths() == paths[:2]
    user.click_in_dialog(dialog.same_layout_check_box)
    answer_dialog(user, GRID_ROLES)
    assert user.wait_for_dialog().get_paths() == [paths[1]]
    user.click_in_dialog(user.wait_for_dialog().cancel_button)
    answer_dialog(user, ("skip", *GRID_ROLES))
    wait_for_coordinates(user)
    assert get_stored_roles(user) == {"a.xyz": GRID_ROLES, "wide.xyz": ("skip", *GRID_ROLES)}


def test_roles_survive_reopening_and_a_unit_change_and_can_be_edited(user, write_text_scan):
    paths = [write_text_scan("a.xyz"), write_text_scan("b.xyz", x_offset=50)]
    user.controller.open_paths(paths)
    answer_dialog(user, GRID_ROLES)
    wait_for_coordinates(user)
    user.trigger_action("Close the project")
    user.controller.open_paths(paths)
    wait_for_coordinates(user)
    user.assert_no_dialog()

    user.trigger_action("Columns…")
    assert user.wait_for_dialog().get_roles() == GRID_ROLES
    new_roles = ("class", "skip", "y", "x", "z")
    answer_dialog(user, new_roles)
    # The new class column opens the dialog for existing classes.
    user.submit_dialog(user.wait_for_dialog())
    assert wait_for_coordinates(user) == pytest.approx(XYZ[:, [1, 0, 2]], abs=1e-4)
    assert np.array_equal(user.get_labels(), ROW_INDICES + 1)

    user.workspace.scan_list.set_orientation([1, 2], "z", 0.5)
    assert wait_for_coordinates(user) == pytest.approx(XYZ[:, [1, 0, 2]] / 2, abs=1e-4)
    assert get_stored_roles(user) == {"a.xyz": new_roles, "b.xyz": GRID_ROLES}

    user.trigger_action("Columns…")
    answer_dialog(user, GRID_ROLES)
    user.assert_no_dialog()
    assert not user.get_labels().any()


def test_file_filter_includes_pcd_and_ptx():
    assert {"*.pcd", "*.ptx"} <= set(SCAN_FILTER.split())
