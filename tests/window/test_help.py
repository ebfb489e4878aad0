"""The manual and the About box of the Help menu."""

from importlib.metadata import version

from PySide6.QtCore import Qt, QUrl
from PySide6.QtTest import QTest

from mpg_annotator.dialogs.help import ManualDialog


def test_manual_follows_links_and_searches_and_about_gives_the_version(user, tmp_path):
    user.controller.open_project(tmp_path / "new", create=True)
    user.trigger_action("Manual")
    dialog = user.window.findChild(ManualDialog)
    assert dialog.page_combo.currentText() == "The window"
    dialog.browser.anchorClicked.emit(QUrl("files.md#noise"))
    assert dialog.browser.textCursor().block().text() == "Noise"
    assert dialog.page_combo.value.fileName() == "files.md"
    QTest.keyClicks(dialog.search_edit, "laz")
    QTest.keyClick(dialog.search_edit, Qt.Key.Key_Return)
    assert dialog.browser.textCursor().selectedText().lower() == "laz"
    dialog.close()

    user.trigger_action("About")
    box = user.wait_for_dialog()
    assert box.text() == f"MPG Annotator {version('mpg-annotator')}"
    box.close()
