"""The rules of Windows and macOS, imposed on the system that runs the tests."""

import errno
import os
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from mpg import arrays, atomic, errors, locations
from mpg.atomic import create_scratch_directory, is_writable_directory, replace_atomically
from mpg.demo import Street, write_demo
from mpg.errors import ExportError, FileAccessError, format_error
from mpg.jobs import __main__ as worker_main
from mpg.project import Project
from mpg.scans import read_field
from mpg.workflows.export import check_destination
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg_annotator import project_locations
from mpg_annotator.cli import _expand_wildcards

WINDOWS = SimpleNamespace(platform="win32")


@pytest.fixture(autouse=True)
def isolate_user_directories(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "get_user_cache_directory", lambda: tmp_path / "user-cache")
    monkeypatch.setattr(project_locations, "get_data_directory", lambda: tmp_path / "user-data")


def run_python(script):
    """Return the standard output of `script` in a new interpreter."""
    command = [sys.executable, "-c", script]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize(
    ("limits", "expected"), [((256, 1000), (1000, 1000)), ((256, 256), (256, 256))]
)
def test_import_raises_soft_open_file_limit(limits, expected):
    pytest.importorskip("resource")
    script = f"""
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
setrlimit(RLIMIT_NOFILE, {limits})
import mpg
print(getrlimit(RLIMIT_NOFILE))
"""
    assert run_python(script) == str(expected)


def test_writability_check_creates_a_file_and_leaves_nothing(tmp_path, deny_file_creation):
    assert is_writable_directory(tmp_path)
    assert not list(tmp_path.iterdir())
    deny_file_creation(tmp_path)
    assert not is_writable_directory(tmp_path)


def test_read_only_output_directory_is_rejected_before_training(tmp_path, deny_file_creation):
    deny_file_creation(tmp_path)
    with pytest.raises(ExportError, match="read-only"):
        check_destination([Path("street.laz")], tmp_path / "results")


def deny_renames(monkeypatch, is_denied):
    """Raise a sharing violation for each rename whose 1-based call number `is_denied` accepts."""
    call_count = 0

    def rename(source, target, original_replace=os.replace):
        nonlocal call_count
        call_count += 1
        if is_denied(call_count):
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        original_replace(source, target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    monkeypatch.setattr(atomic, "_exchange_paths", lambda *_: False)
    monkeypatch.setattr(atomic, "FILE_IN_USE_TIMEOUT", 0.3)
    monkeypatch.setattr(atomic, "RETRY_INTERVAL", 0.001)


def write_text(target, text, *, is_directory):
    with replace_atomically(target) as temporary_path:
        if is_directory:
            temporary_path.mkdir()
        (temporary_path / "file" if is_directory else temporary_path).write_text(text)


@pytest.mark.parametrize("is_directory", [False, True])
@pytest.mark.parametrize("is_temporary", [False, True])
def test_replacement_waits_for_file_in_use(tmp_path, monkeypatch, is_directory, is_temporary):
    target = tmp_path / "result"
    write_text(target, "old", is_directory=is_directory)
    deny_renames(monkeypatch, lambda number: number in (1, 3, 4) or not is_temporary)
    error_context = pytest.raises(FileAccessError, match=r"result .*another program has it open")
    with nullcontext() if is_temporary else error_context:
        write_text(target, "new", is_directory=is_directory)
    contents = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert contents == ["new" if is_temporary else "old"]
    assert list(tmp_path.iterdir()) == [target]


def test_undeletable_scratch_directory_is_deleted_before_the_next(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(atomic.shutil, "rmtree", lambda *_, **__: None)  # its files are mapped
        with create_scratch_directory() as first_directory:
            pass
    assert first_directory.exists()
    with create_scratch_directory():
        assert not first_directory.exists()


def test_temporary_name_length_is_independent_of_target_name(tmp_path):
    with replace_atomically(tmp_path / f"{'x' * 200}.laz") as temporary_path:
        temporary_path.touch()
    assert len(temporary_path.name) <= 45


def test_long_path_error_names_the_windows_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "sys", WINDOWS)
    error = FileNotFoundError(errno.ENOENT, "No such file", str(tmp_path / ("x" * 250)))
    assert "Windows allows 259" in format_error(error)
    with (
        pytest.raises(FileAccessError, match="Windows allows 259"),
        replace_atomically(tmp_path / "a"),
    ):
        raise error
    assert "259" not in format_error(FileNotFoundError(errno.ENOENT, "No such file", "/short"))


@pytest.mark.parametrize("directory_length", [130, 170, 215])
def test_project_of_deep_scan_stays_within_windows_path_limit(
    tmp_path, monkeypatch, directory_length
):
    monkeypatch.setattr(locations, "sys", WINDOWS)
    scan_directory = tmp_path / "x".ljust(directory_length - len(str(tmp_path)), "x")
    scan_path = Street(1000).write(scan_directory / "a.laz")
    with Project.create(project_locations.find_project_directory([scan_path])) as project:
        entry = project.add_scan(scan_path)
        project.paths.open_scan(entry)
    assert project.paths.root.is_relative_to(scan_directory) == (directory_length < 215)
    assert project.paths.cache_root.is_relative_to(scan_directory) == (directory_length == 130)
    assert max(len(str(path)) for path in scan_directory.rglob("*")) <= 259


@pytest.mark.parametrize(
    ("directory_name", "is_synced"),
    [
        ("OneDrive - Acme", True),
        ("Acme Dropbox", True),
        ("Library/CloudStorage/Box", True),
        ("renamed", True),
        ("Dropbox-exports", False),
    ],
)
def test_synced_project_keeps_its_cache_outside(tmp_path, monkeypatch, directory_name, is_synced):
    monkeypatch.setenv("OneDrive", str(tmp_path / "renamed"))
    with Project.create(tmp_path / directory_name / "project") as project:
        entry = project.add_scan(Street(1000).write(tmp_path / "a.laz"))
        project.paths.open_scan(entry)
    assert any(project.paths.root.rglob("xyz")) != is_synced
    assert any((tmp_path / "user-cache").rglob("xyz")) == is_synced


def test_read_only_maps_give_the_same_classes(tmp_path, monkeypatch):
    demo = write_demo(tmp_path / "demo", Street(5000))
    options = TrainingOptions(effort="preview")
    segment(demo.scan, demo.clicks, tmp_path / "copy-on-write", options=options)
    monkeypatch.setattr(arrays, "sys", WINDOWS)
    map_modes = set()

    def create_map(cls, filename, dtype, mode, *args, original_new=np.memmap.__new__, **kwargs):
        map_modes.add(mode)
        return original_new(cls, filename, dtype, mode, *args, **kwargs)

    monkeypatch.setattr(np.memmap, "__new__", create_map)
    segment(demo.scan, demo.clicks, tmp_path / "read-only", options=options)
    assert "r" in map_modes and "c" not in map_modes
    expected, actual = (
        read_field(tmp_path / name / demo.scan.name, "classification")
        for name in ("copy-on-write", "read-only")
    )
    np.testing.assert_array_equal(actual, expected)


def test_directory_listing_skips_appledouble_files(tmp_path):
    for name in ("a.las", "._a.las", "b.pcd", "c.ptx"):
        (tmp_path / name).touch()
    assert [path.name for path in project_locations.expand_scan_paths([tmp_path])] == [
        "a.las",
        "b.pcd",
        "c.ptx",
    ]


@pytest.mark.parametrize(
    ("pattern", "expected"), [("*.las", ["t01.las", "t10.las"]), ("t0?.las", ["t01.las"])]
)
def test_wildcards_follow_windows_rules(tmp_path, pattern, expected):
    (directory := tmp_path / "Site [2024]").mkdir()
    for name in ("t01.las", "t10.las"):
        (directory / name).touch()
    assert _expand_wildcards(str(directory / pattern)) == [
        str(directory / name) for name in expected
    ]


@pytest.mark.parametrize(("niceness", "expected"), [(5, []), (15, [0x4000])])
def test_background_workers_lower_their_priority_on_windows(
    tmp_path, monkeypatch, niceness, expected
):
    priorities = []
    monkeypatch.setattr(worker_main, "sys", WINDOWS)
    monkeypatch.setattr(worker_main, "Path", lambda _: tmp_path / "oom_score_adj")
    monkeypatch.setattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 0x4000, raising=False)
    monkeypatch.setattr(psutil.Process, "nice", lambda _, value: priorities.append(value))
    worker_main._lower_priority(niceness)
    assert priorities == expected


def test_core_profile_is_default_before_application_exists():
    script = """
from PySide6.QtGui import QSurfaceFormat
from mpg_annotator import opengl_check
opengl_check.QApplication = lambda _: QSurfaceFormat.defaultFormat()
surface_format = opengl_check.start_qt()
print(surface_format.profile().name, surface_format.majorVersion(), surface_format.minorVersion())
"""
    assert run_python(script) == "CoreProfile 3 2"


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback has other names elsewhere")
def test_gpu_ranks_use_gloo_without_nccl(monkeypatch):
    import torch
    import torch.distributed as dist

    from mpg.method import distributed

    def init_group(backend, original_init=dist.init_process_group):
        original_init(backend, store=dist.HashStore(), rank=0, world_size=1)

    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "init_process_group", init_group)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.setattr(distributed, "select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with distributed.join_rank_group("cuda") as joined:
        assert (joined.device, dist.get_backend(joined._tensor_group)) == ("cuda:0", "gloo")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((3, 14), "Darwin", "arm64"), None),
        (((3, 15), "Linux", "x86_64"), "3.11 to 3.14, not 3.15"),
        (((3, 12), "Darwin", "x86_64"), "no wheels for Darwin on x86_64"),
        (((3, 12), "Windows", "ARM64"), "no wheels for Windows on ARM64"),
    ],
)
def test_setup_rejects_platforms_without_wheels(arguments, message):
    script = runpy.run_path(str(Path(__file__).parents[1] / "packaging" / "check_platform.py"))
    with pytest.raises(SystemExit, match=message) if message else nullcontext():
        script["check_platform"](*arguments)


def test_setup_rejects_a_windows_checkout_in_which_pytorch_cannot_be_installed():
    script = runpy.run_path(str(Path(__file__).parents[1] / "packaging" / "check_platform.py"))
    checkout = "C:\\" + "a" * 70
    script["check_path_length"](checkout[:40], has_long_paths=False)
    script["check_path_length"](checkout, has_long_paths=True)
    with pytest.raises(SystemExit, match="has 73 characters"):
        script["check_path_length"](checkout, has_long_paths=False)
