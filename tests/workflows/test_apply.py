"""Applying a model to tiles: resuming, overwriting, failures and Dask clusters."""

import csv
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import laspy
import numpy as np
import psutil
import pytest

from mpg.demo import Street
from mpg.errors import ClusterError, ExportError, ScanError
from mpg.imaging.weights import DIRECTORY_VARIABLE
from mpg.method.model import Model
from mpg.project import Project
from mpg.workflows.apply import apply_model, dask_backend
from mpg.workflows.events import Failed, Notice, Progress
from mpg.workflows.export import ExportOptions
from mpg.workflows.model_store import ModelCard
from mpg.workflows.objects import set_object_classes
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg.workflows.settings import NETWORK_FILE_NAME

OUTPUT_NAMES = ["day0_tile.las", "day1_tile.las", "day2_tile.las"]


@pytest.fixture(scope="module")
def job(demo, tmp_path_factory):
    """Return a model, three tiles that share a file name, and their finished outputs."""
    directory = tmp_path_factory.mktemp("job")
    options = TrainingOptions(effort="preview")
    segment([demo.scan], demo.clicks, directory, options=options, project=directory / "project")
    tiles = [
        Street(5000, tile=index).write(directory / f"day{index}" / "tile.las") for index in range(3)
    ]
    output_files = apply_model(directory / "model", [*tiles, tiles[0]], directory / "out")
    assert [path.name for path in output_files] == OUTPUT_NAMES
    return SimpleNamespace(
        model=directory / "model", tiles=tiles, output_directory=directory / "out"
    )


@pytest.fixture
def output_directory(job, tmp_path):
    return shutil.copytree(job.output_directory, tmp_path / "out")


def read_outputs(directory):
    return [(directory / name).read_bytes() for name in [*OUTPUT_NAMES, "legend.csv"]]


def get_failure_messages(events):
    return [event.message for event in events if isinstance(event, Failed)]


def find_tile_processes(process):
    return [
        child
        for child in process.children()
        if "mpg.workflows.apply.tile_worker:run_tile_worker" in child.cmdline()
    ]


def test_apply_model_skips_completed_tiles(job, output_directory):
    (
        output_directory / OUTPUT_NAMES[1]
    ).unlink()  # as after a kill between the manifest and its output
    before, events = (output_directory / OUTPUT_NAMES[0]).stat().st_mtime_ns, []
    output_files = apply_model(job.model, job.tiles, output_directory, listener=events.append)
    assert output_files == [output_directory / name for name in OUTPUT_NAMES]
    assert (
        read_outputs(output_directory) == read_outputs(job.output_directory)
        and output_files[0].stat().st_mtime_ns == before
    )
    assert Notice("Already finished: 2 of 3 tiles.") in events


@pytest.mark.parametrize("name", [".", "project"])
def test_apply_model_accepts_output_or_project_directory(job, output_directory, name):
    events = []
    apply_model(job.model.parent / name, job.tiles, output_directory, listener=events.append)
    assert Notice("Already finished: 3 of 3 tiles.") in events


def test_apply_model_logs_failed_tile_without_listener(job, tmp_path, caplog):
    with pytest.raises(ScanError, match="None of the scans"):
        apply_model(job.model, str(tmp_path / "gone.las"), tmp_path / "out")
    assert "gone.las does not exist" in caplog.text


def test_apply_model_rejects_outputs_of_other_jobs(job, output_directory, tmp_path):
    other = tmp_path / "other"
    card = ModelCard.load(job.model)
    replace(card, classes=card.classes[::-1]).save(other)
    with pytest.raises(ExportError, match="and 2 more already exist"):
        apply_model(other, job.tiles, output_directory)
    with pytest.raises(ExportError, match="and 2 more already exist"):
        apply_model(
            job.model, job.tiles, output_directory, export=ExportOptions(min_confidence=0.9)
        )
    (output_directory / ".mpg-receipts" / f"{OUTPUT_NAMES[2]}.json").write_text("[]")
    with pytest.raises(ExportError, match=r"day2_tile\.las already exists"):
        apply_model(job.model, job.tiles, output_directory)
    assert read_outputs(output_directory) == read_outputs(job.output_directory)


def test_changed_scan_or_edited_output_requires_overwrite(job, output_directory, tmp_path):
    shutil.copytree(job.tiles[0].parent.parent, tmp_path / "moved")
    tiles = [tmp_path / "moved" / f"day{index}" / "tile.las" for index in range(3)]
    Street(5000, tile=7).write(tiles[0])
    (output_directory / OUTPUT_NAMES[1]).write_bytes(read_outputs(output_directory)[1][:-1] + b"x")
    before, events = read_outputs(output_directory), []
    assert apply_model(job.model, tiles, output_directory, listener=events.append) == [
        output_directory / OUTPUT_NAMES[2]
    ]
    assert [message.split()[0] for message in get_failure_messages(events)] == list(
        map(str, tiles[:2])
    )
    assert read_outputs(output_directory) == before

    apply_model(job.model, tiles, output_directory, overwrite=True)
    assert [
        actual != previous for actual, previous in zip(read_outputs(output_directory), before)
    ] == [True, True, False, False]


def test_failed_tiles_are_reported_and_scratch_directories_are_deleted(job, tmp_path, monkeypatch):
    truncated_tile, crashing_tile = (
        tmp_path / "cut.las",
        Street(200_000).write(tmp_path / "crashing.las"),
    )
    truncated_tile.write_bytes(job.tiles[0].read_bytes()[:9000])
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    events, scratch_counts = [], set()

    def kill_on_read(event):
        events.append(event)
        scratch_counts.add(len(list(scratch.glob(".partial-*"))))
        if isinstance(event, Progress) and event.task == "Reading crashing.las":
            with suppress(psutil.Error):
                find_tile_processes(psutil.Process())[0].kill()

    tiles = [job.tiles[0], truncated_tile, crashing_tile, *job.tiles[1:]]
    apply_model(job.model, tiles, tmp_path / "out", listener=kill_on_read)
    first, second = get_failure_messages(events)
    assert first.startswith(str(truncated_tile)) and "ends after" in first
    assert second.startswith(str(crashing_tile)) and "was killed" in second
    assert read_outputs(tmp_path / "out") == read_outputs(job.output_directory)
    assert (
        scratch_counts == {0, 1}
        and not list(scratch.iterdir())
        and not find_tile_processes(psutil.Process())
    )


def test_missing_per_class_file_is_rewritten(job, tmp_path):
    def apply_per_class():
        return apply_model(job.model, job.tiles[:1], tmp_path, export=ExportOptions(per_class=True))

    files = apply_per_class()
    files[1].unlink()
    assert apply_per_class() == files and len(files) > 2 and files[1].exists()


def read_object_table(copy_paths):
    """Return the rows of `objects.csv` by id, after checking them against the copies' points."""
    text = (copy_paths[0].parent / "objects.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(text.splitlines()))
    ids = np.concatenate([laspy.read(path).instance_id for path in copy_paths])
    expected = list(enumerate(np.bincount(ids)[1:].tolist(), 1))
    assert rows and [(int(row["id"]), int(row["points"])) for row in rows] == expected
    return {int(row["id"]): row for row in rows}


def test_object_on_a_tile_boundary_has_one_id_and_one_row_across_calls(job, demo, tmp_path):
    with Project(shutil.copytree(job.model.parent / "project", tmp_path / "project")) as project:
        set_object_classes(project, [project.scheme.find("window").id])
    apply_tiles = partial(apply_model, tmp_path / "project", export=ExportOptions(instances=True))
    whole_rows = read_object_table(apply_tiles(demo.scan, tmp_path / "whole")).values()
    assert {row["class"] for row in whole_rows} == {"window"}
    expected = max(whole_rows, key=lambda row: int(row["points"]))
    scan = laspy.read(tmp_path / "whole" / demo.scan.name)
    is_in_window, is_west = scan.instance_id == int(expected["id"]), scan.x < float(expected["x"])
    tiles, copies = [tmp_path / "west.las", tmp_path / "east.las"], []
    for path, is_in_tile in zip(tiles, (is_west, ~is_west)):
        laspy.read(demo.scan)[is_in_tile].write(path)
        copies += apply_tiles(path, tmp_path / "out")
    rows = read_object_table(copies)
    west_id, east_id = (
        np.bincount(laspy.read(path).instance_id[is_in_window[is_in_tile]]).argmax()
        for path, is_in_tile in zip(copies, (is_west, ~is_west))
    )
    assert west_id == east_id
    for title in ("x", "y", "z", "width", "height"):
        assert float(rows[west_id][title]) == pytest.approx(float(expected[title]), abs=0.2)

    copies[0].unlink()
    assert read_object_table(apply_tiles(tiles[0], tmp_path / "out") + copies[1:]) == rows
    (tmp_path / "out" / "objects.csv").write_text("edited")
    with pytest.raises(ExportError, match=r"objects\.csv"):
        apply_tiles(tiles[0], tmp_path / "out")


@contextmanager
def run_dask(directory, *arguments):
    """Run a Dask scheduler or worker with every port, the dashboard's too, on the loopback."""
    loopback_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    command = [sys.executable, "-m", "dask", *arguments, *loopback_options]
    environment = os.environ | {"TMPDIR": str(directory)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


@pytest.mark.timeout(180)
def test_cluster_matches_local_outputs_after_worker_loss(job, tmp_path, monkeypatch, free_port):
    monkeypatch.setattr(dask_backend, "CONNECT_TIMEOUT", 60)
    address = f"tcp://127.0.0.1:{free_port()}"
    events, tiles = [], [*job.tiles, tmp_path / "gone.las"]
    with ThreadPoolExecutor() as threads, ExitStack() as processes:
        processes.enter_context(
            run_dask(tmp_path, "scheduler", "--port", address.rpartition(":")[2])
        )
        killed_worker, _ = (
            processes.enter_context(
                run_dask(tmp_path, "worker", address, "--nthreads=1", "--no-nanny")
            )
            for _ in range(2)
        )
        output_directory = tmp_path / "out"
        future = threads.submit(
            apply_model,
            job.model,
            tiles,
            output_directory,
            scheduler=address,
            listener=events.append,
        )
        while not find_tile_processes(killed_worker):
            assert not future.done(), future.result()
            time.sleep(0.02)
        killed_worker.kill()
        assert future.result() == [output_directory / name for name in OUTPUT_NAMES]
    assert read_outputs(output_directory) == read_outputs(job.output_directory)
    assert ["gone.las does not exist" in message for message in get_failure_messages(events)] == [
        True
    ]


@pytest.mark.timeout(300)
def test_cluster_uses_image_features_and_finds_objects_on_workers_without_network_or_weights(
    demo, tmp_path, monkeypatch, free_port
):
    monkeypatch.setattr(dask_backend, "CONNECT_TIMEOUT", 60)
    options = TrainingOptions(steps=4, image_features="on")
    auto = TrainingOptions(image_features="auto")
    apply_trained = partial(apply_model, tmp_path / "trained", demo.scan, options=auto)
    instances = ExportOptions(instances=True)
    (trained,) = segment(demo.scan, demo.clicks, tmp_path / "trained", options=options)
    assert Model.load(tmp_path / "trained" / "model" / NETWORK_FILE_NAME).encoding.uses_images
    address = f"tcp://127.0.0.1:{free_port()}"
    with ExitStack() as processes:
        with monkeypatch.context() as worker_environment:
            worker_environment.setenv("HF_HUB_OFFLINE", "1")
            worker_environment.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
            worker_environment.delenv(DIRECTORY_VARIABLE, raising=False)
            port = address.rpartition(":")[2]
            processes.enter_context(run_dask(tmp_path, "scheduler", "--port", port))
            processes.enter_context(run_dask(tmp_path, "worker", address, "--no-nanny"))
        (applied,) = apply_trained(tmp_path / "applied", export=instances, scheduler=address)
    assert "window" in {row["class"] for row in read_object_table([applied]).values()}
    assert not list((tmp_path / "applied").rglob("*.safetensors"))
    expected = laspy.read(trained).classification
    agreement = np.mean(laspy.read(applied).classification == expected)
    assert agreement > 0.95  # not 1, since only the trained scan has clicks of its own

    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "absent"))
    events = []
    with pytest.raises(ExportError):  # the finished tile is of another job
        apply_trained(tmp_path / "applied", export=instances)
    (plain,) = apply_trained(tmp_path / "plain", listener=events.append)
    assert any(DIRECTORY_VARIABLE in event.text for event in events if isinstance(event, Notice))
    assert 0.7 < np.mean(laspy.read(plain).classification == expected) < agreement


def test_cluster_requires_scheduler_and_dask(job, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_backend, "CONNECT_TIMEOUT", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(ClusterError, match=f"No Dask scheduler answers at {address}"):
            apply_model(job.model, job.tiles, tmp_path / "out", scheduler=address)
        monkeypatch.setitem(sys.modules, "distributed", None)
        with pytest.raises(ClusterError, match="pip install distributed"):
            apply_model(job.model, job.tiles, tmp_path / "out", scheduler=address)
    assert not (tmp_path / "out").exists()
