"""Tests of the assistant with real worker processes, including their failures."""

import shutil
import sys
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from mpg.demo import CLASSES, Street
from mpg.errors import LabelError
from mpg.project import Origin, Project, Stroke
from mpg.project.presets import add_class_rows
from mpg.scans import ReadOptions
from mpg.workflows import assistant as assistant_module
from mpg.workflows.assistant import Assistant
from mpg.workflows.audit import draw_audit
from mpg.workflows.events import (
    Failed,
    GateDecided,
    Notice,
    ResultReady,
    ScanPrepared,
    TrainingFinished,
    TrainingStep,
)
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model, get_trained_revision, get_voxel_size
from mpg.workflows.train import train_project
from mpg.workflows.train.pretrained import start_from_model

STREETS = [Street(5000, tile=tile) for tile in range(2)]
SHORT_TRAINING = TrainingOptions(steps=4)


def poll_until(assistant, condition):
    """Poll until `condition(events)` holds, and return the events received."""
    events, deadline = assistant.poll(), time.monotonic() + 120
    while not condition(events):
        assert time.monotonic() < deadline, events
        time.sleep(0.01)
        events += assistant.poll()
    return events


def poll_until_idle(assistant):
    return poll_until(assistant, lambda _: assistant.is_idle)


def filter_events(event_type, events):
    return [event for event in events if isinstance(event, event_type)]


def get_class_ids(project):
    return np.concatenate([project.labelling(scan_id).class_id for scan_id in project.scans])


def are_predictions_current(project):
    predictions = map(project.paths.load_prediction, project.scans.values())
    return all(
        prediction and prediction.provenance.revision == project.revision
        for prediction in predictions
    )


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Return a directory with two scans and a project predicted from clicks on the first."""
    directory = tmp_path_factory.mktemp("prepared")
    with Project.create(directory / "project") as project:
        for street in STREETS:
            project.add_scan(street.write(directory / f"{street.tile}.las"))
        scheme = add_class_rows(project.scheme, CLASSES)
        project.edit("Classes", scheme=scheme)
        clicks = STREETS[0].clicks(4)
        project.edit(
            "Clicks",
            [
                Stroke(1, [click.point], scheme.find(click.code).id, Origin.CLICK)
                for click in clicks
            ],
        )
        train_project(project, TrainingOptions("preview"))
    return directory


@pytest.fixture
def project(template_directory, tmp_path):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    with Project(tmp_path / "project") as project:
        yield project


@pytest.fixture
def assistant(project):
    with closing(Assistant(project, auto_train=False)) as assistant:
        assistant.set_options(SHORT_TRAINING)
        yield assistant
    assert not any(worker.pid and psutil.pid_exists(worker.pid) for worker in assistant.workers)


def test_predictions_follow_edits_undo_and_redo(project, assistant):
    initial_class_ids = get_class_ids(project)
    assert not filter_events(ResultReady | Failed, poll_until_idle(assistant)), (
        "reopening changes nothing"
    )

    assistant.set_visible_scans((2,))
    project.edit("Paint", [Stroke(2, np.arange(2500), 3, Origin.STROKE)])
    assert not filter_events(ResultReady, poll_until_idle(assistant)), "a stroke teaches later"
    project.undo()
    project.edit("Import", [Stroke(2, np.arange(2500), 3, Origin.IMPORTED)])
    results = filter_events(ResultReady, poll_until_idle(assistant))
    assert [event.scan_id for event in results[:2]] == [2, 1]  # cross-faded seams follow
    assert are_predictions_current(project)

    project.undo()
    assistant.poll()
    time.sleep(0.5)  # a pass is running when the labels change back
    project.redo()
    poll_until_idle(assistant)
    assert are_predictions_current(project)

    rng = np.random.default_rng(0)
    for _ in range(30):
        project.click(1, rng.integers(5000), 2)
        time.sleep(rng.uniform(0, 0.03))
        assert not filter_events(Failed | Notice, assistant.poll())
    for _ in range(31):
        project.undo()
    assert not filter_events(Failed | Notice, poll_until_idle(assistant))
    assert np.array_equal(get_class_ids(project), initial_class_ids)
    assert assistant._preview.supervisor.failure_count == 0


def test_prediction_is_removed_when_labels_are_too_few(project, assistant):
    initial_class_ids = get_class_ids(project)
    project.mark_done(2)
    project.undo()
    project.click(1, 0, 1)
    poll_until_idle(assistant)
    assert np.count_nonzero(project.labelling(1).class_id) == 1
    assert np.array_equal(project.labelling(2).class_id, initial_class_ids[5000:]), (
        "a done scan is frozen"
    )
    with pytest.raises(LabelError, match=r"Only .* has clicks"):
        assistant.train()
    project.click(1, 4999, 2)
    poll_until_idle(assistant)
    assert project.labelling(1).class_id.all()


def test_preview_waits_for_every_labelled_scan(project, assistant):
    initial_class_ids = get_class_ids(project)
    project.commit_results([(2, "prediction", None)])
    project.edit("One more", [Stroke(2, [0], 1, Origin.CLICK), Stroke(2, [9], 2, Origin.CLICK)])
    shutil.rmtree(project.paths.get_cache_directory(project.scans[1]))
    assistant.set_visible_scans((2,))
    events = filter_events(ScanPrepared | ResultReady, poll_until_idle(assistant))
    assert [type(event) for event in events[:2]] == [ScanPrepared] * 2
    assert np.mean(get_class_ids(project) == initial_class_ids) > 0.7


def test_killed_preview_worker_is_restarted(project, assistant, caplog):
    poll_until_idle(assistant)
    for _ in range(2):
        psutil.Process(killed_pid := assistant.preview_worker.pid).kill()
        events = poll_until(
            assistant, lambda _, killed_pid=killed_pid: assistant.preview_worker.pid != killed_pid
        )
        assert not filter_events(Failed, events + poll_until_idle(assistant))
    assert "The preview stopped unexpectedly" in caplog.text
    project.click(1, 0, 1)
    poll_until_idle(assistant)
    assert are_predictions_current(project)


def test_preview_recovers_from_lost_cache_and_results(project, assistant):
    initial_class_ids = get_class_ids(project)
    poll_until_idle(assistant)

    def delete_directory(directory):
        shutil.rmtree(directory, ignore_errors=True)  # old results are being deleted anyway

    def corrupt_arrays(directory):
        for path in directory.glob("*/voxels-*/*/*.npy"):
            path.write_bytes(b"\xff" * path.stat().st_size)

    def zero_features(directory):
        for path in directory.glob("2-*/voxels-*/*/patches.npy"):
            np.save(path, np.zeros_like(np.load(path)))

    paths = project.paths
    for damage, directory, notice_count in [
        (delete_directory, paths.cache_root, 0),
        (corrupt_arrays, paths.cache_root, 0),
        (zero_features, paths.cache_root, 0),
        (delete_directory, paths.result_store.directory, 1),
    ]:
        damage(directory)
        project.edit("Relabel", [Stroke(1, [], 1, Origin.IMPORTED)])  # with the same labels
        events = poll_until_idle(assistant)
        assert (
            not filter_events(Failed, events) and len(filter_events(Notice, events)) == notice_count
        )
        assert are_predictions_current(project) and np.array_equal(
            get_class_ids(project), initial_class_ids
        )


def test_missing_scan_does_not_block_other_scans(project, assistant):
    poll_until_idle(assistant)
    path = project.scans[2].path
    moved_path = path.rename(path.with_name("moved.las"))
    project.click(1, 0, 1)
    (failure,) = filter_events(Failed, poll_until_idle(assistant))
    assert failure.scan_id == 2 and "is missing" in failure.message
    project.click(1, 1, 1)
    assert [
        event.scan_id for event in filter_events(ResultReady | Failed, poll_until_idle(assistant))
    ] == [1]
    project.relink_scan(2, moved_path)
    assert ScanPrepared(2, get_voxel_size(project)) in poll_until_idle(assistant)
    assert are_predictions_current(project)


def test_prepared_scans_do_not_interrupt_preview_pass(project, assistant, tmp_path, monkeypatch):
    poll_until_idle(assistant)
    for tile in range(4, 16):
        project.add_scan(Street(5000, tile=tile).write(tmp_path / f"{tile}.las"))
    poll_until(assistant, lambda events: len(filter_events(ScanPrepared, events)) > 2)
    poll_until(assistant, lambda _: assistant.preview_worker.is_busy)
    interruptions = []
    psutil.Process(assistant.preview_worker.pid).suspend()
    with monkeypatch.context() as patch:
        worker = assistant.preview_worker
        patch.setattr(worker, "interrupt", lambda: interruptions.append(worker.is_busy))
        poll_until(assistant, lambda _: not assistant.is_preparing)
    psutil.Process(assistant.preview_worker.pid).resume()
    poll_until_idle(assistant)
    assert not any(interruptions) and are_predictions_current(project)


def test_persistent_failure_is_reported_once_and_retried_after_edit(project, assistant):
    shutil.rmtree(project.paths.cache_root)
    project.paths.cache_root.touch()
    (failure,) = filter_events(Failed, poll_until_idle(assistant))
    assert "cannot be cached" in failure.message and failure.source in ("preparation", "preview")
    project.paths.cache_root.unlink()
    project.click(1, 0, 1)
    assert not filter_events(Failed, poll_until_idle(assistant)) and are_predictions_current(
        project
    )


def test_unit_change_rebuilds_voxels_and_stops_training(project, assistant):
    initial_size = get_voxel_size(project)
    assistant.train()
    for scan_id in project.scans:
        project.set_orientation(scan_id, ReadOptions(metres_per_unit=10))
    (notice,) = filter_events(Failed | Notice | TrainingFinished, poll_until_idle(assistant))
    assert "Training has stopped" in notice.text
    assert get_voxel_size(project) > 3 * initial_size and are_predictions_current(project)


def test_auto_training_starts_after_delay_and_deletes_old_models(project, assistant, monkeypatch):
    monkeypatch.setattr(assistant_module, "AUTO_TRAIN_DELAY", 0.1)
    for run_number in range(2, 6):
        shutil.copytree(find_last_model(project), project.paths.runs_directory / f"{run_number:06}")
    (project.paths.runs_directory / "000000").mkdir()  # not a model, so it must not be deleted
    assistant.set_auto_train(True)
    assistant.set_options(TrainingOptions("preview"))
    poll_until_idle(assistant)
    assert assistant.training_worker is None
    project.click(1, 0, 1)
    poll_until(assistant, lambda events: filter_events(TrainingFinished, events))
    assert get_trained_revision(project) == project.revision
    project.close()
    assert sorted(int(run.name) for run in project.paths.runs_directory.iterdir()) == [0, 4, 5, 6]


def test_finished_audit_calibrates_and_is_not_consumed_by_auto_training(
    project, assistant, monkeypatch
):
    monkeypatch.setattr(assistant_module, "AUTO_TRAIN_DELAY", 0)
    assistant.set_auto_train(False)
    project.click(1, 0, 1)
    poll_until_idle(assistant)
    project.begin_audit(draw_audit(project.snapshot(), 80))
    assistant.set_auto_train(True)
    assistant.set_options(SHORT_TRAINING)
    with pytest.raises(LabelError, match="An audit is open"):
        assistant.train()
    poll_until_idle(assistant)
    assert assistant.training_worker is None
    project.record_answers(dict.fromkeys(range(80), 1))
    (decided,) = filter_events(GateDecided, poll_until_idle(assistant))
    assert decided.gate.held_out_count == 0 and not project.audit_table.audits[0].is_used_for_gate
    assert project.snapshot().calibration.answer_count == 80


def test_starting_model_predicts_without_clicks(project, tmp_path):
    with (
        Project.create(tmp_path / "next") as new_project,
        closing(Assistant(new_project)) as assistant,
    ):
        new_project.add_scan(project.scans[2].path)
        poll_until_idle(assistant)
        start_from_model(new_project, find_last_model(project))
        poll_until_idle(assistant)
        assert np.mean(get_class_ids(new_project) == project.labelling(2).class_id) > 0.9
        assistant.set_options(SHORT_TRAINING)
        assistant.train()
        events = poll_until_idle(assistant)
        assert not filter_events(Failed, events) and filter_events(TrainingFinished, events)
        assert (
            new_project.paths.load_prediction(new_project.scans[1]).provenance.run_name
            == find_last_model(new_project).name
        )
        new_project.undo()
        poll_until_idle(assistant)
        assert new_project.scans[1].prediction_name is None


def test_killed_training_resumes_from_checkpoint(project, assistant):
    poll_until_idle(assistant)
    initial_class_ids, checkpoint = (
        get_class_ids(project),
        project.paths.runs_directory / "checkpoint.safetensors",
    )
    assistant.set_options(TrainingOptions(steps=100_000))
    assistant.train()
    steps = filter_events(TrainingStep, poll_until(assistant, lambda _: checkpoint.exists()))
    psutil.Process(assistant.training_worker.pid).kill()
    (failure,) = filter_events(Failed, poll_until_idle(assistant))
    assert "Training stopped unexpectedly" in failure.message and failure.source == "training"
    assert np.array_equal(get_class_ids(project), initial_class_ids)
    assistant.train()
    resumed = filter_events(
        TrainingStep, poll_until(assistant, lambda events: filter_events(TrainingStep, events))
    )
    assert resumed[0].step > steps[-1].step > steps[0].step
    assistant.cancel_training()
    assert not assistant.is_training and not filter_events(Failed, poll_until_idle(assistant))


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_training_reports_out_of_memory(project, assistant):
    initial_class_ids = get_class_ids(project)
    assistant.set_options(TrainingOptions("paper", steps=4))  # stage 2 needs 300 MB more
    assistant.train()
    poll_until(assistant, lambda events: filter_events(TrainingStep, events))
    trainer = psutil.Process(assistant.training_worker.pid)
    trainer.rlimit(psutil.RLIMIT_AS, (trainer.memory_info().vms,) * 2)
    (failure,) = filter_events(Failed, poll_until_idle(assistant))
    assert "ran out of memory" in failure.message, failure.details
    assert np.array_equal(get_class_ids(project), initial_class_ids)


def test_diverged_training_keeps_last_result(project, assistant):
    train_project(project, SHORT_TRAINING)
    initial_class_ids, model = get_class_ids(project), find_last_model(project)
    with safe_open(network := model / "network.safetensors", "np") as file:
        metadata = file.metadata()
    weights = load_file(network)
    weights["student.network.head.weight"] = np.full_like(
        weights["student.network.head.weight"], 3e38
    )
    save_file(weights, network, metadata)
    assistant.train()
    (failure,) = filter_events(Failed, poll_until_idle(assistant))
    assert "diverged" in failure.message
    assert find_last_model(project) == model and np.array_equal(
        get_class_ids(project), initial_class_ids
    )
