"""A project stored in format version 1 must always open. See make_version_1.py."""

import shutil
from dataclasses import astuple
from pathlib import Path

import numpy as np

from mpg.project import LabelClass, Origin, Project
from mpg.scans import ReadOptions, read_field
from mpg.workflows.export import export_project
from mpg.workflows.objects import ScanObject, merge_objects
from mpg.workflows.objects.edits import read_edits
from mpg.workflows.settings import get_voxel_size
from mpg.workflows.teamwork import merge_project


def get_label_rows(labels):
    return list(zip(*(column.tolist() for column in astuple(labels))))


def test_version_1_project_opens_with_all_contents(tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "copy")
    with Project(directory / "project") as project:
        assert list(project.scheme) == [
            LabelClass(1, "wall", "#E69F00", 64, "1"),
            LabelClass(2, "fenêtre", "#123456", 0, "2"),
        ]
        assert project.scheme.last_id == 5 and get_voxel_size(project) == 0.25
        assert [
            (entry.name, entry.point_count, entry.is_done, entry.orientation)
            for entry in project.scans.values()
        ] == [
            ("open.laz", 200, False, ReadOptions()),
            ("done.laz", 200, True, ReadOptions("y", 0.5)),
        ]
        assert get_label_rows(project.get_labels(1)) == [
            (1, 1, Origin.CLICK),
            (10, 2, Origin.STROKE),
            (11, 2, Origin.STROKE),
            (30, 1, Origin.ACCEPTED),
            (40, 2, Origin.IMPORTED),
            (41, 1, Origin.PROTECTED),
        ]

        (audit,) = project.audit_table.audits
        assert (audit.seed, audit.scan_ids, audit.last_class_id) == (7, (1, 2, 3), 5)
        assert audit.is_used_for_gate and audit.pending_indices == [3]
        assert audit.questions[1].tolist()[:-1] == (1, 102, 1, 0.5, 25, 2)

        points = np.arange(4)
        assert project.labelling(1, points).confidence.tolist() == [0, 1, 0.5, 0.75]
        base, amendment = project.paths.load_prediction(project.scans[1]).parts
        assert base.values.class_id.tolist() == [1, 3] and amendment.spans == [(1, 2)]
        evidence = project.paths.load_evidence(project.scans[1])
        assert evidence.look_up(points, "ppf_class").tolist() == [0, 1, 3, 1]
        assert evidence.look_up(points, "plf_entropy").tolist() == [0, 0.1875, 0.125, 0.1875]
        exported, _ = export_project(project, tmp_path / "out")
        assert read_field(exported, "classification")[:4].tolist() == [1, 64, 64, 64]

        assert project.add_scan(directory / "removed.laz").id == 3
        assert (
            get_label_rows(project.get_labels(2))
            == get_label_rows(project.get_labels(3))
            == [(30, 1, Origin.ACCEPTED)]
        )
        assert project.redo().title == "Click fenêtre" and project.redo() is None
        assert [project.undo().title for _ in range(3)] == ["Click fenêtre", "Delete", "Merge"]
        assert project.get_labels(1).look_up(np.array([10, 50, 60]))[0].tolist() == [3, 4, 0]


def test_version_1_project_stores_a_merge_and_an_object_edit(tmp_path):
    ours, theirs = (
        shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / name) / "project"
        for name in ("ours", "theirs")
    )
    with Project(theirs) as project:
        project.click(1, 70, 2)
    vector, outline = np.zeros(2), np.zeros((4, 2))
    objects = [
        ScanObject(object_id, 2, 1, None, vector, vector, 0, outline, 0, 1, np.ones(3))
        for object_id in (1, 2)
    ]
    with Project(ours) as project:
        expected = get_label_rows(project.get_labels(1))
        plan = merge_project(project, theirs)
        assert not (plan.conflicts or plan.new_scans or plan.notes)
        merge_objects(project, objects)
    with Project(ours) as project:
        assert get_label_rows(project.get_labels(1)) == [*expected, (70, 2, Origin.CLICK)]
        assert [edit.scan_ids for edit in read_edits(project.settings)] == [[1, 1]]
        project.undo(), project.undo()
        assert get_label_rows(project.get_labels(1)) == expected
        assert not list(read_edits(project.settings))
