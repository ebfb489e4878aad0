"""Class presets, class lists, class editing and exported class codes."""

import laspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel

from mpg.project import Scheme
from mpg.project.class_colours import compute_min_distances
from mpg.project.classes import MAX_CLASSES
from mpg.project.presets import add_class_rows, load_presets
from mpg.tables import ClassRow
from mpg_annotator.model.hints import get_status_hint

TYPED_NAMES = (
    "wall",
    "Windows",
    "door",
    "cornice",
    "stairs",
    "ground",
    "street trees",
    "car",
    "fence",
    "other",
)


def list_classes(user):
    return [
        (label_class.key, label_class.name, label_class.code) for label_class in user.project.scheme
    ]


@pytest.mark.parametrize("preset", load_presets(), ids=lambda preset: preset.name)
def test_preset_keeps_its_codes_and_has_distinct_colours(preset):
    scheme = add_class_rows(Scheme(), preset.classes)
    assert [(label_class.name, label_class.code) for label_class in scheme] == [
        (row.name, row.code) for row in preset.classes
    ]
    assert len({label_class.colour for label_class in scheme}) == len(scheme)
    assert min(np.ptp(label_class.rgb) for label_class in scheme) > 40, "none is grey"


@given(st.permutations(TYPED_NAMES))
def test_typed_classes_get_conventional_and_distinct_colours_in_any_order(names):
    scheme = add_class_rows(Scheme(), list(map(ClassRow, names)))
    red, green, blue = scheme.find("street trees").rgb
    assert green > 1.3 * max(red, blue)
    colours = [label_class.colour for label_class in scheme]
    for index, colour in enumerate(colours):
        assert compute_min_distances([colour], colours[:index])[0] > 0.1


def test_largest_scheme_has_no_repeated_colour():
    scheme = add_class_rows(Scheme(), [ClassRow(f"tree {index}") for index in range(MAX_CLASSES)])
    assert len({label_class.colour for label_class in scheme}) == MAX_CLASSES


def test_shift_keys_select_later_classes_and_the_hint_skips_absent_ones(user, walls):
    user.open_paths(walls.path)
    user.trigger_action("ZAHA: Facades in fine detail (LoFG3)")
    for key, x in (("1", 1), ("Shift+1", 2)):
        user.press_keys(key)
        user.click_pixels(user.project_position(x, 0, 2))
    assert user.workspace.editor.active_class.name == "terrain"
    assert get_status_hint(user.workspace, "").startswith("Press Shift+2 for roof")
    user.click_pixels(*user.project_wall_points(*((x, 1) for x in range(1, 6))))
    assert "click an example" not in get_status_hint(user.workspace, "")


def test_class_list_reassigns_conflicting_codes_of_unlisted_classes():
    scheme = Scheme().adding("Wall").adding("pipe")
    scheme = add_class_rows(scheme, [ClassRow("door"), ClassRow("wall", 2), ClassRow("roof", 1)])
    codes = {label_class.name: label_class.code for label_class in scheme}
    assert (codes["Wall"], codes["roof"], len(set(codes.values()))) == (2, 1, 4)
    assert codes["door"] >= 64, "LAS reserves the codes below 64"
    assert scheme[1].name == "Wall", "the class id must not change"


def test_facade_preset_exports_codes_from_64_after_consent(user, write_walls, tmp_path):
    walls = write_walls(point_format=3)
    user.open_paths(walls.path)
    user.trigger_action("ZAHA: Facades in fine detail (LoFG3)")
    user.press_keys("2")
    user.click_pixels(user.project_position(4, 0, 2))
    assert user.export_scans(tmp_path / "out") == ["Yes, write it as LAS 1.4"]
    assert laspy.read(tmp_path / "out/walls.las").classification.max() == 66
    assert user.export_scans(tmp_path / "out")[-1] == "Yes, replace the earlier walls.las"

    user.press_keys("Ctrl+E")
    dialog = user.wait_for_dialog()
    dialog.flag_check_boxes["native_codes"].click()
    dialog.directory_edit.setText(str(tmp_path / "native"))
    user.submit_dialog(dialog)
    assert laspy.read(tmp_path / "native/walls.las").classification.max() == 2


def test_export_check_box_stays_in_position_when_the_notes_disappear(user_at_walls, tmp_path):
    user = user_at_walls
    user.click_pixels(user.project_position(4, 0, 2))
    user.export_scans(tmp_path / "out")
    user.press_keys("Ctrl+E")
    dialog = user.wait_for_dialog()
    user.wait_until(
        lambda: dialog.overwrite_check_box.isVisible() and dialog.notes_edit.isVisible()
    )
    dialog.layout().activate()
    geometry = dialog.overwrite_check_box.geometry()
    dialog.form_layout.setRowVisible(dialog.notes_edit, False)
    dialog.layout().activate()
    assert dialog.overwrite_check_box.geometry() == geometry
    dialog.reject()


def test_export_dialog_rejects_the_source_directory(user_at_walls, walls):
    user_at_walls.press_keys("Ctrl+E")
    dialog = user_at_walls.wait_for_dialog()
    dialog.directory_edit.setText(str(walls.path.parent))
    user_at_walls.wait_until(lambda: "would replace the scan" in dialog.error_label.text())
    assert not dialog.accept_button.isEnabled()
    dialog.reject()


def test_class_editor_rejects_a_duplicate_name_and_swaps_keys(user_at_walls):
    user = user_at_walls
    user.press_keys("F2")
    dialog = user.wait_for_dialog()
    dialog.name_edit.setText("Window")
    dialog.accept_button.click()
    assert dialog.isVisible()
    assert "Two classes have the name" in dialog.error_label.text()
    dialog.name_edit.setText("brick")
    dialog.code_spin_box.setValue(40)
    dialog.key_combo.setCurrentText("2")
    user.submit_dialog(dialog)
    assert list_classes(user) == [("2", "brick", 40), ("1", "window", 65)]


def test_merge_and_delete_actions_update_the_labels(user_at_walls):
    user = user_at_walls
    user.click_pixels(user.project_position(4, 0, 2))
    user.trigger_action("Merge it into…")
    user.submit_dialog(user.wait_for_dialog())
    assert user.project.get_labels(1).class_id.tolist() == [2]
    assert user.workspace.editor.active_class.name == "window"
    user.trigger_action("Delete it")
    user.click_pixels(user.project_position(4, 0, 2))
    assert not user.get_labels().any()
    assert "There are no classes yet" in user.warning_text


def test_class_list_and_clicks_round_trip_through_csv(user_at_walls, tmp_path):
    user = user_at_walls
    user.click_pixels(*user.project_wall_points((2, 2), (4, 2)))
    labels, classes = user.get_labels() > 0, list_classes(user)
    user.trigger_file_action("Export the class list…", tmp_path / "classes.csv")
    user.trigger_file_action("Export clicks…", tmp_path / "clicks.csv")
    user.press_keys(*["Ctrl+Z"] * 4)
    assert not list_classes(user)
    user.trigger_file_action("Import a class list…", tmp_path / "classes.csv")
    user.trigger_file_action("Import clicks…", tmp_path / "clicks.csv")
    assert list_classes(user) == classes
    assert np.array_equal(user.get_labels() > 0, labels)


def test_class_name_with_markup_is_shown_as_plain_text(user_at_walls):
    user, name = user_at_walls, "<b>R&D</b>"
    user.click_pixels(user.project_position(4, 0, 2))
    user.add_class(name)
    panel = user.window.panels["Classes"]
    assert panel.tree.topLevelItem(2).text(1) == name
    assert "&lt;b&gt;R&amp;D" in panel.tree.topLevelItem(2).toolTip(1)
    name_labels = user.wait_until(
        lambda: [label for label in user.window.findChildren(QLabel) if name in label.text()]
    )
    assert all(label.textFormat() == Qt.TextFormat.PlainText for label in name_labels)


def test_class_list_import_keeps_preset_codes_and_the_export_is_recognised(user, walls, tmp_path):
    user.open_paths(walls.path)
    user.trigger_action("ZAHA: Facades in fine detail (LoFG3)")
    (tmp_path / "more.csv").write_text("name,code\ndrainpipe,65\n")
    user.trigger_file_action("Import a class list…", tmp_path / "more.csv")
    names = [user.project.scheme[2].name, "drainpipe"]
    for name, x in zip(names, (2, 4)):
        user.workspace.select_class(user.project.scheme.find(name).id)
        user.click_pixels(user.project_position(x, 0, 2))
    user.export_scans(tmp_path / "out")
    assert user.workspace.import_export.default_report_path == str(tmp_path / "out" / "report.html")
    codes = np.array(laspy.read(tmp_path / "out/walls.las").classification)
    written_codes = [
        int(codes[user.get_labels() == user.project.scheme.find(name).id][0]) for name in names
    ]
    assert min(written_codes) >= 64
    (tmp_path / "out/legend.csv").unlink()
    user.workspace.scan_list.add_scans([tmp_path / "out/walls.las"])
    suggested_names = {
        source.code: combo.currentText()
        for source, combo in user.wait_for_dialog().name_combos.items()
    }
    assert [suggested_names[code] for code in written_codes] == names


def test_new_project_focuses_the_class_name_field_until_a_preset_is_applied(user, walls):
    user.controller.open_paths([walls.path])
    user.activate_window()
    user.press_keys("L")
    assert user.window.panels["Classes"].name_edit.text().lower() == "l"
    user.press_keys("Backspace")
    user.trigger_action("ZAHA: Facades in fine detail (LoFG3)")
    user.press_keys("L")
    assert user.workspace.editor.settings.tool == "Lasso"
