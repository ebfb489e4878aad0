"""The prompt for classes that scan files already contain, and their import."""

import threading

import laspy
import numpy as np
import pytest
from PySide6.QtWidgets import QApplication

from mpg.project import Origin, Project, Stroke
from mpg.project.presets import load_presets
from mpg.scans import read_field
from mpg.workflows.export import ExportOptions, export_project
from mpg_annotator.model.controllers import existing_classes
from mpg_annotator.model.scan_import.class_policy import CLASS_POLICY_KEY, ClassPolicy, ClassUsage

PRODUCER_CODES = (6, 1, 64, 2)


def get_class_names(dialog):
    return {source.code: combo.currentText() for source, combo in dialog.name_combos.items()}


def set_class_name(dialog, code, name):
    next(
        combo for source, combo in dialog.name_combos.items() if source.code == code
    ).setCurrentText(name)


def get_label_codes(user, scan_id=1):
    """Return each point's labelled class code, or 0 for an unlabelled point."""
    codes = np.zeros(user.project.scheme.last_id + 1, int)
    for label_class in user.project.scheme:
        codes[label_class.id] = label_class.code
    return codes[user.get_labels(scan_id)]


@pytest.fixture
def open_classified(user, write_walls):
    """Return a function that opens one tile for each set of codes, and returns the tiles."""

    def open_tiles(*code_sets):
        tiles = [
            write_walls(f"tile{index}.las", x_offset=50 * index, codes=codes)
            for index, codes in enumerate(code_sets)
        ]
        user.controller.open_paths([tile.path for tile in tiles])
        return tiles

    return open_tiles


@pytest.mark.parametrize("batch_point_count", [1, existing_classes.BATCH_POINT_COUNT])
def test_one_import_preserves_the_classes_of_every_tile_in_the_export(
    user, open_classified, tmp_path, monkeypatch, batch_point_count
):
    monkeypatch.setattr(existing_classes, "BATCH_POINT_COUNT", batch_point_count)
    tiles = open_classified((6, 1, 6, 2), (0, 0, 0, 0), PRODUCER_CODES, (5, 7, 5, 2))
    dialog = user.wait_for_dialog()
    assert get_class_names(dialog) == {
        1: "unclassified",
        2: "ground",
        5: "high vegetation",
        6: "building",
        7: "",
        64: "class 64",
    }
    user.submit_dialog(dialog)
    assert user.export_scans(tmp_path / "out") == []
    for tile in tiles:
        exported = laspy.read(tmp_path / "out" / tile.path.name).classification
        assert np.array_equal(exported, laspy.read(tile.path).classification)
    user.trigger_action("Close the project")
    user.open_paths(tiles[0].path)
    user.assert_no_dialog()


@pytest.mark.parametrize("codes", [(0, 0, 0, 0), (1, 0, 1, 1), (1, 7, 18, 1)])
def test_scan_with_only_unclassified_points_and_noise_does_not_prompt(user, open_classified, codes):
    open_classified(codes)
    user.assert_no_dialog()
    assert not user.get_labels().any()


def test_later_scans_use_the_stored_mapping_and_only_a_new_code_prompts(
    user, open_classified, write_walls
):
    (tile,) = open_classified(PRODUCER_CODES)
    dialog = user.wait_for_dialog()
    set_class_name(dialog, 1, "")
    set_class_name(dialog, 64, "pane")
    user.submit_dialog(dialog)
    scheme = user.project.scheme
    user.workspace.classes.merge_classes(scheme.find("pane").id, into=scheme.find("building").id)
    user.trigger_action("Close the project")
    user.open_paths(tile.path)
    user.workspace.scan_list.add_scans(
        [write_walls("same.las", x_offset=50, codes=PRODUCER_CODES).path]
    )
    user.assert_no_dialog()
    assert np.array_equal(
        get_label_codes(user, 2), 6 * (tile.front_mask | tile.pane_mask) + 2 * tile.floor_mask
    )

    user.workspace.scan_list.add_scans(
        [write_walls("water.las", x_offset=99, codes=(6, 1, 64, 9)).path]
    )
    dialog = user.wait_for_dialog()
    assert get_class_names(dialog) == {1: "", 6: "building", 9: "water", 64: "building"}
    user.submit_dialog(dialog)
    assert np.array_equal(get_label_codes(user, 3) == 9, tile.floor_mask)


def test_ignore_policy_is_stored_and_applies_to_later_scans(
    user, open_classified, write_walls, tmp_path
):
    (tile,) = open_classified(PRODUCER_CODES)
    dialog = user.wait_for_dialog()
    user.click_in_dialog(dialog.usage_buttons[ClassUsage.IGNORE])
    user.submit_dialog(dialog)
    user.trigger_action("Close the project")
    user.open_paths(tile.path, classes=["wall"])
    user.workspace.scan_list.add_scans(
        [write_walls("later.las", x_offset=50, codes=(3, 4, 5, 2)).path]
    )
    user.assert_no_dialog()
    assert not user.get_labels(1).any() and not user.get_labels(2).any()
    assert user.export_scans(tmp_path / "out") == []


def test_export_needs_consent_after_a_postponed_or_undone_import(user, open_classified, tmp_path):
    (tile,) = open_classified(PRODUCER_CODES)
    expected = ["Yes, replace the existing classes of tile0.las"]
    user.click_in_dialog(user.wait_for_dialog().cancel_button)
    user.activate_window()
    user.add_class("wall")
    user.window.viewer.setFocus()
    assert user.export_scans(tmp_path / "postponed") == expected
    user.trigger_action("Close the project")
    user.controller.open_paths([tile.path])
    user.submit_dialog(user.wait_for_dialog())
    user.trigger_action("Undo")
    assert not user.get_labels().any()
    assert user.export_scans(tmp_path / "undone") == expected


def test_pending_class_check_blocks_the_export_but_not_the_window(
    user, open_classified, monkeypatch, tmp_path
):
    may_continue, summarise_classes = threading.Event(), existing_classes.summarise_classes

    def summarise_when_allowed(*arguments):
        assert may_continue.wait(timeout=120)
        return summarise_classes(*arguments)

    monkeypatch.setattr(existing_classes, "summarise_classes", summarise_when_allowed)
    try:
        open_classified(PRODUCER_CODES)
        user.wait_until(lambda: user.scene.render_data.layers)
        user.workspace.classes.add_class("wall")
        user.find_action("Export…").trigger()
        dialog = user.wait_for_dialog()
        user.wait_until(lambda: dialog.plan)
        assert not dialog.accept_button.isEnabled()
    finally:
        may_continue.set()
    user.wait_until(dialog.replace_classes_check_box.isVisible)
    assert QApplication.activeModalWidget() is dialog
    assert not dialog.accept_button.isEnabled()
    dialog.reject()
    assert get_class_names(user.wait_for_dialog())[2] == "ground"


@pytest.mark.parametrize("is_protected", [False, True])
def test_import_action_reimports_all_scans_and_keeps_clicks(user, open_classified, is_protected):
    tile, _ = open_classified(PRODUCER_CODES, PRODUCER_CODES)
    user.submit_dialog(user.wait_for_dialog())
    clicked_point = int(np.flatnonzero(tile.back_mask)[0])
    user.project.click(2, clicked_point, user.project.scheme.find("building").id)
    user.trigger_action("Import the file's classes…")
    dialog = user.wait_for_dialog()
    for code in (1, 6, 64):
        set_class_name(dialog, code, "")
    dialog.protect_check_box.setChecked(is_protected)
    user.submit_dialog(dialog)
    expected = 2 * tile.floor_mask
    assert np.array_equal(get_label_codes(user, 1), expected)
    expected[clicked_point] = 6
    assert np.array_equal(get_label_codes(user, 2), expected)
    user.window.viewer.setFocus()
    user.press_keys("G", "1")
    user.click_pixels(user.project_position(4, -2, 0))
    assert (get_label_codes(user, 1)[tile.floor_mask] == 2).all() == is_protected

    user.trigger_action("Import the file's classes…")
    dialog = user.wait_for_dialog()
    user.click_in_dialog(dialog.usage_buttons[ClassUsage.IGNORE])
    user.submit_dialog(dialog)
    assert user.project.get_labels(2).point_indices.tolist() == [clicked_point]


@pytest.mark.parametrize("name", ["ZAHA", "S3DIS", "ASPRS"], ids=["from 1", "from 0", "LAS codes"])
def test_every_export_of_a_preset_imports_as_the_same_classes(user, walls, tmp_path, name):
    """The exports with a legend go first, as they must work in a project without the preset."""
    (preset,) = (preset for preset in load_presets() if preset.name == name)
    expected_names = np.resize(["", *(row.name for row in preset.classes)], len(walls.xyz))
    variants = [ExportOptions(), ExportOptions(native_codes=True), ExportOptions("ply")]
    with Project.create(tmp_path / "source") as project:
        scan_id, scheme = project.add_scan(walls.path).id, preset.apply_to(project.scheme)
        strokes = [
            Stroke(
                scan_id,
                np.flatnonzero(expected_names == label_class.name),
                label_class.id,
                Origin.STROKE,
            )
            for label_class in scheme
        ]
        project.edit("Label", strokes, scheme)
        paths = [
            export_project(project, tmp_path / f"export{index}", options)[0]
            for index, options in enumerate(variants)
        ]

    def assert_imported_names(scan_id):
        names = {label_class.id: label_class.name for label_class in user.project.scheme}
        assert np.array_equal(
            [names.get(class_id, "") for class_id in user.get_labels(scan_id)], expected_names
        )

    user.controller.open_paths(paths)
    user.submit_dialog(user.wait_for_dialog())
    for scan_id in user.project.scans:
        assert_imported_names(scan_id)

    user.controller.open_project(tmp_path / "target", create=True)
    user.workspace.classes.apply_preset(preset)
    for path in paths:
        path.with_name("legend.csv").unlink()
    user.workspace.scan_list.add_scans(paths)
    user.submit_dialog(user.wait_for_dialog())
    assert len(user.project.scans) == len(paths)
    for scan_id in user.project.scans:
        assert_imported_names(scan_id)


def test_standard_las_codes_are_not_read_as_the_native_codes_of_a_preset(user, walls, write_walls):
    user.open_paths(walls.path)
    user.trigger_action("S3DIS: Rooms and furniture")
    user.workspace.scan_list.add_scans(
        [write_walls("aerial.las", x_offset=50, codes=(6, 0, 7, 2)).path]
    )
    assert get_class_names(user.wait_for_dialog()) == {0: "", 2: "ground", 6: "building", 7: ""}


def test_code_0_is_a_class_outside_las(user, walls):
    path = walls.path.with_suffix(".csv")
    table = np.column_stack([walls.xyz, walls.floor_mask.astype(int) - walls.pane_mask])
    np.savetxt(path, table, "%.3f,%.3f,%.3f,%d", header="x,y,z,label", comments="")
    user.controller.open_paths([path])
    dialog = user.wait_for_dialog()
    assert get_class_names(dialog) == {-1: "", 0: "class 0", 1: "class 1"}
    user.submit_dialog(dialog)
    assert np.array_equal(user.get_labels(), read_field(path, "classification") + 1)


def test_large_scans_are_checked_and_imported_in_another_process(
    user, open_classified, monkeypatch
):
    monkeypatch.setattr("mpg_annotator.tasks.subprocess_call.MIN_SUBPROCESS_POINTS", 0)
    monkeypatch.setattr(laspy.LasReader, "read_points", None)
    (tile,) = open_classified((0, 0, 0, 2))
    user.submit_dialog(user.wait_for_dialog())
    assert np.array_equal(get_label_codes(user), 2 * tile.floor_mask)
    assert user.project.settings[CLASS_POLICY_KEY] == {
        "usage": "labels",
        "protected": False,
        "classes": [
            {"code": 0, "name": "no class", "class_id": 0},
            {"code": 2, "name": "ground", "class_id": 1},
        ],
        "scans": {"1": "labels"},
    }


@pytest.mark.parametrize(
    "changes",
    [{"usage": "other"}, {"scans": []}, {"classes": [{"code": 2, "name": "", "class_id": 2**20}]}],
)
def test_malformed_policy_loads_as_the_default(changes):
    stored = ClassPolicy(ClassUsage.IGNORE).to_json()
    assert ClassPolicy.from_json(stored).usage is ClassUsage.IGNORE
    assert ClassPolicy.from_json(stored | changes) == ClassPolicy()
