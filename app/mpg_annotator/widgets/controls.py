"""Small widgets and layout helpers. All of them show user text as plain text, never as markup."""

import html
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from PySide6.QtCore import QAbstractListModel, QRectF, QSignalBlocker, QSize, Qt
from PySide6.QtGui import QAction, QColor, QIcon, QPainter, QPixmap
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLabel,
    QListView,
    QMenu,
    QPushButton,
    QSlider,
    QStyle,
    QStyledItemDelegate,
    QToolButton,
    QVBoxLayout,
    QWidget,
)

from mpg_annotator.theme import get_colour, get_icon

Role = Qt.ItemDataRole
Widget = TypeVar("Widget", bound=QWidget)


def disable_click_focus(widget: Widget) -> Widget:
    """Make `widget` focusable by Tab only, so a click keeps the focus in the view; return it."""
    widget.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    return widget


def create_label(text: str = "", style: str = "", *, wrap: bool = False) -> QLabel:
    """Return a plain-text label. `style` is an object name that window.qss selects."""
    label = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    label.setObjectName(style)
    return label


def create_section_heading(text: str) -> QLabel:
    """Return a heading label with a top margin that separates it from the previous section."""
    label = create_label(text, "heading")
    label.setContentsMargins(0, 12, 0, 0)
    return label


def format_tooltip(text: str) -> str:
    """Return `text` as escaped HTML, so that a tooltip shows it literally and wraps it."""
    return f"<p>{html.escape(text)}</p>".replace("\n", "<br>") if text else ""


def escape_mnemonics(text: str) -> str:
    """Double each ampersand, which Qt would otherwise read as a mnemonic marker."""
    return text.replace("&", "&&")


def format_count(count: int) -> str:
    """Return `count` in a short form, such as "9,999", "12k" or "1.5M"."""
    if count >= 999_500:
        return f"{count / 1e6:.1f}M"
    return f"{count / 1e3:.0f}k" if count >= 10_000 else f"{count:,}"


@cache
def create_swatch(colour: str) -> QIcon:
    """Return an icon of a rounded square filled with the "#RRGGBB" `colour`."""
    pixmap = QPixmap(48, 48)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(QColor(0, 0, 0, 90))
        painter.setBrush(QColor(colour))
        painter.drawRoundedRect(QRectF(4, 4, 40, 40), 10, 10)
    icon = QIcon(pixmap)
    icon.addPixmap(pixmap, QIcon.Mode.Selected)  # Otherwise a selected row tints the swatch.
    return icon


def create_column(
    parent: QWidget, *items: QWidget | QHBoxLayout | None, margin: int = 10
) -> QVBoxLayout:
    """Give `parent` a vertical layout of `items` and return it. None adds a stretch."""
    layout = QVBoxLayout(parent)
    layout.setContentsMargins(margin, margin, margin, margin)
    _fill_layout(layout, items)
    return layout


def create_row(*items: QWidget | None) -> QHBoxLayout:
    """Return a horizontal layout of `items`. None adds a stretch."""
    layout = QHBoxLayout()
    _fill_layout(layout, items)
    return layout


def _fill_layout(
    layout: QVBoxLayout | QHBoxLayout, items: Sequence[QWidget | QHBoxLayout | None]
) -> None:
    """Append each widget, nested layout or stretch (None) in `items` to `layout`."""
    layout.setSpacing(6)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QWidget):
            layout.addWidget(item)
        else:
            layout.addLayout(item)


def create_tool_button(action: QAction, *, show_text: bool = False) -> QToolButton:
    """Return a tool button that triggers `action` and mirrors its icon and state."""
    button = disable_click_focus(QToolButton())
    button.setDefaultAction(action)
    if show_text:
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
    return button


def create_menu_button(menu: QMenu, icon_name: str, tooltip: str) -> QToolButton:
    """Return an icon button that opens `menu`."""
    button = disable_click_focus(QToolButton())
    button.setIcon(get_icon(icon_name))
    button.setToolTip(tooltip)
    button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
    button.setMenu(menu)
    return button


def create_button(text: str, on_clicked: Callable[[], object], style: str = "") -> QPushButton:
    """Return a push button that calls `on_clicked` without arguments.

    `style` is an object name that window.qss selects.
    """
    button = disable_click_focus(QPushButton(escape_mnemonics(text), autoDefault=False))
    button.setObjectName(style)
    button.clicked.connect(lambda: on_clicked())
    return button


def create_check_box(action: QAction) -> QCheckBox:
    """Return a check box that triggers the checkable `action` and mirrors its state."""
    check_box = disable_click_focus(QCheckBox(action.text()))
    check_box.setToolTip(action.toolTip())

    def copy_action_state() -> None:
        """Copy the action's checked and enabled state to the check box."""
        check_box.setChecked(action.isChecked())
        check_box.setEnabled(action.isEnabled())

    check_box.clicked.connect(action.trigger)
    check_box.clicked.connect(copy_action_state)
    action.changed.connect(copy_action_state)
    copy_action_state()
    return check_box


class Card(QFrame):
    """Frames content that is shown on top of the 3D view. It is initially hidden."""

    def __init__(self, style: str = "card") -> None:
        super().__init__()
        self.setObjectName(style)
        self.hide()


class ValueComboBox(QComboBox):
    """Lists (text, value) options, and calls `on_selected(value)` only for the user's choices."""

    def __init__(self, on_selected: Callable[[Any], object]) -> None:
        super().__init__(maxVisibleItems=20, minimumContentsLength=10)
        disable_click_focus(self)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self._options: list[tuple[str, Any]] = []
        self.activated.connect(lambda index: on_selected(self._options[index][1]))

    @property
    def value(self) -> Any:
        return self._options[self.currentIndex()][1]

    def set_options(self, options: Sequence[tuple[str, Any]], current_value: Any) -> None:
        """Replace the options, and select `current_value` or else the first option."""
        if list(options) != self._options:
            self._options = list(options)
            self.clear()
            self.addItems([text for text, _ in options])
        values = [value for _, value in options]
        self.setCurrentIndex(values.index(current_value) if current_value in values else 0)


class LabelledSlider(QWidget):
    """Shows a title, a formatted value and a slider that moves in steps of 0.01."""

    def __init__(
        self,
        title: str,
        limits: tuple[float, float],
        format_value: Callable[[float], str],
        on_changed: Callable[[float], object],
    ) -> None:
        super().__init__()
        self._format_value, self._value_label = format_value, create_label(style="muted")
        self.slider = disable_click_focus(QSlider(Qt.Orientation.Horizontal))
        self.slider.setAccessibleName(title)
        self.slider.setRange(*(round(100 * limit) for limit in limits))
        self.slider.valueChanged.connect(lambda value: on_changed(value / 100))
        heading = create_row(create_label(title), None, self._value_label)
        create_column(self, heading, self.slider, margin=0).setSpacing(0)

    def set_value(self, value: float) -> None:
        """Show `value` without calling `on_changed`."""
        self._value_label.setText(self._format_value(value))
        with QSignalBlocker(self.slider):
            self.slider.setValue(round(100 * value))


@dataclass(frozen=True)
class ListItem:
    """Holds the title, the detail text, the icon and the tooltip of one `ItemListView` row."""

    title: str
    detail: str
    icon: QIcon
    tooltip: str = ""


class ItemListView(QListView):
    """Lists items in rows of `line_count` lines, calling `describe_item` only for visible rows."""

    def __init__(self, describe_item: Callable[[Any], ListItem], line_count: int = 2) -> None:
        super().__init__(uniformItemSizes=True)
        self.line_count = line_count
        disable_click_focus(self).setMouseTracking(True)
        self.item_model = _ItemListModel(self, describe_item)
        self.setModel(self.item_model)
        self.setItemDelegate(_ListItemDelegate(self))
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)

    @property
    def items(self) -> list[Any]:
        return self.item_model.items

    def set_items(self, items: Sequence[Any]) -> None:
        """Replace the items if they differ, and repaint the visible rows."""
        if list(items) != self.items:
            self.item_model.beginResetModel()
            self.item_model.items = list(items)
            self.item_model.endResetModel()
        self.viewport().update()


class _ItemListModel(QAbstractListModel):
    """Exposes a Python list as a Qt model with tooltips and accessible text."""

    def __init__(self, parent: QWidget, describe_item: Callable[[Any], ListItem]) -> None:
        super().__init__(parent)
        self.items: list[Any] = []
        self.describe_item = describe_item

    def rowCount(self, parent: Any = None) -> int:
        """Return the number of items."""
        return len(self.items)

    def data(self, index: Any, role: int = Role.DisplayRole) -> str | None:
        """Return a row's tooltip or accessible text. The delegate draws the visible text."""
        if role not in (Role.AccessibleTextRole, Role.ToolTipRole):
            return None
        item = self.describe_item(self.items[index.row()])
        return (
            format_tooltip(item.tooltip)
            if role == Role.ToolTipRole
            else f"{item.title}, {item.detail}"
        )


class _ListItemDelegate(QStyledItemDelegate):
    """Paints a `ListItem` as an icon beside its title and the lines of its detail."""

    def sizeHint(self, option: Any, index: Any) -> QSize:
        """Return a row size that fits the view's `line_count` lines of text."""
        return QSize(0, option.widget.line_count * (option.fontMetrics.height() + 1) + 10)

    def paint(self, painter: QPainter, option: Any, index: Any) -> None:
        """Draw the background, icon and elided text of the row at `index`."""
        view = option.widget
        item = view.item_model.describe_item(view.items[index.row()])
        view.style().drawPrimitive(
            QStyle.PrimitiveElement.PE_PanelItemViewItem, option, painter, view
        )
        rectangle, metrics = option.rect, option.fontMetrics
        item.icon.paint(painter, rectangle.x() + 6, rectangle.center().y() - 8, 18, 18)
        text_rectangle = rectangle.adjusted(32, 5, -4, 0)
        detail_lines = [(line, "muted") for line in item.detail.splitlines()]
        for text, role in [(item.title, "text"), *detail_lines]:
            painter.setPen(get_colour(role))
            painter.drawText(
                text_rectangle,
                metrics.elidedText(text, Qt.TextElideMode.ElideMiddle, text_rectangle.width()),
            )
            text_rectangle.translate(0, metrics.height() + 1)
