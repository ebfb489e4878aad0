"""The panel of display settings."""

from functools import partial

import numpy as np
from PySide6.QtWidgets import QWidget

from mpg_annotator.interfaces import ActionId, PanelHost
from mpg_annotator.model.overlays import OVERLAYS
from mpg_annotator.widgets import controls
from mpg_annotator.widgets.length_controls import LengthSpinBox, RangeSlider

SLAB_DEPTH_LIMITS = (-8.0, 8.0)
MIN_SECTION_THICKNESS = 0.01
format_percent = "{:.0%}".format


class ViewPanel(QWidget):
    """Edits the colour mode, the overlay and the clipping of the 3D view."""

    def __init__(self, host: PanelHost) -> None:
        super().__init__()
        self._scene = scene = host.workspace.scene
        self.colour_mode_combo = controls.ValueComboBox(scene.set_colour_mode)
        self.overlay_combo = controls.ValueComboBox(
            lambda name: scene.update_display(overlay=name, overlay_shown=True)
        )
        self._overlay_label = controls.create_label(style="muted", wrap=True)
        self.sliders = {  # by the name of their field in `DisplaySettings`
            name: controls.LabelledSlider(
                title, limits, format_value, partial(self._set_display_value, name)
            )
            for name, title, limits, format_value in (
                ("point_size", "Point size", (0.3, 3), format_percent),
                ("opacity", "Opacity", (0.1, 1), format_percent),
                ("ppf_threshold", "PPF confidence threshold", (0, 1), format_percent),
                ("plf_entropy_limit", "PLF entropy limit", (0, 1), "{:.2f}".format),
                ("confidence_threshold", "Confidence threshold", (0.3, 1), format_percent),
            )
        }
        self.slab_slider = RangeSlider("Depth", lambda depths: scene.update_display(slab=depths))
        self.slab_slider.setToolTip("Metres in front of the wall. Negative depths lie behind it.")
        update_section = host.workspace.viewpoints.update_section
        self.section_offset_box = LengthSpinBox(
            "Position", lambda value: update_section(offset=value)
        )
        self.section_offset_box.setToolTip("Metres along the wall. Scroll here to step through it.")
        self.section_thickness_box = LengthSpinBox(
            "Thickness", lambda value: update_section(thickness=value)
        )
        self.section_thickness_box.setMinimum(MIN_SECTION_THICKNESS)
        self._section_options = QWidget()
        controls.create_column(
            self._section_options,
            *(
                controls.create_row(controls.create_label(box.accessibleName()), None, box)
                for box in (self.section_offset_box, self.section_thickness_box)
            ),
            margin=0,
        )
        self.ceiling_slider = RangeSlider(
            "Up to", lambda values: scene.update_display(ceiling=values[0]), handle_count=1
        )
        self.box_sliders = [
            RangeSlider(title, partial(scene.set_clip_box_limits, axis))
            for axis, title in enumerate(("Along", "Depth", "Height"))
        ]

        def create_check_box(action_id: ActionId) -> QWidget:
            """Return a check box bound to the action `action_id`."""
            return controls.create_check_box(host.action_registry.get_action(action_id))

        controls.create_column(
            self,
            controls.create_label("Scan", "heading"),
            self.colour_mode_combo,
            self.sliders["point_size"],
            create_check_box(ActionId.EYE_DOME),
            controls.create_section_heading("Overlay"),
            self.overlay_combo,
            self._overlay_label,
            self.sliders["opacity"],
            self.sliders["ppf_threshold"],
            self.sliders["plf_entropy_limit"],
            create_check_box(ActionId.MARKERS),
            controls.create_section_heading("Clipping"),
            create_check_box(ActionId.HIDE_CONFIDENT),
            self.sliders["confidence_threshold"],
            create_check_box(ActionId.SLAB),
            self.slab_slider,
            create_check_box(ActionId.SECTION),
            self._section_options,
            create_check_box(ActionId.CLIP_BOX),
            *self.box_sliders,
            create_check_box(ActionId.CLIP_CEILING),
            self.ceiling_slider,
            None,
        )
        for spin_box in self.findChildren(LengthSpinBox):  # so that the keys work again
            spin_box.lineEdit().returnPressed.connect(host.viewer.setFocus)
        scene.display_changed.connect(self._update_widgets)
        self._update_widgets()

    def _set_display_value(self, name: str, value: float) -> None:
        """Set the `DisplaySettings` field called `name` to `value`."""
        self._scene.update_display(**{name: value})

    def _update_widgets(self) -> None:
        """Show the current display settings, and hide the sliders that do not apply."""
        scene, display = self._scene, self._scene.display
        self.colour_mode_combo.set_options(
            [(name, name) for name in scene.colour_modes], scene.colour_mode
        )
        self.overlay_combo.set_options([(name, name) for name in OVERLAYS], display.overlay)
        self._overlay_label.setText(OVERLAYS[display.overlay].description)
        for name, slider in self.sliders.items():
            slider.set_value(getattr(display, name))
        self.sliders["ppf_threshold"].setVisible("PPF" in display.overlay)
        self.sliders["plf_entropy_limit"].setVisible("PLF" in display.overlay)
        self.sliders["confidence_threshold"].setVisible(display.hide_confident)
        self.slab_slider.setVisible(display.slab_shown and not display.section)
        self.slab_slider.set_range(display.slab, SLAB_DEPTH_LIMITS)
        self._section_options.setVisible(display.section is not None)
        if section := display.section:
            self.section_offset_box.show_length(section.offset)
            self.section_offset_box.setSingleStep(section.thickness)
            self.section_thickness_box.show_length(section.thickness)
        self.ceiling_slider.setVisible(display.ceiling is not None)
        if display.ceiling is not None and scene.clouds:
            heights = [cloud.scan.core_bounds[:, 2] + cloud.origin[2] for cloud in scene.clouds]
            limits = (np.min(heights), np.max(heights))
            self.ceiling_slider.set_range((display.ceiling,), limits)
        for box_slider in self.box_sliders:
            box_slider.setVisible(display.box is not None)
        if (box := display.box) and scene.clouds:
            cell_coordinates = np.hstack(
                [
                    box.to_box_coordinates(cloud.lod_grid.centres, cloud.origin)
                    for cloud in scene.clouds
                ]
            )
            margin = max(cloud.lod_grid.radius for cloud in scene.clouds)
            for box_slider, coordinates, low, high in zip(
                self.box_sliders, cell_coordinates, box.low, box.high
            ):
                limits = (coordinates.min() - margin, coordinates.max() + margin)
                box_slider.set_range((low, high), limits)
