"""Full disks and read-only directories, produced by the operating system and not by mocks."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from mpg.errors import ExportError, ProjectError, format_error
from mpg.project import Origin, Prediction, Project, Stroke
from mpg.project.results import Provenance
from mpg.workflows.assistant import Assistant
from mpg.workflows.events import Failed, ResultReady
from mpg.workflows.export import ExportOptions, export_project
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model
from mpg.workflows.train import train_project

resource = pytest.importorskip("resource")
PAGE_SIZE = 4096


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", disk]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def fill_disk(disk, free_bytes=0):
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    os.truncate(disk / "filler", (disk / "filler").stat().st_size - free_bytes)
    try:
        yield
    finally:
        (disk / "filler").unlink()


@contextmanager
def limit_file_size(_, free_bytes=0):
    """Make writes beyond `free_bytes` fail in every file, where no disk can be mounted."""
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.fixture(params=[fill_disk, limit_file_size])
def exhaust_space(request):
    return request.param


@pytest.fixture
def disk(request, exhaust_space, template_directory, tmp_path):
    directory = request.getfixturevalue("small_disk") if exhaust_space is fill_disk else tmp_path
    return shutil.copytree(template_directory, directory, dirs_exist_ok=True)


@pytest.fixture
def project(disk):
    with Project(disk / "project") as project:
        yield project


small_disk_only = pytest.mark.parametrize("exhaust_space", [fill_disk])


def get_class_ids(project):
    return np.concatenate([project.labelling(scan_id).class_id for scan_id in project.scans])


def poll_until(assistant, condition):
    events, deadline = assistant.poll(), time.monotonic() + 120
    while not condition(events):
        assert time.monotonic() < deadline, events
        time.sleep(0.01)
        events += assistant.poll()
    return [event.message for event in events if isinstance(event, Failed)]


def test_edit_is_atomic_for_any_free_space(disk, exhaust_space):
    points, failure_count = np.random.default_rng(0).integers(30_000, size=20_000), 0
    for free_bytes in range(0, 24 * PAGE_SIZE, PAGE_SIZE):
        with exhaust_space(disk, free_bytes), Project(disk / "project") as project:
            original = get_class_ids(project)
            try:
                project.edit(
                    "Paint",
                    [Stroke(2, points, 1 + len(project.history.undo_stack) % 2, Origin.STROKE)],
                )
            except ProjectError as error:
                assert "could not be saved" in str(error) and np.array_equal(
                    get_class_ids(project), original
                )
                failure_count += 1
            in_memory = get_class_ids(project), project.revision
        with Project(disk / "project") as project:
            assert (
                np.array_equal(get_class_ids(project), in_memory[0])
                and project.revision == in_memory[1]
            )
    assert 0 < failure_count < 24


def test_edits_resume_when_space_is_freed(project, disk, exhaust_space):
    project.click(1, 5, 2)
    with exhaust_space(disk):
        for change in (project.undo, lambda: project.mark_done(1), lambda: project.remove_scan(1)):
            with pytest.raises(ProjectError, match="Earlier work is safe"):
                change()
        with pytest.raises(ProjectError, match="No project can be made"):
            Project.create(disk / "another")
    assert project.undo().title == "Click 2"


def test_add_result_never_stores_truncated_files(project, disk, exhaust_space):
    index = next((disk / "project" / "cache").glob("1-*/*/voxel_of_point.npy"))
    values, failure_count = Prediction(np.ones(3000, "u2"), np.ones(3000, "f2")), 0
    for free_bytes in range(0, 13 * PAGE_SIZE, PAGE_SIZE // 2):
        try:
            with exhaust_space(disk, free_bytes):
                name = project.paths.result_store.add_result(
                    values, Provenance(f"{free_bytes:016}", 0, None), index
                )
        except OSError as error:
            assert "unexpected" not in format_error(error)
            failure_count += 1
        else:
            assert project.paths.result_store.load(Prediction, name, 5000).values.confidence.all()
    assert 0 < failure_count < 26 and not list(project.paths.result_store.directory.glob(".*"))


@pytest.mark.parametrize("file_format", ["las", "laz", "ply"])
def test_failed_export_keeps_previous_files(project, disk, exhaust_space, file_format):
    options = ExportOptions(file_format, overwrite=True)
    export_project(project, disk / "out", options)
    original = {path: path.read_bytes() for path in (disk / "out").iterdir()}
    project.click(1, 5, 2)
    with exhaust_space(disk, 3 * PAGE_SIZE), pytest.raises(ExportError, match="cannot be written"):
        export_project(project, disk / "out", options)
    assert {path: path.read_bytes() for path in (disk / "out").iterdir()} == original


@small_disk_only
@pytest.mark.parametrize("has_cache", [True, False])
def test_training_reports_full_disk_and_keeps_last_result(project, disk, has_cache):
    original, model = get_class_ids(project), find_last_model(project)
    for free_bytes in (0, 3 * PAGE_SIZE, 100 * PAGE_SIZE):
        if not has_cache:
            shutil.rmtree(project.paths.cache_root, ignore_errors=True)
        with fill_disk(disk, free_bytes), pytest.raises(Exception) as failure:
            train_project(project, TrainingOptions(steps=2))
        assert "free some space" in format_error(failure.value).lower()
        assert find_last_model(project) == model and np.array_equal(
            get_class_ids(project), original
        )
    assert ModelCard.load(model) and not list(project.paths.root.rglob(".partial-*"))


@small_disk_only
def test_assistant_reports_full_disk_once_and_recovers(project, disk):
    with closing(Assistant(project, auto_train=False)) as assistant:
        assert not poll_until(assistant, lambda _: assistant.is_idle)
        project.click(1, 5, 2)
        with fill_disk(disk):
            (message,) = poll_until(assistant, lambda _: assistant.is_idle)
        assert "The disk is full" in message
        project.click(1, 6, 2)
        assert not poll_until(assistant, lambda _: assistant.is_idle)
    assert project.paths.load_prediction(project.scans[2]).provenance.revision == project.revision


def test_assistant_retries_commit_until_it_succeeds(project, disk, exhaust_space):
    results = project.paths.result_store.directory
    with closing(Assistant(project, auto_train=False)) as assistant:
        poll_until(assistant, lambda _: assistant.is_idle)
        project.click(1, 5, 2)
        original = set(results.glob("[!.]*"))
        assistant.poll()
        while len(set(results.glob("[!.]*")) - original) < 2:
            time.sleep(0.01)
        deadline = time.monotonic() + 1.5
        with exhaust_space(disk):
            (message,) = poll_until(assistant, lambda _: time.monotonic() > deadline)
        assert "could not be saved" in message
        poll_until(
            assistant, lambda events: any(isinstance(event, ResultReady) for event in events)
        )
    assert project.paths.load_prediction(project.scans[2]).provenance.revision == project.revision


READER_SCRIPT = """
import os, sys
from mpg.errors import MpgError
from mpg.project import Project
from mpg.workflows.export import ExportOptions, export_project
directory, output = sys.argv[1:]
with Project(directory, read_only=True) as project:
    export_project(project, output + "/first")  # imports its modules before dropping privileges
if os.getuid() == 0:  # root may write anywhere
    os.setuid(65534)
for operation, path in (
    (Project, directory), (Project.create, directory + "/in"), (Project, output + "/denied")
):
    try:
        operation(path)
    except MpgError as error:
        print(error)
with Project(directory, read_only=True) as project:
    print(len(export_project(project, output + "/second")))
"""


def test_read_only_project_rejects_writers_and_can_be_exported(template_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:  # other users cannot read tmp_path
        directory = shutil.copytree(template_directory, Path(temporary_directory, "theirs"))
        for path in (directory, *directory.rglob("*")):
            path.chmod(0o555)
        Path(temporary_directory).chmod(0o777)
        Path(temporary_directory, "denied").mkdir(mode=0)
        command = [sys.executable, "-c", READER_SCRIPT, directory / "project", temporary_directory]
        reader = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    open_error, create_error, access_error, export_count = reader.stdout.splitlines()
    assert "read-only. Copy it to a writable folder" in open_error
    assert "Ask its owner" in access_error
    assert "No project can be made" in create_error and export_count == "2"
