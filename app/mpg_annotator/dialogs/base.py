"""The base class of the form dialogs."""

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QFormLayout, QWidget

from mpg.errors import MpgError, format_error
from mpg_annotator.widgets import controls

Button = QDialogButtonBox.StandardButton


class FormDialog(QDialog):
    """Shows rows of fields above an error label and the accept and cancel buttons."""

    def __init__(
        self,
        parent: QWidget,
        title: str,
        accept_text: str,
        *,
        width: int = 380,
        cancel_text: str = "Cancel",
    ) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.setMinimumWidth(width)
        self.error_label = controls.create_label(style="warning", wrap=True)
        self.error_label.hide()
        buttons = QDialogButtonBox(Button.Cancel)
        self.cancel_button = buttons.button(Button.Cancel)
        self.cancel_button.setText(cancel_text)
        self.cancel_button.setAutoDefault(False)
        self.accept_button = buttons.addButton(accept_text, QDialogButtonBox.ButtonRole.AcceptRole)
        self.accept_button.setDefault(True)
        buttons.accepted.connect(self._apply_and_close)
        buttons.rejected.connect(self.reject)
        self._layout = layout = controls.create_column(self, self.error_label, buttons, margin=16)
        self.form_layout = QFormLayout(verticalSpacing=8)
        layout.insertLayout(0, self.form_layout)
        layout.setSpacing(12)

    def apply_changes(self) -> None:
        """Apply the fields' values. Raise `MpgError` or `OSError` to keep the dialog open."""
        raise NotImplementedError

    def show_error(self, text: str) -> None:
        """Show `text` above the buttons, growing the dialog to fit. Empty text hides the label."""
        self.error_label.setText(text)
        self.error_label.setVisible(bool(text))
        self._layout.activate()  # Otherwise `heightForWidth` uses the previous texts.
        self.resize(self.width(), max(self.height(), self.heightForWidth(self.width())))

    def _apply_and_close(self) -> None:
        """Call `apply_changes`, then close the dialog or show the error that it raised."""
        try:
            self.apply_changes()
        except (MpgError, OSError) as error:
            self.show_error(format_error(error))
        else:
            self.accept()
