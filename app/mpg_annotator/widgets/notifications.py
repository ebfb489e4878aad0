"""Status messages that time out, and warnings that stay until they are dismissed."""

from typing import TYPE_CHECKING

from PySide6.QtCore import Qt, QTimer

from mpg_annotator.theme import get_icon
from mpg_annotator.widgets import controls

if TYPE_CHECKING:  # The welcome window imports this module, and needs no session.
    from mpg_annotator.model.session import Message

MILLISECONDS_PER_CHARACTER, MIN_DISPLAY_MILLISECONDS = 70, 2000
MAX_VISIBLE_WARNINGS = 3
WARNING_WIDTH_PIXELS = 440


class Toast(controls.Card):
    """Shows a status message for a few seconds, and lets mouse events pass through."""

    def __init__(self) -> None:
        super().__init__()
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.text_label = controls.create_label()
        controls.create_column(self, self.text_label, margin=7)
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self.hide)

    def show_message(self, message: "Message") -> None:
        """Show `message`, unless it is a warning, for a time proportional to its length."""
        if not message.is_warning:
            max_width = self.parentWidget().width() - 60  # type: ignore[union-attr]
            self.text_label.setText(
                self.fontMetrics().elidedText(message.text, Qt.TextElideMode.ElideMiddle, max_width)
            )
            self.show()
            self._timer.start(
                max(MILLISECONDS_PER_CHARACTER * len(message.text), MIN_DISPLAY_MILLISECONDS)
            )


class WarningBanner(controls.Card):
    """Shows queued warnings, up to `MAX_VISIBLE_WARNINGS` at a time, until they are dismissed."""

    def __init__(self) -> None:
        super().__init__("warning_banner")
        self.messages: list[str] = []
        self._text_label, icon_label = controls.create_label(wrap=True), controls.create_label()
        self._text_label.setFixedWidth(WARNING_WIDTH_PIXELS)
        self._text_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._text_label.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        icon_label.setPixmap(get_icon("alert", "warning").pixmap(20, 20))
        self._dismiss_button = controls.create_button("", self.dismiss_messages)
        controls.create_column(
            self, controls.create_row(icon_label, self._text_label, self._dismiss_button), margin=9
        )

    def show_message(self, message: "Message") -> None:
        """Queue `message` if it is a warning."""
        if message.is_warning:
            self.show_warning(message.text)

    def show_warning(self, text: str) -> None:
        """Queue `text`, unless it is already queued."""
        if text not in self.messages:
            self.messages.append(text)
            self._update_widgets()

    def dismiss_messages(self) -> None:
        """Remove the visible warnings, and show the next queued ones."""
        del self.messages[:MAX_VISIBLE_WARNINGS]
        self._update_widgets()

    def _update_widgets(self) -> None:
        """Show the first queued warnings, or hide the banner if there are none."""
        self._text_label.setText("\n\n".join(self.messages[:MAX_VISIBLE_WARNINGS]))
        self._text_label.setMinimumHeight(0)
        self._text_label.setMinimumHeight(
            max(self._text_label.heightForWidth(WARNING_WIDTH_PIXELS), 0)
        )
        hidden_count = len(self.messages) - MAX_VISIBLE_WARNINGS
        self._dismiss_button.setText(f"{hidden_count} more" if hidden_count > 0 else "OK")
        self.setVisible(bool(self.messages))
