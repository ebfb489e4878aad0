import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """Copy the files that release 0.1.0 wrote, and make the copy the working directory."""
    directory = shutil.copytree(Path(__file__).with_name("release_0_1_0"), tmp_path / "release")
    monkeypatch.chdir(directory)
    return directory
