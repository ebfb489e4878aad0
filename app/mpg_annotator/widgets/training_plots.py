"""The plots of the Training panel."""

from collections.abc import Sequence

import pyqtgraph
from PySide6.QtWidgets import QWidget

from mpg.workflows.events import TrainingStep
from mpg_annotator.widgets import controls

AXIS_COLOUR = "#868D99"  # legible in both themes
LOSS_COLOUR, PPF_COLOUR, PLF_COLOUR = "#5AA2FF", "#E69F00", "#2DB58A"


class TrainingPlots(QWidget):
    """Plots the loss, and the percentage of voxels that PPF and PLF keep, against the step."""

    def __init__(self) -> None:
        super().__init__()
        self._plots = loss_plot, kept_plot = _create_plot(), _create_plot()
        kept_plot.setYRange(0, 100, padding=0.04)
        self.loss_curve, self.ppf_curve, self.plf_curve = (
            plot.plot(pen=pyqtgraph.mkPen(colour, width=1.6), antialias=True)
            for plot, colour in (
                (loss_plot, LOSS_COLOUR),
                (kept_plot, PPF_COLOUR),
                (kept_plot, PLF_COLOUR),
            )
        )
        legend_labels = (
            controls.create_label("PPF", "heading"),
            controls.create_label("PLF", "heading"),
        )
        for label, colour in zip(legend_labels, (PPF_COLOUR, PLF_COLOUR)):
            label.setStyleSheet(f"color: {colour}")
        legend = controls.create_row(
            controls.create_label("Pseudo-labels kept (%)", "heading"), None, *legend_labels
        )
        controls.create_column(
            self,
            controls.create_label("Loss", "heading"),
            loss_plot,
            legend,
            kept_plot,
            None,
            margin=0,
        )
        self.setContentsMargins(0, 10, 0, 0)

    def set_steps(self, steps: Sequence[TrainingStep]) -> None:
        """Replace the curves' data with `steps`. The PLF curve covers only the second stage."""
        second_stage = [event for event in steps if event.plf_kept is not None]
        self.loss_curve.setData([event.step for event in steps], [event.loss for event in steps])
        self.ppf_curve.setData(
            [event.step for event in steps], [100 * event.ppf_kept for event in steps]
        )
        self.plf_curve.setData(
            [event.step for event in second_stage],
            [100 * (event.plf_kept or 0) for event in second_stage],
        )
        for plot in self._plots if steps else ():
            plot.setXRange(0, steps[-1].steps, padding=0.02)


def _create_plot() -> pyqtgraph.PlotWidget:
    """Return an empty, non-interactive plot of fixed height."""
    plot = controls.disable_click_focus(pyqtgraph.PlotWidget(background=None, enableMenu=False))
    plot.setMouseEnabled(False, False)
    plot.hideButtons()
    plot.setFixedHeight(160)
    plot.getPlotItem().layout.setContentsMargins(1, 8, 1, 1)  # room for the top tick's label
    for side in ("left", "bottom"):
        plot.getAxis(side).setPen(AXIS_COLOUR)
        plot.getAxis(side).setTextPen(AXIS_COLOUR)
        plot.getAxis(side).setStyle(maxTickLevel=1, tickLength=3)
    plot.getAxis("left").setWidth(30)
    return plot
