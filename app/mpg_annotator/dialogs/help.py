"""The dialogs of the Help menu: the manual, and the program's version."""

import re
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import QDesktopServices, QImage, QTextBlock, QTextCursor, QTextDocument
from PySide6.QtWidgets import QApplication, QDialog, QLineEdit, QMessageBox, QTextBrowser, QWidget

from mpg_annotator.widgets import controls

FIRST_PAGE_NAME = "window.md"
DIALOG_SIZE, MAX_IMAGE_WIDTH = (900, 720), 820  # pixels
HEADING_MARGIN_PIXELS, CELL_PADDING_PIXELS = 18, 4


def find_manual_directory() -> Path:
    """Return the directory of the manual's pages: inside a wheel's resources, or a checkout's."""
    resources = Path(str(files("mpg_resources")))
    return resources / "manual" if (resources / "manual").is_dir() else resources.parent / "docs"


def show_about(parent: QWidget) -> None:
    """Open a message box with the program's name, version and licence."""
    name = QApplication.applicationName()
    box = QMessageBox(QMessageBox.Icon.NoIcon, f"About {name}", "", parent=parent)
    box.setIconPixmap(QApplication.windowIcon().pixmap(64))
    box.setText(f"{name} {version('mpg-annotator')}")
    box.setInformativeText(
        "Labels building scans from a few clicks.\n\nFree software under the MIT licence. "
        f"It uses Qt {version('PySide6-Essentials')} under the LGPL, version 3."
    )
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    box.open()


class ManualDialog(QDialog):
    """Shows the pages of the manual, with a list of them and a search within the page."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Manual")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(*DIALOG_SIZE)
        self.browser = _MarkdownBrowser()
        self.page_combo = controls.ValueComboBox(self.browser.open_link)
        self.page_combo.setMinimumContentsLength(24)
        directory = find_manual_directory()
        self._pages = sorted(
            (_read_title(path), QUrl.fromLocalFile(path)) for path in directory.glob("*.md")
        )
        self.search_edit = QLineEdit(placeholderText="Find in this page, then Enter")
        self.search_edit.returnPressed.connect(self._find_next_match)
        back_button = controls.create_button("Back", self.browser.backward)
        self.browser.backwardAvailable.connect(back_button.setEnabled)
        self.browser.sourceChanged.connect(self._select_current_page)
        row = controls.create_row(back_button, self.page_combo, self.search_edit)
        controls.create_column(self, row, self.browser)
        self.browser.open_link(QUrl.fromLocalFile(directory / FIRST_PAGE_NAME))

    def _select_current_page(self, url: QUrl) -> None:
        """Show the title of the page at `url` in the list of pages."""
        self.page_combo.set_options(self._pages, QUrl.fromLocalFile(url.toLocalFile()))

    def _find_next_match(self) -> None:
        """Select the next occurrence of the search text, wrapping around at the page's end."""
        if not self.browser.find(self.search_edit.text()):
            self.browser.moveCursor(QTextCursor.MoveOperation.Start)
            self.browser.find(self.search_edit.text())


class _MarkdownBrowser(QTextBrowser):
    """Renders Markdown files, adding what Qt omits: anchors at headings, and scaled images."""

    def __init__(self) -> None:
        super().__init__(openLinks=False)
        self.document().setDocumentMargin(16)
        self.anchorClicked.connect(self.open_link)
        self.sourceChanged.connect(self._format_page)

    def open_link(self, link: QUrl) -> None:
        """Show the page that `link` names, or pass a web address to the system's browser."""
        url = self.source().resolved(link)
        if not url.isLocalFile():
            QDesktopServices.openUrl(url)
        elif Path(url.toLocalFile()).is_file():
            self.setSource(url)

    def loadResource(self, resource_type: int, name: QUrl | str) -> object:
        """Return the resource `name`. An image is shrunk to at most `MAX_IMAGE_WIDTH`."""
        if resource_type != QTextDocument.ResourceType.ImageResource:
            return super().loadResource(resource_type, name)
        image = QImage(self.source().resolved(QUrl(name)).toLocalFile())
        if image.width() <= MAX_IMAGE_WIDTH:
            return image
        return image.scaledToWidth(MAX_IMAGE_WIDTH, Qt.TransformationMode.SmoothTransformation)

    def _format_page(self, url: QUrl) -> None:
        """Space the page's headings and tables, and scroll to the heading that `url` names."""
        document = self.document()
        for frame in document.rootFrame().childFrames():
            if (table_format := frame.frameFormat().toTableFormat()).isValid():
                table_format.setCellPadding(CELL_PADDING_PIXELS)
                frame.setFrameFormat(table_format)
        blocks = map(document.findBlockByNumber, range(1, document.blockCount()))
        headings = [block for block in blocks if block.blockFormat().headingLevel()]
        for heading in headings:
            block_format = heading.blockFormat()
            block_format.setTopMargin(HEADING_MARGIN_PIXELS)
            QTextCursor(heading).setBlockFormat(block_format)
        for heading in headings:
            if _get_anchor_name(heading) == url.fragment():
                self.moveCursor(QTextCursor.MoveOperation.End)  # so that it scrolls to the top
                self.setTextCursor(QTextCursor(heading))


def _read_title(path: Path) -> str:
    """Return the text of the heading on the first line of the Markdown file `path`."""
    return path.read_text("utf-8").partition("\n")[0].lstrip("# ")


def _get_anchor_name(heading: QTextBlock) -> str:
    """Return the URL fragment by which Markdown links name `heading`."""
    return re.sub(r"[^\w -]", "", heading.text().lower()).replace(" ", "-")
