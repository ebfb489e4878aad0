import errno
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

# Encoding takes seconds, so only the tests of image features turn them on.
os.environ["MPG_IMAGE_FEATURES"] = "off"
# Triton reads this when it is first imported, which any test module's imports may cause.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans, which may not be redistributed with the project."""
    if "MPG_TEST_DATA" not in os.environ:
        pytest.skip("MPG_TEST_DATA does not name a folder of real scans")
    return Path(os.environ["MPG_TEST_DATA"])


@pytest.fixture
def deny_file_creation(monkeypatch):
    """Make a directory read-only as on Windows, where `os.access` still reports it as writable."""

    def deny_file_creation(directory):
        def open_file(path, flags, *args, original_open=os.open, **kwargs):
            if flags & os.O_CREAT and Path(os.fsdecode(path)).parent == directory:
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return original_open(path, flags, *args, **kwargs)

        monkeypatch.setattr(os, "open", open_file)

    return deny_file_creation
