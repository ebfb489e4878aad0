"""The PyInstaller specification of the desktop bundle. See docs/install.md."""

import pkgutil
import shutil
import subprocess
import sys
import sysconfig
from fnmatch import fnmatch
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from PyInstaller import isolated
from PyInstaller.building.api import COLLECT, EXE, PYZ
from PyInstaller.building.build_main import Analysis
from PyInstaller.building.osx import BUNDLE
from PyInstaller.config import CONF
from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata
from PySide6.QtGui import QGuiApplication, QIcon

SPEC_DIRECTORY = Path(CONF["specpath"])
ROOT = SPEC_DIRECTORY.parents[1]
NAME = "MPG Annotator"
SCAN_SUFFIXES = ["las", "laz", "ply", "e57", "pcd", "ptx"]
# Optional imports of our dependencies. `vtk` would bring every one of VTK's modules.
UNUSED_PACKAGES = ["vtk", "tkinter", "mypy", "pytest", "IPython", "dask", "distributed", "networkx"]
# These link to libraries under the GPL, and are optional.
GPL_MODULES = ["readline", "_gdbm", "_dbm"]
UNUSED_PATH_PATTERNS = [
    *("torch/test/*", "torch/bin/test_*", "torch/bin/*Test", "torch/bin/protoc*"),
    "PySide6/*virtualkeyboard*",  # Qt offers it under the GPL only.
    "libcudart.so",  # It comes from a CUDA toolkit on the building machine, and is not free.
]
# Libraries that a Linux desktop may lack. An older copy of any other could break its GPU driver.
SYSTEM_LIBRARIES = [
    *(f"libxcb-{name}.*" for name in ("cursor", "icccm", "image", "keysyms", "render-util")),
    *(f"lib{name}.*" for name in ("xcb-util", "xcb-xkb", "ssl", "crypto", "sqlite3", "ffi", "bz2")),
]


@isolated.decorate
def list_dynamic_imports():
    """Return the modules in use of VTK and transformers, which are imported by name."""
    import sys

    import mpg.selection.segmenter  # noqa: F401
    import mpg_annotator.workbench  # noqa: F401

    return [name for name in sys.modules if name.startswith(("vtkmodules.", "transformers."))]


def list_unused_models(used_modules):
    """Return the hundreds of model packages of transformers that are not in `used_modules`."""
    directory = Path(find_spec("transformers").origin).with_name("models")
    modules = pkgutil.iter_modules([str(directory)], "transformers.models.")
    return [module.name for module in modules if module.name not in used_modules]


def list_system_licences(binaries):
    """Yield the licence files of Python and, on Debian or Ubuntu, of the system's `binaries`."""
    for directory in sysconfig.get_path("stdlib"), sys.base_prefix:
        if (path := Path(directory, "LICENSE.txt")).is_file():
            yield "licences/Python.txt", str(path), "DATA"
            break
    patterns = [f"*/{name}" for name, source, _ in binaries if source.startswith(("/lib", "/usr/"))]
    if patterns and shutil.which("dpkg-query"):
        query = subprocess.run(["dpkg-query", "-S", *patterns], capture_output=True, text=True)
        for package in {line.partition(":")[0] for line in query.stdout.splitlines()}:
            if (path := Path("/usr/share/doc", package, "copyright")).is_file():
                yield f"licences/{package}.txt", str(path), "DATA"


def render_icon():
    """Render the icon as a PNG, which PyInstaller converts for each system; return its path."""
    path = Path(CONF["workpath"]) / "icon.png"
    _application = QGuiApplication(["", "-platform", "offscreen"])
    QIcon(str(ROOT / "resources" / "icon.svg")).pixmap(1024).save(str(path))
    return str(path)


dynamic_imports = list_dynamic_imports()
analysis = Analysis(
    [str(SPEC_DIRECTORY / "start.py")],
    hiddenimports=[
        *collect_submodules("mpg"),
        *collect_submodules("mpg_annotator"),
        *dynamic_imports,
        "pyvista._vtk",
        "mpg_resources",
    ],
    datas=[
        *collect_data_files("mpg_resources"),
        (str(ROOT / "docs"), "mpg_resources/manual"),
        *copy_metadata("mpg-annotator", recursive=True),  # with every dependency's licence
        *copy_metadata("lazrs"),
        *copy_metadata("laszip"),
        (str(SPEC_DIRECTORY / "licences"), "licences"),  # those that the wheels lack
        (str(ROOT / "NOTICES.md"), "."),
        (str(ROOT / "LICENSE"), "."),
    ],
    excludes=[*UNUSED_PACKAGES, *GPL_MODULES, *list_unused_models(dynamic_imports)],
    # Triton reads the source. And from the archive, a module's path is relative, so numba would
    # compile it again in each directory that the program is started from.
    module_collection_mode={"mpg": "py", "mpg_annotator": "py"},
    hooksconfig={"matplotlib": {"backends": ["Agg", "SVG", "PDF"]}},
)
analysis.exclude_system_libraries(SYSTEM_LIBRARIES)
files = [
    entry
    for entry in [*analysis.binaries, *analysis.datas, *list_system_licences(analysis.binaries)]
    if not any(fnmatch(entry[0], pattern) for pattern in UNUSED_PATH_PATTERNS)
]
# That hook makes a temporary directory in each process, which a killed worker would leave behind.
scripts = [entry for entry in analysis.scripts if entry[0] != "pyi_rth_mplconfig"]
archive = PYZ(analysis.pure)
icon = None if sys.platform == "linux" else render_icon()

# Only Windows and macOS distinguish a console program from a windowed one.
programs = [EXE(archive, scripts, name="mpg", exclude_binaries=True, icon=icon)]
if sys.platform != "linux":
    # Finder's files arrive as QFileOpenEvent. PyInstaller's argv_emulation would compete with Qt.
    programs.append(
        EXE(archive, scripts, name=NAME, exclude_binaries=True, icon=icon, console=False)
    )
collection = COLLECT(*programs, files, name="mpg-annotator")

if sys.platform == "linux":
    for path in (*(SPEC_DIRECTORY / "linux").iterdir(), ROOT / "resources" / "icon.svg"):
        shutil.copy(path, collection.name)
if sys.platform == "darwin":
    document_type = {
        "CFBundleTypeName": "Point cloud",
        "CFBundleTypeExtensions": SCAN_SUFFIXES,
        "CFBundleTypeRole": "Viewer",
        "LSHandlerRank": "Alternate",
    }
    BUNDLE(
        collection,
        name=f"{NAME}.app",
        icon=icon,
        bundle_identifier="mpg-annotator",
        version=version("mpg-annotator"),
        info_plist={"CFBundleExecutable": NAME, "CFBundleDocumentTypes": [document_type]},
    )
