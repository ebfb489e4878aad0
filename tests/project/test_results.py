import errno
import os
import shutil

import numpy as np
import pytest

from mpg.errors import ProjectError
from mpg.project import NO_CLASS, Origin
from mpg.scans import ReadOptions
from mpg.scans.scan import CACHE_VERSION


def test_labels_override_prediction_and_class_edits_apply_to_both(project, store_prediction):
    project.commit_results([(1, "prediction", store_prediction(1))])
    points = np.array([0, 5, 10, 20])
    labelling = project.labelling(1, points)
    assert labelling.class_id.tolist() == [NO_CLASS, 1, 1, 2]
    assert labelling.confidence.tolist() == [0, 0.5, 1, 1]
    assert labelling.origin.tolist() == [Origin.NONE, Origin.NONE, Origin.CLICK, Origin.CLICK]
    project.edit("Merge", scheme=project.scheme.merging(1, into=2))
    assert project.labelling(1, points).class_id.tolist() == [NO_CLASS, 2, 2, 2]
    project.undo()
    project.edit("Delete", scheme=project.scheme.removing(1))
    assert project.labelling(1, points).class_id.tolist() == [NO_CLASS, NO_CLASS, NO_CLASS, 2]


def test_result_is_kept_while_a_snapshot_refers_to_it(
    project, store_prediction, list_stored_results
):
    project.commit_results([(1, "prediction", first := store_prediction(1))])
    snapshot = project.snapshot()
    names = [store_prediction(2), store_prediction(2)]
    assert project.commit_results([(1, "prediction", name) for name in names]) == [True, True]
    assert list_stored_results() == {first, names[1]}
    del snapshot
    project.commit_results([(1, "prediction", names[1])])  # once more, as after a failure
    assert list_stored_results() == {names[1]}


def test_snapshot_copy_keeps_its_results(project, store_prediction, list_stored_results):
    project.commit_results([(1, "prediction", first := store_prediction(1))])
    snapshot_copy = project.snapshot().without_calibration()
    project.commit_results([(1, "prediction", second := store_prediction(2))])
    assert list_stored_results() == {first, second}
    assert snapshot_copy.create_labeller(snapshot_copy.scans[0])(np.array([5])).class_id == [1]


def test_done_or_removed_scan_keeps_its_result(
    project, reopen_project, store_prediction, list_stored_results, scan_paths
):
    names = {store_prediction(1), store_prediction(1)}
    project.commit_results([(scan_id, "prediction", name) for scan_id, name in zip((1, 2), names)])
    project.mark_done(1)
    project.remove_scan(2)
    assert project.commit_results(
        [(scan_id, "prediction", store_prediction(2)) for scan_id in (1, 2)]
    ) == [False, False]
    assert list_stored_results() == names
    reopened = reopen_project()
    assert reopened.labelling(reopened.add_scan(scan_paths[1]).id).class_id[5] == 1


def test_reopen_deletes_only_unreferenced_project_files(project, reopen_project, store_prediction):
    project.commit_results([(1, "prediction", kept_name := store_prediction(1))])
    store_prediction(2)  # its worker was killed before it reported the result
    results, root = project.paths.result_store.directory, project.paths.root
    project.paths.open_scan(project.scans[2])
    project.set_orientation(2, ReadOptions("y"))
    project.paths.open_scan(project.scans[2])
    (results / f".partial-00000000-1-00000000-{'b' * 16}").mkdir()
    (results / f"{'c' * 16}.npy").touch()
    (results / f"mine-{'d' * 16}").touch()
    (root / "cache" / "mine").mkdir()
    (root / "cache" / "2-y-own").mkdir()  # of version 1
    project.paths.runs_directory.mkdir()
    (project.paths.runs_directory / ".tmpAb3dEf").touch()
    reopen_project()
    assert not any(project.paths.runs_directory.iterdir())
    assert {path.name for path in results.iterdir()} == {
        kept_name,
        f"{'a' * 16}.npy",
        f"mine-{'d' * 16}",
    }
    cache_names = {path.name for path in (root / "cache").iterdir()}
    assert cache_names == {f"2-y-own-v{CACHE_VERSION}", "mine"}


DAMAGE = {
    "no store": lambda result: shutil.rmtree(result.parent),
    "no array": lambda result: (result / "confidence.npy").unlink(),
    "truncated": lambda result: os.truncate(result / "class_id.npy", 100),
    "no index": lambda result: (result.parent / f"{'a' * 16}.npy").unlink(),
    "bad provenance": lambda result: (result / "stamp.json").write_text("[]"),
    "outside": lambda result: (result / "stamp.json").write_text('{"index": "../x", "bytes": 0}'),
    "pipe": lambda result: ((result / "stamp.json").unlink(), os.mkfifo(result / "stamp.json")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_result_is_dropped_and_can_be_replaced(
    project, reopen_project, store_prediction, damage
):
    if damage == "pipe" and not hasattr(os, "mkfifo"):
        pytest.skip("this system has no named pipes")
    project.commit_results([(1, "prediction", name := store_prediction(1))])
    DAMAGE[damage](project.paths.result_store.directory / name)
    with pytest.raises(ProjectError, match="labels are safe"):
        project.labelling(1)
    reopened = reopen_project()
    assert [(entry.id, kind) for entry, kind in reopened.lost_results] == [(1, "prediction")]
    assert np.count_nonzero(reopened.labelling(1).class_id) == 2
    reopened.commit_results([(1, "prediction", store_prediction(1))])
    assert np.count_nonzero(reopen_project().labelling(1).class_id) == 999


def test_result_with_invalid_array_is_rejected(project, store_prediction):
    project.commit_results([(1, "prediction", name := store_prediction(1))])
    np.save(project.paths.result_store.directory / name / "class_id.npy", np.array([-5], np.int16))
    with pytest.raises(ProjectError, match="damaged"):
        project.labelling(1)


def test_transient_read_error_keeps_result(project, reopen_project, store_prediction, monkeypatch):
    def raise_io_error(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    project.commit_results([(1, "prediction", store_prediction(1))])
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.read_bytes", raise_io_error)
        with pytest.raises(ProjectError, match="cannot be read: Input/output error"):
            reopen_project().labelling(1)
    assert reopen_project().labelling(1).class_id[5] == 1
