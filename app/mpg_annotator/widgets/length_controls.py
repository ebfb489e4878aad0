"""Controls for lengths in metres, which can be typed as well as dragged."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtWidgets import QDoubleSpinBox, QWidget
from superqt import QDoubleRangeSlider

from mpg_annotator.widgets import controls

MAX_LENGTH = 99_999.0  # metres
SPIN_BOX_WIDTH = 84  # pixels


class LengthSpinBox(QDoubleSpinBox):
    """Edits a length, and calls `on_changed` when the user has finished typing it or steps it."""

    def __init__(self, title: str, on_changed: Callable[[float], object]) -> None:
        super().__init__(minimum=-MAX_LENGTH, maximum=MAX_LENGTH, singleStep=0.05, suffix=" m")
        self.setAccessibleName(title)
        self.setAlignment(Qt.AlignmentFlag.AlignRight)
        self.setFixedWidth(SPIN_BOX_WIDTH)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setKeyboardTracking(False)
        self.valueChanged.connect(on_changed)

    def show_length(self, length: float) -> None:
        """Show `length` without calling `on_changed`. If it is unchanged, typing is not reset."""
        if round(length, self.decimals()) != self.value():
            with QSignalBlocker(self):
                self.setValue(length)


class RangeSlider(QWidget):
    """Shows a title, and a slider with a spin box for each of its handles."""

    def __init__(
        self, title: str, on_changed: Callable[[tuple[float, ...]], object], handle_count: int = 2
    ) -> None:
        super().__init__()
        self._on_changed = on_changed
        self._values: tuple[float, ...] = ()
        self.slider = controls.disable_click_focus(QDoubleRangeSlider(Qt.Orientation.Horizontal))
        self.slider.setSingleStep(0.02)
        self.slider.valueChanged.connect(on_changed)
        self.spin_boxes = [
            LengthSpinBox(title, partial(self._set_value, index)) for index in range(handle_count)
        ]
        heading = controls.create_row(controls.create_label(title), None, *self.spin_boxes)
        controls.create_column(self, heading, self.slider, margin=0).setSpacing(2)

    def set_range(self, values: tuple[float, ...], limits: tuple[float, float]) -> None:
        """Show `values` without signalling. The slider spans `limits`, widened to include them."""
        self._values = tuple(map(float, values))
        for spin_box, value in zip(self.spin_boxes, self._values):
            spin_box.show_length(value)
        with QSignalBlocker(self.slider):
            self.slider.setRange(float(min(*limits, *values)), float(max(*limits, *values)))
            self.slider.setValue(self._values)

    def _set_value(self, index: int, value: float) -> None:
        """Report the typed `value` of handle `index`. Past the other handle, it moves both."""
        values = list(self._values)
        values[index] = value
        if len(values) == 2 and values[0] >= values[1]:
            width = self._values[1] - self._values[0]
            values = [value - width, value] if index else [value, value + width]
        self._on_changed(tuple(values))
