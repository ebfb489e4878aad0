import errno
import hashlib
import os
import pickle
import shutil
import sys
from dataclasses import astuple
from pathlib import Path

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import LabelError, ProjectError, ScanError
from mpg.project import NO_CLASS, Origin, Project, Scheme, Stroke
from mpg.scans import ReadOptions, compute_fingerprint


def test_reopen_restores_all_state(project, reopen_project, store_prediction):
    project.set_orientation(2, ReadOptions("y", 0.001))
    project.commit_results([(2, "prediction", store_prediction(2))])
    project.mark_done(2)
    project.set_setting("view", {"zoom": [1, 2]})
    project.undo()
    expected = dict(project.scans), project.settings, project.scheme, project.revision
    reopened = reopen_project()
    assert (reopened.scans, reopened.settings, reopened.scheme, reopened.revision) == expected
    assert reopened.get_labels(1).point_indices.tolist() == [10]
    assert reopened.redo().title == "Click door"


def test_create_and_open_reject_unsuitable_directories(project, reopen_project, tmp_path):
    project.close()
    with pytest.raises(ProjectError, match="a project already"):
        Project.create(project.paths.root)
    with pytest.raises(ProjectError, match="not a project"):
        Project(tmp_path)
    with pytest.raises(ProjectError, match="No project can be made"):
        Project.create(project.scans[1].path / "inside a file")
    assert len(reopen_project().get_labels(1)) == 2


@pytest.mark.parametrize(
    ("scan_id", "points", "class_id"),
    [
        (1, [1000], 1),
        (1, [-1], 1),
        (1, [2**32], 1),
        (1, [0.5], 1),
        (1, [True], 1),
        (1, [0], 3),
        (3, [0], 1),
    ],
)
def test_invalid_stroke_changes_nothing(project, reopen_project, scan_id, points, class_id):
    with pytest.raises(LabelError):
        valid_stroke = Stroke(1, [5], 1, Origin.CLICK)
        project.edit(
            "Paint", [valid_stroke, Stroke(scan_id, np.array(points), class_id, Origin.STROKE)]
        )
    assert (
        project.get_labels(1).point_indices.tolist()
        == reopen_project().get_labels(1).point_indices.tolist()
        == [10, 20]
    )


def test_stroke_copies_its_point_indices(project):
    points = np.array([1, 2], np.uint32)
    project.edit("Import", [Stroke(2, points, 1, Origin.IMPORTED)])
    points += 100
    project.undo(), project.redo()
    assert project.get_labels(2).point_indices.tolist() == [1, 2]


def test_snapshot_is_unaffected_by_later_edits(project):
    snapshot = project.snapshot()
    project.erase_labels(1, [10])
    project.remove_scan(2)
    assert snapshot.labels[1].point_indices.tolist() == [10, 20] and len(snapshot.scans) == 2


def test_snapshot_survives_pickling(project):
    unpickled = pickle.loads(pickle.dumps(project.snapshot()))
    assert unpickled.scans == tuple(project.scans.values()) and not len(unpickled.labels[2])
    columns = [column.tolist() for column in astuple(unpickled.labels[1])]
    assert columns == [[10, 20], [1, 2], [Origin.CLICK] * 2]


def test_examples_subsample_strokes_and_keep_all_clicks(project):
    project.edit("Paint", [Stroke(2, np.arange(900), 1, Origin.STROKE)])
    project.edit("Clicks", [Stroke(2, np.arange(900, 1000), 2, Origin.CLICK)])
    examples = project.snapshot(examples_only=True).labels[2]
    assert np.bincount(examples.class_id).tolist() == [0, 24, 100]


def test_edit_rejects_outdated_scheme(project):
    outdated = project.scheme
    project.edit("Add", scheme=outdated.adding("roof"))
    with pytest.raises(LabelError, match="changed meanwhile"):
        project.edit("Rename", scheme=outdated.changing(1, name="facade"))


def test_undone_class_id_is_not_reused(project, reopen_project, store_prediction):
    project.edit("Add", scheme=project.scheme.adding("roof"))
    project.commit_results([(2, "prediction", store_prediction(3))])
    project.undo()
    project.click(1, 30, 1)  # and so the roof cannot be redone
    reopened = reopen_project()
    reopened.edit("Add", scheme=reopened.scheme.adding("tree"))
    assert set(reopened.labelling(2).class_id) == {NO_CLASS}


def test_new_class_avoids_reserved_las_codes():
    scheme = Scheme().adding("wall").adding("window").adding(" Ground")
    assert [label_class.code for label_class in scheme] == [64, 65, 2]


@pytest.mark.parametrize(
    "change",
    [{"name": "DOOR"}, {"name": " "}, {"code": 65}, {"code": 256}, {"key": "2"}, {"colour": "red"}],
)
def test_scheme_rejects_duplicate_or_invalid_fields(change):
    with pytest.raises(LabelError):
        Scheme().adding("wall").adding("door").changing(1, **change)


def test_scheme_rejects_256th_class():
    scheme = Scheme()
    for index in range(255):
        scheme = scheme.adding(str(index))
    assert len({label_class.colour for label_class in scheme}) == 255
    with pytest.raises(LabelError, match="at most 255"):
        scheme.adding("one more")


def test_readded_scan_keeps_its_id_and_labels(project, scan_paths):
    project.remove_scan(1)
    assert list(project.scans) == [2]
    assert project.add_scan(scan_paths[0]).id == project.add_scan(scan_paths[0]).id == 1
    assert list(project.scans) == [1, 2] and len(project.get_labels(1)) == 2


def test_copied_scan_gets_its_own_id(project, scan_paths):
    copy = shutil.copy(scan_paths[0], scan_paths[0].with_name("copy.las"))
    assert project.add_scan(copy).id == 3
    project.remove_scan(1)
    assert project.add_scan(copy).id == 3 and 1 not in project.scans


def test_scan_limit_applies_to_readded_scan(project, scan_paths, monkeypatch):
    monkeypatch.setattr("mpg.project.project.MAX_SCANS", 1)
    project.remove_scan(2)
    assert project.add_scan(scan_paths[0]).id == 1
    with pytest.raises(ProjectError, match="at most 1 scans"):
        project.add_scan(scan_paths[1])


def test_moved_scan_is_reported_and_can_be_relinked(project, reopen_project, scan_paths):
    moved = scan_paths[0].rename(scan_paths[0].with_name("moved.las"))
    with pytest.raises(ScanError, match=r"north\.las is missing.*relink"):
        project.paths.open_scan(project.scans[1])
    with pytest.raises(ScanError, match="not the file that was labelled"):
        project.relink_scan(1, scan_paths[1])
    project.relink_scan(1, moved)
    reopened = reopen_project()
    assert (
        len(reopened.paths.open_scan(reopened.scans[1])) == 1000
        and len(reopened.get_labels(1)) == 2
    )


def test_checksum_detects_change_outside_fingerprint(project, tmp_path, monkeypatch):
    monkeypatch.setattr("mpg.scans.formats.FINGERPRINT_BLOCKS", 2)  # only both ends
    monkeypatch.setattr("mpg.project.checksums.FINGERPRINT_BYTES", 0)
    entry = project.add_scan(path := Street(5000).write(tmp_path / "large.las"))
    project.paths.open_scan(entry)
    os.utime(path, (0, 1))  # as a copy would have
    entry.verify_file()
    original = shutil.copy(path, tmp_path / "original.las")

    scan = laspy.read(path)
    scan.points.array[[2500, 2501]] = scan.points.array[[2501, 2500]]
    scan.write(path)
    assert compute_fingerprint(path) == entry.fingerprint
    with pytest.raises(ScanError, match="has changed since it was added"):
        project.paths.open_scan(entry)
    with pytest.raises(ScanError, match="not the file that was labelled"):
        project.relink_scan(entry.id, shutil.copy(path, tmp_path / "edited.las"))
    assert project.add_scan(path).id != entry.id
    project.relink_scan(entry.id, original).verify_file()


@pytest.mark.parametrize("damage", ["{", "[]", '{"fingerprint": "another"}', "pipe"])
def test_damaged_checksum_is_recomputed(project, scan_paths, monkeypatch, damage):
    if damage == "pipe" and not hasattr(os, "mkfifo"):
        pytest.skip("this system has no named pipes")
    monkeypatch.setattr("mpg.project.checksums.FINGERPRINT_BYTES", 0)
    project.paths.checksums_directory.mkdir()
    checksum_path = project.paths.checksums_directory / "1.json"
    os.mkfifo(checksum_path) if damage == "pipe" else checksum_path.write_text(damage)
    project.paths.open_scan(project.scans[1])
    assert hashlib.sha256(scan_paths[0].read_bytes()).hexdigest() in checksum_path.read_text()


def test_changed_scan_is_detected_despite_cache(project, scan_paths):
    project.paths.open_scan(project.scans[1])
    content = scan_paths[0].read_bytes()
    scan_paths[0].write_bytes(
        content[:-72] + content[-36:] + content[-72:-36]
    )  # two points swapped
    with pytest.raises(ScanError, match="has changed since it was added"):
        project.paths.open_scan(project.scans[1])
    assert not len(project.get_labels(project.add_scan(scan_paths[0]).id))


@pytest.mark.parametrize("with_scans", [True, False])
def test_moved_project_finds_its_scans(project, reopen_project, tmp_path, with_scans):
    project.close()
    (destination := tmp_path / "else" / "where").mkdir(parents=True)
    for name in ("project", "scans") if with_scans else ("project",):
        (tmp_path / name).rename(destination / name)
    for options in ({"read_only": True}, {}, {}):
        reopened = reopen_project(destination / "project", **options)
        assert (
            reopened.scans[1].path == (destination if with_scans else tmp_path) / "scans/north.las"
        )
        reopened.scans[1].verify_file()


def test_edit_reports_project_moved_while_open(project, reopen_project, tmp_path):
    moved = project.paths.root.rename(tmp_path / "moved")
    with pytest.raises(ProjectError, match="moved or deleted"):
        project.click(1, 30, 1)
    assert len(project.get_labels(1)) == len(reopen_project(moved).get_labels(1)) == 2


def test_scan_path_through_symlink_is_resolved(project, reopen_project, tmp_path, scan_paths):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep" / "link").symlink_to(scan_paths[0].parent)
    project.relink_scan(1, tmp_path / "deep" / "link" / ".." / "scans" / "north.las")
    assert project.scans[1].path == reopen_project().scans[1].path == scan_paths[0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_name_survives_reopen(project, reopen_project, scan_paths):
    non_utf8_path = scan_paths[0].rename(scan_paths[0].with_name(os.fsdecode(b"fa\xe7ade.las")))
    project.relink_scan(1, non_utf8_path)
    project.edit(f"Import {non_utf8_path.name}", scheme=project.scheme)
    reopened = reopen_project()
    assert (
        reopened.scans[1].path == non_utf8_path
        and reopened.history.undo_stack[-1].title == f"Import {non_utf8_path.name}"
    )


def test_directory_permissions_are_tested_by_access_not_by_os_access(
    project, reopen_project, monkeypatch
):
    """On Windows, `os.access` is true for every directory."""

    def deny_access(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(os, "access", lambda *_, **__: True)
    monkeypatch.setattr(Path, "touch", deny_access)
    with pytest.raises(ProjectError, match="cannot be written to: the folder is read-only"):
        reopen_project()
    assert len(reopen_project(read_only=True).get_labels(1)) == 2


def test_synced_project_stores_cache_in_user_directory(
    project, reopen_project, tmp_path, monkeypatch
):
    monkeypatch.setattr("mpg.locations.get_user_cache_directory", lambda: tmp_path / "user-cache")
    project.paths.open_scan(project.scans[1])
    project.close()
    root = shutil.copytree(project.paths.root, tmp_path / "OneDrive - Firm" / "project")
    synced = reopen_project(root)
    assert len(synced.paths.open_scan(synced.scans[1])) == 1000
    assert not any((root / "cache").iterdir())
    assert any((tmp_path / "user-cache").rglob("xyz*"))
