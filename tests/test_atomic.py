import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from mpg import atomic
from mpg.atomic import remove_abandoned_files, remove_path, replace_atomically, write_atomically

PREAMBLE = """
import psutil, sys
from pathlib import Path
from mpg import atomic
target = Path(sys.argv[1])
def kill_self(*_): psutil.Process().kill()
"""


def run_until_killed(script, target):
    environment = os.environ | {"TMPDIR": str(target.parent.parent)}
    process = subprocess.run([sys.executable, "-c", PREAMBLE + script, target], env=environment)
    assert process.returncode == (signal.SIGTERM if sys.platform == "win32" else -signal.SIGKILL)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_directory(target, name):
    with replace_atomically(target) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / name).touch()


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("writer", [replace_atomically, write_atomically])
@pytest.mark.parametrize("name", ["a.laz", "é" * 125 + ".laz"])
def test_atomic_write_replaces_file_only_on_success(directory, writer, name):
    with writer(directory / name) as temporary_path:
        assert temporary_path.suffix == ".laz"
        temporary_path.write_text("old")
    with pytest.raises(KeyboardInterrupt), writer(directory / name) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert (directory / name).read_text() == "old"
    with writer(directory / name) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.read_text() == "new"
    assert {path.name: path.read_text() for path in directory.iterdir()} == {name: "new"}
    assert not (directory / name).is_symlink()


def test_replace_atomically_applies_default_permissions(directory):
    with replace_atomically(directory / "model") as temporary_path:
        save_file({"weights": np.ones(1)}, temporary_path)
    (directory / "plain").touch()
    assert (directory / "model").stat().st_mode == (directory / "plain").stat().st_mode


def test_concurrent_writers_get_separate_temporary_paths(directory):
    with (
        replace_atomically(directory / "a") as first,
        replace_atomically(directory / "a") as second,
    ):
        first.write_text("one")
        second.write_text("other")
    assert (directory / "a").read_text() == "one"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without names")
def test_write_atomically_leaves_no_file_after_kill(directory):
    run_until_killed(
        "with atomic.write_atomically(target) as path: path.write_text('x'); kill_self()",
        directory / "a",
    )
    assert not list_names(directory)


def test_write_atomically_works_without_o_tmpfile(directory, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with write_atomically(directory / "a") as temporary_path:
        temporary_path.write_text("new")
    assert [path.read_text() for path in directory.iterdir()] == ["new"]


def test_next_write_removes_only_abandoned_files(directory):
    run_until_killed(
        "with atomic.replace_atomically(target) as path: path.mkdir(); kill_self()", directory / "a"
    )
    (abandoned_path,) = directory.iterdir()
    (directory / ".partial-notes").touch()
    with replace_atomically(directory / "b") as temporary_path:
        temporary_path.touch()
        remove_abandoned_files(directory)
        assert not abandoned_path.exists()
    assert list_names(directory) == [".partial-notes", "b"]


def test_cleanup_keeps_other_hosts_files_until_expiry(directory):
    temporary_path = directory / ".partial-00000000-999999999-00000000-a.laz"
    temporary_path.touch()
    remove_abandoned_files(directory)
    assert temporary_path.exists()
    os.utime(temporary_path, (time.time() - 90_000,) * 2)
    remove_abandoned_files(directory)
    assert not temporary_path.exists()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_replace_atomically_replaces_whole_directory(directory, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange_paths", lambda *_: False)
    elif sys.platform == "linux":
        monkeypatch.delattr(Path, "rename")  # two renames would leave a moment with no directory
    write_directory(directory / "model", "old")
    write_directory(directory / "model", "new")
    assert sorted(directory.rglob("*")) == [directory / "model", directory / "model" / "new"]


def test_cleanup_restores_directory_backup_after_kill(directory):
    write_directory(directory / "model", "old")
    script = """
atomic._exchange_paths, rename = lambda *_: False, Path.rename
Path.rename = lambda path, to: kill_self(rename(path, to))
with atomic.replace_atomically(target) as path: path.mkdir()
"""
    run_until_killed(script, directory / "model")
    assert not (directory / "model").exists()
    remove_abandoned_files(directory)
    assert sorted(directory.rglob("*")) == [directory / "model", directory / "model" / "old"]


def test_remove_path_never_exposes_partial_directory(directory):
    write_directory(directory / "model", "old")
    run_until_killed(
        "atomic.shutil.rmtree = lambda *_, **__: kill_self()\natomic.remove_path(target)",
        directory / "model",
    )
    assert not (directory / "model").exists()
    remove_abandoned_files(directory)
    assert not list_names(directory)


def test_remove_path_keeps_symlink_target(directory):
    write_directory(directory / "own", "work")
    (directory / "link").symlink_to(directory / "own")
    remove_path(directory / "link")
    assert sorted(directory.rglob("*")) == [directory / "own", directory / "own" / "work"]
