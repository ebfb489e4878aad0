"""`mpg doctor`: checking the installation, and printing a remedy for each problem."""

import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Literal

from mpg.errors import WeightsError, format_error
from mpg_annotator.cli.system_libraries import describe_missing_libraries, has_display

REINSTALL_ADVICE = "Install mpg-annotator again with pip."
CUDA_INDEX_URL = "https://download.pytorch.org/whl/cu130"
SOFTWARE_RENDERERS = re.compile("llvmpipe|softpipe|swiftshader|GDI Generic|software", re.IGNORECASE)


@dataclass(frozen=True)
class CheckResult:
    """Holds the status and the message of one check."""

    status: Literal["ok", "note", "FAIL"]
    text: str


def run_checks() -> bool:
    """Run every check, print its result, and return whether none failed."""
    checks: dict[str, Callable[[], CheckResult]] = {
        "Versions": _check_versions,
        "Scan formats": _check_formats,
        "Training": _check_training,
        "Image features": _check_image_encoder,
        "Object tool": _check_segmenter,
        "Qt's libraries": _check_libraries,
        "Window": _check_opengl,
    }
    all_passed = True
    for subject, check in checks.items():
        try:
            result = check()
        except ImportError as error:
            result = CheckResult("FAIL", f"{error}. {REINSTALL_ADVICE}")
        except Exception as error:
            result = CheckResult("FAIL", f"{format_error(error)} {REINSTALL_ADVICE}")
        print(f"{result.status:5} {subject + ':':16} {result.text}")
        all_passed &= result.status != "FAIL"
    return all_passed


def _check_versions() -> CheckResult:
    """Report the versions of the application, its main dependencies and Python."""
    packages = (f"{name} {version(name)}" for name in ("mpg-annotator", "torch", "vtk"))
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return CheckResult("ok", ", ".join([*packages, system]))


def _check_formats() -> CheckResult:
    """Import the readers and writers, and report the available scan formats."""
    for module_name in ("write", "text", "pcd"):  # With e57, they load every library.
        import_module(f"mpg.scans.{module_name}")
    formats = "LAS, LAZ, COPC, PLY, PCD, PTX, PTS and XYZ"
    if platform.machine() == "aarch64" and not find_spec("pye57"):  # it has no wheel there
        return CheckResult(
            "note", f"{formats}. For E57, install libxerces-c-dev, then pye57 with pip."
        )
    import_module("mpg.scans.e57")
    return CheckResult("ok", f"E57, {formats}")


def _check_training() -> CheckResult:
    """Report the engine and device that training would use."""
    from mpg.sparse import select_engine

    engine = select_engine()
    if engine.notice:
        return CheckResult(
            "note", f"{engine.description}. {engine.notice} {_describe_gpu_remedy()}".strip()
        )
    return CheckResult("ok", engine.description)


def _check_image_encoder() -> CheckResult:
    """Load the image encoder, downloading its weights if they are not there yet."""
    from mpg.imaging.encoder import ImageEncoder
    from mpg.imaging.weights import fetch_weights

    try:
        ImageEncoder(weights_directory := fetch_weights())
    except WeightsError as error:
        return CheckResult("note", f"unavailable. {error}")
    return CheckResult("ok", f"DINOv2 in {weights_directory}")


def _check_segmenter() -> CheckResult:
    """Load the Object tool's model, downloading its weights if they are not there yet."""
    from mpg.imaging.weights import SAM2, fetch_weights

    try:
        weights_directory = fetch_weights(model=SAM2)
        from mpg.selection.segmenter import Segmenter  # transformers takes seconds to import

        Segmenter(weights_directory)
    except WeightsError as error:
        return CheckResult("note", f"it selects connected regions only. {error}")
    return CheckResult("ok", f"SAM 2.1 in {weights_directory}")


def _describe_gpu_remedy() -> str:
    """Return instructions for making PyTorch use the NVIDIA GPU on this platform."""
    import torch

    if torch.backends.cuda.is_built():
        return f"The 'CUDA Version' that nvidia-smi prints must be {torch.version.cuda} or later."
    if getattr(sys, "frozen", False):
        return "A desktop bundle cannot change its PyTorch, so install with pip instead."
    release = version("torch").partition("+")[0]
    arguments = f"-m pip install --force-reinstall torch=={release}"
    if sys.platform == "linux":  # Only there is the default build one with CUDA.
        return f"Run: {shlex.quote(sys.executable)} {arguments}"
    if sys.platform == "win32":  # cmd and PowerShell disagree on how to run a quoted path.
        return f"In the activated environment, run: python {arguments} --index-url {CUDA_INDEX_URL}"
    return ""


def _check_libraries() -> CheckResult:
    """Report any missing system libraries that Qt needs."""
    if problem := describe_missing_libraries():
        return CheckResult("FAIL" if has_display() else "note", problem)
    return CheckResult("ok", "all present")


def _check_opengl() -> CheckResult:
    """Create an OpenGL context in a subprocess, and report its renderer."""
    if not has_display():
        return CheckResult("note", "no display, so only the commands work. Over SSH, try 'ssh -X'.")
    if describe_missing_libraries():
        return CheckResult("FAIL", "not checked. Install Qt's libraries first.")

    from mpg_annotator import opengl_check

    command = [sys.executable, "-P", "-m", opengl_check.__name__]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    if probe.returncode:
        is_unreachable = opengl_check.NO_DISPLAY_MESSAGE in probe.stderr
        return CheckResult(
            "FAIL",
            opengl_check.NO_DISPLAY_MESSAGE if is_unreachable else opengl_check.NO_OPENGL_MESSAGE,
        )
    renderer = probe.stdout.strip()
    if SOFTWARE_RENDERERS.search(renderer):
        return CheckResult(
            "note", f"{renderer}. It draws on the CPU; a graphics driver would be faster."
        )
    return CheckResult("ok", renderer)
