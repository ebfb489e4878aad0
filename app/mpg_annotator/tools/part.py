"""The tool that relabels a connected part of one class."""

from functools import partial

from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.component_selection import select_component
from mpg_annotator.tools.click_tools import PointTool


class PartTool(PointTool):
    """Selects the connected component of the clicked point's class."""

    name, icon, key = "Part", "puzzle-outline", "J"
    tip = "Relabel a whole connected part of one class with one click"
    hint = "Click a part that has the wrong class. All of it gets the active class."

    def apply_to_point(self, hit: Hit) -> None:
        """Apply the edit mode to the component that contains `hit`."""
        self.editor.apply_selection(partial(select_component, seed=hit))
