"""Errors that users can act on. Each message names the file, the cause and the next step."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WINDOWS_MAX_PATH_LENGTH = 259
WINDOWS_MAX_DIRECTORY_LENGTH = 247


class MpgError(Exception):
    """The base class of errors whose message is shown to the user without a traceback."""


class ScanError(MpgError):
    """A scan is missing, damaged, in an unknown format, changed, or exceeds a stated limit."""


class AmbiguousColumnsError(ScanError):
    """The column roles of a text scan cannot be inferred, so the user must name them."""


class TableError(MpgError):
    """A clicks or classes file cannot be parsed."""


class LabelError(MpgError):
    """The classes or labels do not allow the requested operation."""


class ProjectError(MpgError):
    """A project cannot be opened or written."""


class ExportError(MpgError):
    """A result cannot be written safely."""


class FileAccessError(MpgError):
    """A file is in use by another program, or its path exceeds the system's length limit."""


class EngineError(MpgError):
    """The chosen device or convolution engine cannot run here."""


class TrainingError(MpgError):
    """Training failed, or a model cannot be loaded."""


class WeightsError(MpgError):
    """Pretrained weights are missing or damaged."""


class ClusterError(MpgError):
    """A cluster or another rank is unreachable, or has failed."""


# torch, numpy and safetensors have no exception of their own for these.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"(can't|cannot) allocate memory|not enough memory|bad_alloc", re.I
)
# Only torch's CUDA allocator has its own exception: not the driver, cuBLAS, Triton or MPS.
_GPU_MEMORY_PATTERN = re.compile(r"(CUDA|MPS).* out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_DISK_FULL_PATTERN = re.compile(r"no space left|\d+ requested and \d+ written", re.I)
GPU_MEMORY_MESSAGE = "The GPU has too little free memory. Close other programs, or use the CPU."


def is_gpu_memory_error(error: BaseException) -> bool:
    """Return whether `error` reports that a GPU ran out of memory."""
    return bool(_GPU_MEMORY_PATTERN.search(str(error)))


def describe_long_path(error: BaseException) -> str | None:
    """Return a message if Windows rejected a path for its length, which it reports as not found."""
    if sys.platform == "win32" and isinstance(error, FileNotFoundError):
        names = (name for name in (error.filename, error.filename2) if name)
        path = max((os.path.abspath(name) for name in names), key=len, default="")  # noqa: PTH100
        if len(path) > WINDOWS_MAX_DIRECTORY_LENGTH:
            return (
                f"The path {path} has {len(path)} characters, but Windows allows "
                f"{WINDOWS_MAX_PATH_LENGTH} for a file and {WINDOWS_MAX_DIRECTORY_LENGTH} for a "
                "directory. Use a directory with a shorter path, or enable long paths in Windows."
            )
    return None


@contextmanager
def translate_write_errors(target: Path) -> Iterator[None]:
    """Convert an `OSError` of the block to an `ExportError` that names the output `target`."""
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"{target} cannot be written: {error.strerror or error}. "
            "Free some space, or choose another directory."
        ) from error


def format_error(error: BaseException) -> str:
    """Return a message for the user that describes any `error` and, if known, its remedy."""
    if isinstance(error, MpgError):
        return str(error)
    if message := describe_long_path(error):
        return message
    if is_gpu_memory_error(error):
        return GPU_MEMORY_MESSAGE
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
        return "The computer ran out of memory. Close other programs, or choose larger voxels."
    location = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
    if _DISK_FULL_PATTERN.search(str(error)):
        return f"The disk is full{location}. The labels are safe: free some space, and try again."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{location}. Make sure that the folder is writable and has room."
    return f"Something unexpected went wrong: {type(error).__name__}: {error}"
