"""Writing an elevation's outlines as a DXF drawing."""

import re
from pathlib import Path

import ezdxf
import numpy as np
from ezdxf import zoom
from ezdxf.colors import RGB
from ezdxf.enums import TextEntityAlignment

from mpg.project import Scheme
from mpg.workflows.delivery.elevation import Elevation

OUTLINE_LAYER, ID_LAYER = "Wall outline", "Object ids"
RESERVED_LAYERS = ("0", "Defpoints", OUTLINE_LAYER, ID_LAYER)
TEXT_HEIGHT = 0.2  # metres
MAX_LAYER_NAME_LENGTH = 200
_FORBIDDEN_CHARACTERS = re.compile(r"""[<>/\\":;?*|,=`%^\x00-\x1f\x7f]""")


def write_dxf(path: Path, elevation: Elevation, scheme: Scheme, offset: np.ndarray) -> None:
    """Write the wall's and objects' outlines in metres, shifted by the (2,) `offset`."""
    document = ezdxf.new("R2010", units=ezdxf.units.M)
    space = document.modelspace()
    document.layers.add(OUTLINE_LAYER)
    document.layers.add(ID_LAYER, color=8)
    layer_names = _name_layers(scheme)
    for label_class in scheme:
        document.layers.add(layer_names[label_class.id]).rgb = RGB(*label_class.rgb)
    for outline in elevation.outlines:
        space.add_lwpolyline(outline + offset, close=True, dxfattribs={"layer": OUTLINE_LAYER})
    for scan_object in elevation.objects:
        outline = scan_object.outline + offset
        layer = layer_names[scan_object.class_id]
        space.add_lwpolyline(outline, close=True, dxfattribs={"layer": layer})
        text = space.add_text(
            str(scan_object.id), height=TEXT_HEIGHT, dxfattribs={"layer": ID_LAYER}
        )
        centre = (outline.min(axis=0) + outline.max(axis=0)) / 2
        text.set_placement(tuple(centre), align=TextEntityAlignment.MIDDLE_CENTER)
    zoom.extents(space, factor=1.1)
    document.saveas(path)


def _name_layers(scheme: Scheme) -> dict[int, str]:
    """Return a valid layer name for each class id. DXF compares them without regard to case."""
    used_names, layer_names = {name.casefold() for name in RESERVED_LAYERS}, {}
    for label_class in scheme:
        name = _FORBIDDEN_CHARACTERS.sub("_", label_class.name)[:MAX_LAYER_NAME_LENGTH]
        while name.casefold() in used_names:
            name += f"_{label_class.code}"
        used_names.add(name.casefold())
        layer_names[label_class.id] = name
    return layer_names
