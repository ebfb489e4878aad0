"""The labelling tools. Each entry of `TOOLS` gets a toolbar button, menu item and shortcut."""

from mpg_annotator.tools.base import Tool
from mpg_annotator.tools.brush import BrushTool
from mpg_annotator.tools.click_tools import ClickTool, FillTool
from mpg_annotator.tools.lasso import LassoTool
from mpg_annotator.tools.object_tools import ObjectTool, RepeatsTool
from mpg_annotator.tools.part import PartTool
from mpg_annotator.tools.rectangle import RectangleTool
from mpg_annotator.tools.ruler import RulerTool
from mpg_annotator.tools.split_merge import SplitMergeTool

TOOLS: tuple[type[Tool], ...] = (
    ClickTool,
    BrushTool,
    LassoTool,
    RectangleTool,
    FillTool,
    ObjectTool,
    RepeatsTool,
    PartTool,
    SplitMergeTool,
    RulerTool,
)

__all__ = ["TOOLS", "Tool"]
