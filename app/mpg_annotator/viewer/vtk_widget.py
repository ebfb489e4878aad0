"""pyvistaqt's render widget, imported without the rest of PyVista.

The widget's module needs only Qt and VTK. But the `__init__` modules of pyvistaqt and pyvista
import every plotter, filter and reader, and Matplotlib, which takes longer than opening a project.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec

import vtkmodules.vtkRenderingOpenGL2  # noqa: F401 (it registers the mappers' implementations)

__all__ = ["QVTKRenderWindowInteractor"]


@contextmanager
def _skip_package_init(name: str) -> Iterator[None]:
    """Import submodules of the package `name` without running its `__init__` module.

    Afterwards the package is absent from `sys.modules`, so a later import of it is complete.
    """
    if name in sys.modules or not (spec := find_spec(name)):
        yield
        return
    sys.modules[name] = module_from_spec(spec)
    try:
        yield
    finally:
        for module_name in [key for key in list(sys.modules) if key.partition(".")[0] == name]:
            del sys.modules[module_name]


with _skip_package_init("pyvista"), _skip_package_init("pyvistaqt"):
    from pyvistaqt.rwi import QVTKRenderWindowInteractor
