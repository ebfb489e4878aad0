"""Blind audits, their export and report, and the Quality panel."""

import json

import numpy as np
import pytest
from PySide6.QtCore import Qt

from mpg.project import NO_CLASS, UNANSWERED
from mpg.scans import read_field
from mpg_annotator.model.controllers import quality
from mpg_annotator.model.controllers.quality import summarise_quality

CLASS_NAMES = ("<script>", "=1+1")


@pytest.fixture
def user_with_preview(assisted_user, walls):
    user = assisted_user
    user.open_paths(walls.path, classes=CLASS_NAMES)
    user.press_keys("1")
    user.click_pixels(*user.project_wall_points((1, 2), (4, 4), (4, 1)))
    user.press_keys("2")
    user.click_pixels(user.project_position(2, -2, 0), user.project_position(6, -1.5, 0))
    user.wait_for_workers()
    user.workspace.audit.set_question_count(8)
    return user


def get_answers(user):
    return user.project.audit_table.audits[-1].questions["answer"].tolist()


def test_keyboard_audit_hides_labels_and_calibrates_the_export_and_report(
    user_with_preview, walls, tmp_path
):
    user, panel = user_with_preview, user_with_preview.window.panels["Quality"]
    user.scene.set_colour_mode("classification")
    user.wait_until_idle()
    user.press_keys("H", "U")
    assert user.window.audit_card.isVisible()
    assert not user.window.question_card.isVisible()
    user.press_keys("Q", "Q", "I")
    user.move_mouse(user.scene.camera.project_points(user.workspace.review.hit.position)[0, :2])
    user.wait_until(lambda: user.input_overlay.hover_details)
    assert [heading for heading, _ in user.input_overlay.hover_details] == ["XYZ"]
    (layer,) = user.scene.render_data.layers
    assert not user.scene.render_data.legends
    assert len(layer.point_indices) > len(walls.xyz) / 2
    assert len(np.unique(layer.appearance[:, :3], axis=0)) <= 5, "only the scan's own colours"

    user.press_keys("Space", "2", "Ctrl+Z", "Return")
    assert get_answers(user)[:3] == [NO_CLASS, UNANSWERED, UNANSWERED]
    user.press_keys("Escape")
    user.click_pixels(user.scene.camera.project_points(user.scene.camera.target)[0, :2])
    assert "7 questions left" in user.warning_text
    assert len(user.project.get_labels(1)) == 5
    user.press_keys("Escape", "U")
    while user.project.open_audit:
        assert user.window.audit_card.title_label.text().startswith(
            f" {user.workspace.audit.question_index + 1} of 8"
        )
        user.press_keys("2" if walls.floor_mask[user.workspace.review.hit.point_index] else "1")
    assert not user.window.audit_card.isVisible()
    assert len(user.project.get_labels(1)) == 5

    user.wait_for_workers()
    user.wait_until(lambda: "fitted to 7 audit answers" in panel.confidence_label.text())
    assert "by 7 random answers" in panel.accuracy_label.text()
    assert panel.histogram.fractions.any()
    assert tuple(label_class.name for label_class, _ in panel.class_list.items) == CLASS_NAMES
    tooltip = panel.class_list.item_model.index(0).data(Qt.ItemDataRole.ToolTipRole)
    assert "&lt;script&gt;" in tooltip and "<script>" not in tooltip

    user.press_keys("Ctrl+E")
    dialog = user.wait_for_dialog()
    dialog.directory_edit.setText(str(tmp_path / "out"))
    dialog.confidence_combo.setCurrentIndex(4)
    dialog.confidence_combo.activated.emit(4)
    user.submit_dialog(dialog)
    exported_path, confidence = tmp_path / "out" / "walls.las", user.project.labelling(1).confidence
    assert np.array_equal(read_field(exported_path, "confidence"), confidence)
    assert np.any(confidence < 0.95)
    assert np.array_equal(read_field(exported_path, "classification") == 0, confidence < 0.95)

    user.trigger_file_action("Report…", tmp_path / "report.html")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["accuracy"]["accuracy"]["count"] == 7
    assert report["scans"][0]["copy"]["left_unclassified"] == np.sum(confidence < 0.95)


def test_mistakes_of_an_ended_audit_can_be_visited_and_corrected(user_with_preview):
    user, panel = user_with_preview, user_with_preview.window.panels["Quality"]
    user.press_keys("U")
    point_index = user.workspace.review.hit.point_index
    class_ids = user.project.labelling(1).class_id
    other_class_id = 3 - int(class_ids[point_index])
    user.press_keys(str(other_class_id))
    user.press_keys(str(class_ids[user.workspace.review.hit.point_index]))
    assert not panel.mistake_list.items
    user.trigger_action("End the audit")
    (mistake,) = user.wait_until(lambda: panel.mistake_list.items)
    assert mistake.answered_class.id == other_class_id
    panel.parent().parent().ensureWidgetVisible(panel.mistake_list)
    user.click_pixels((60, 15), widget=panel.mistake_list)
    assert user.workspace.review.hit.point_index == point_index
    user.press_keys("Return")
    assert user.get_labels()[point_index] == other_class_id
    assert user.workspace.review.question is None
    user.wait_until(lambda: not panel.mistake_list.items)


def test_open_audit_survives_reopening_and_imports_answers_from_csv(
    user_with_preview, walls, tmp_path
):
    user, csv_path = user_with_preview, tmp_path / "audit.csv"
    user.press_keys("U", "2")
    user.controller.show_welcome()
    user.open_paths(walls.path)
    assert get_answers(user)[:2] == [2, UNANSWERED]
    assert not user.scene.render_data.legends
    user.trigger_file_action("Export its questions…", csv_path)
    header, first_row, *other_rows = csv_path.read_text().splitlines()
    assert first_row.endswith(",'=1+1")
    csv_path.write_text("\n".join([header, *(line + CLASS_NAMES[0] for line in other_rows)]))
    user.trigger_file_action("Import its answers…", csv_path)
    assert get_answers(user) == [2] + [1] * 7 and user.project.open_audit is None
    assert user.scene.render_data.legends and not user.warning_text


def test_quality_is_computed_only_when_its_tab_is_visible(user_at_walls, monkeypatch):
    user, calls = user_at_walls, []
    monkeypatch.setattr(
        quality,
        "summarise_quality",
        lambda *arguments: calls.append(1) or summarise_quality(*arguments),
    )
    user.click_pixels(user.project_position(4, 0, 2))
    user.press_keys("Home")
    assert not calls
    user.window.docks["Quality"].raise_()
    user.wait_until(
        lambda: "Nothing is predicted" in user.window.panels["Quality"].confidence_label.text()
    )
    assert calls == [1]
