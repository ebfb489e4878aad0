"""Packing a project, and merging a colleague's project into it."""

import os
import shutil
import sys
from zipfile import ZipFile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.errors import ExportError, LabelError, ProjectError
from mpg.project import Origin, Project, Stroke
from mpg.workflows.finishing import freeze_predictions, set_class_locked
from mpg.workflows.teamwork import apply_merge, merge_project, pack_project, plan_merge
from mpg_annotator.cli import run_command_line

POINT_COUNT = 50


def write_scan(path, seed=0):
    path.parent.mkdir(exist_ok=True)
    xyz = np.random.default_rng(seed).uniform(0, 10, (POINT_COUNT, 3))
    np.savetxt(path, xyz, "%.3f", header="x y z", comments="")
    return path


def create_project(directory, scans, class_names):
    project = Project.create(directory)
    for scan in scans:
        project.add_scan(scan)
    for name in class_names:
        project.edit(f"Add {name}", scheme=project.scheme.adding(name))
    return project


def paint_points(project, points, name, scan_id=1):
    class_id = project.scheme.find(name).id if name else 0
    origin = Origin.STROKE if name else Origin.NONE
    project.edit("Brush", [Stroke(scan_id, np.array(points), class_id, origin)])


def get_names(project, scan_id=1):
    labels = project.get_labels(scan_id)
    names = [project.scheme[class_id].name for class_id in labels.class_id]
    return dict(zip(labels.point_indices.tolist(), names))


def hand_over(project, directory, **options):
    with ZipFile(pack_project(project.snapshot(), directory / "packed.zip", **options)) as archive:
        archive.extractall(directory)
    return Project(directory / project.paths.root.name)


@pytest.fixture
def ours(tmp_path):
    scan = write_scan(tmp_path / "scans" / "a.xyz")
    with create_project(tmp_path / "ours", [scan], ["wall", "window"]) as project:
        yield project


def test_merge_matches_scans_by_content_and_classes_by_name(ours, tmp_path):
    renamed = shutil.copy(ours.scans[1].path, tmp_path / "renamed.xyz")
    scans = [write_scan(tmp_path / "b.xyz", seed=1), renamed]
    with create_project(tmp_path / "theirs", scans, ["door", "Window", "wall"]) as theirs:
        paint_points(theirs, [1, 2, 3], "window", scan_id=2)
        paint_points(theirs, [7], "door", scan_id=1)
        theirs.click(2, 9, theirs.scheme.find("door").id)
    paint_points(ours, [3, 4], "wall")
    plan = merge_project(ours, tmp_path / "theirs")
    assert get_names(ours) == {1: "window", 2: "window", 3: "wall", 4: "wall", 9: "door"}
    assert ours.get_labels(1).clicks.point_indices.tolist() == [9]
    assert get_names(ours, 2) == {7: "door"}
    assert list(map(plan.describe_conflict, plan.conflicts)) == [
        "a.xyz: 1 point is wall here, but window in theirs"
    ]
    revision = ours.revision
    merge_project(ours, tmp_path / "theirs")
    assert ours.revision == revision, "a second merge has nothing to add"
    ours.undo()
    assert (get_names(ours), get_names(ours, 2)) == ({3: "wall", 4: "wall"}, {})
    assert len(ours.scheme) == 2


names = st.sampled_from([None, "wall", "window"])


@given(st.lists(st.tuples(names, names, names), min_size=1, max_size=12), st.booleans())
def test_merge_of_a_copy_takes_each_side_s_changes(tmp_path_factory, states, prefer_theirs):
    directory = tmp_path_factory.mktemp("merge")

    def paint_column(project, column):
        for name in (None, "wall", "window"):
            if points := [point for point, row in enumerate(states) if row[column] == name]:
                paint_points(project, points, name)

    scan = write_scan(directory / "a.xyz")
    with create_project(directory / "ours", [scan], ["wall", "window"]) as ours:
        paint_column(ours, 0)
        with hand_over(ours, directory / "out") as theirs:
            paint_column(theirs, 2)
        paint_column(ours, 1)
        plan = merge_project(ours, theirs.paths.root, prefer_theirs=prefer_theirs)
        merged = get_names(ours)
    for point, (base, our_name, their_name) in enumerate(states):
        takes_theirs = their_name != base and (our_name == base or prefer_theirs)
        assert merged.get(point) == (their_name if takes_theirs else our_name)
    conflict_count = sum(len(conflict.their_labels) for conflict in plan.conflicts)
    assert conflict_count == sum(len(set(row)) == 3 for row in states)


def test_finished_scan_arrives_whole_and_is_one_undo_step(previewed, tmp_path):
    with hand_over(previewed, tmp_path / "out") as theirs:
        assert np.array_equal(theirs.labelling(1).class_id, previewed.labelling(1).class_id)
        assert theirs.scans[1].path.is_relative_to(theirs.paths.root)
        assert not theirs.paths.cache_root.exists() and previewed.paths.cache_root.exists()
        paint_points(theirs, range(100, 200), theirs.scheme.classes[0].name)
        theirs.mark_done(1)
        expected = theirs.labelling(1)
    label_count, root = len(previewed.get_labels(1)), previewed.paths.root
    merge_project(previewed, theirs.paths.root)
    previewed.close()
    with Project(root) as project:
        assert project.scans[1].is_done
        merged = project.labelling(1)
        assert np.array_equal(merged.class_id, expected.class_id)
        assert np.array_equal(merged.confidence, expected.confidence)
        assert np.array_equal(merged.origin == Origin.NONE, expected.origin == Origin.NONE)
        project.undo()
        assert not project.scans[1].is_done and len(project.get_labels(1)) == label_count
        project.redo()
        assert project.scans[1].is_done


def store_prediction(project, names):
    """Give the first scan a prediction that cycles through the class `names`."""
    class_ids = np.resize([project.scheme.find(name).id for name in names], POINT_COUNT)
    name = project.paths.result_store.add_point_classes([class_ids], POINT_COUNT)
    project.commit_results([(1, "prediction", name)])


@pytest.fixture
def theirs(ours, tmp_path):
    with hand_over(ours, tmp_path / "out") as project:
        yield project


def test_second_merge_takes_only_their_later_changes(ours, theirs):
    paint_points(theirs, [1, 2, 3], "window")
    merge_project(ours, theirs.paths.root)
    (
        paint_points(ours, [1], None),
        paint_points(theirs, [2], None),
        paint_points(theirs, [3], "wall"),
    )
    for _ in range(2):
        assert not merge_project(ours, theirs.paths.root).conflicts
        assert get_names(ours) == {3: "wall"}
    assert not merge_project(theirs, ours.paths.root).conflicts
    assert get_names(theirs) == {3: "wall"}
    ours.undo()
    assert get_names(ours) == {2: "window", 3: "window"}
    merge_project(ours, theirs.paths.root)
    assert get_names(ours) == {3: "wall"}, "undo also reverts the base"


def test_kept_conflict_can_be_decided_by_another_merge(ours, theirs):
    (
        paint_points(ours, [1, 2], "wall"),
        paint_points(theirs, [1], "window"),
        paint_points(theirs, [2], "wall"),
    )
    merge_project(ours, theirs.paths.root)
    paint_points(ours, [2], None)
    assert len(merge_project(ours, theirs.paths.root, prefer_theirs=True).conflicts) == 1
    assert get_names(ours) == {1: "window"}


@pytest.mark.parametrize("has_own_labels", [False, True])
def test_frozen_prediction_arrives_unless_we_edited_the_scan(ours, theirs, has_own_labels):
    ours.edit("Add", scheme=ours.scheme.adding("roof"))
    theirs.edit("Add", scheme=theirs.scheme.adding("door"))
    store_prediction(theirs, ["door", "wall"])
    freeze_predictions(theirs, [1])
    if has_own_labels:
        paint_points(ours, [9], "wall")
    notes = merge_project(ours, theirs.paths.root).notes
    assert ["frozen prediction of a.xyz is left out" in note for note in notes] == [
        True
    ] * has_own_labels
    expected = [0, 0] if has_own_labels else [ours.scheme.find("door").id, 1]
    assert ours.labelling(1).class_id[:2].tolist() == expected
    ours.undo()
    assert not ours.labelling(1).class_id[:2].any()


def test_merge_skips_a_removed_scan(ours, theirs):
    paint_points(theirs, [1], "window")
    ours.remove_scan(1)
    (note,) = merge_project(ours, theirs.paths.root).notes
    assert "you have removed it" in note and not ours.scans


def test_deleted_class_is_added_again_only_for_new_labels(ours, tmp_path):
    paint_points(ours, [1, 2], "wall"), paint_points(ours, [3], "window")
    with hand_over(ours, tmp_path / "out") as theirs:
        ours.edit("Delete", scheme=ours.scheme.removing(2))
        merge_project(ours, theirs.paths.root)
        assert len(ours.scheme) == 1
        paint_points(theirs, [1, 5], "window")
        merge_project(ours, theirs.paths.root)
    assert get_names(ours) == {1: "window", 2: "wall", 5: "window"}


def test_reopened_scan_is_finished_again_only_by_new_work(ours, tmp_path):
    store_prediction(ours, ["wall"])
    ours.mark_done(1)
    with hand_over(ours, tmp_path / "out") as theirs:
        assert not merge_project(ours, theirs.paths.root).notes
        ours.mark_done(1, False)
        assert not merge_project(ours, theirs.paths.root).finished_scans
        theirs.mark_done(1, False), paint_points(theirs, [1], "window"), theirs.mark_done(1)
        assert merge_project(ours, theirs.paths.root).finished_scans
        ours.mark_done(1, False)
        assert not merge_project(ours, theirs.paths.root).finished_scans


def test_scan_that_returns_packed_and_done_is_finished(ours, theirs, tmp_path):
    store_prediction(theirs, ["wall"])
    theirs.mark_done(1)
    hand_over(theirs, tmp_path / "back").close()
    merge_project(ours, tmp_path / "back" / "ours")
    assert ours.scans[1].is_done and ours.scans[1].prediction_name


def test_merge_refuses_a_locked_class(ours, theirs):
    set_class_locked(ours, 1, True)
    with pytest.raises(LabelError, match="wall is locked"):
        merge_project(ours, theirs.paths.root)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems require Unicode file names")
def test_pack_replaces_bytes_that_are_not_utf8(tmp_path):
    name = os.fsdecode(b"fa\xe7ade")
    with create_project(tmp_path / name, [write_scan(tmp_path / f"{name}.xyz")], []) as project:
        shutil.unpack_archive(pack_project(project.snapshot(), tmp_path / "p.zip"), tmp_path)
    with Project(tmp_path / "fa_ade") as project:
        assert project.scans[1].name == "fa_ade.xyz" and project.scans[1].is_present


def test_merge_reports_what_it_leaves_out(ours, tmp_path):
    scans = [ours.scans[1].path, write_scan(tmp_path / "b.xyz", seed=1)]
    with create_project(tmp_path / "theirs", scans, ["wall"]) as theirs:
        paint_points(theirs, [1, 2], "wall")
    scans[1].unlink()
    ours.mark_done(1)
    done_note, missing_note = merge_project(ours, tmp_path / "theirs").notes
    assert "2 labels on a.xyz are left out" in done_note and "b.xyz is left out" in missing_note
    assert get_names(ours) == {} and list(ours.scans) == [1]


def test_merge_refuses_an_outdated_plan_itself_and_an_archive(ours, tmp_path):
    hand_over(ours, tmp_path / "out").close()
    plan = plan_merge(ours.snapshot(), ours.history.undo_stack, (), tmp_path / "out" / "ours")
    paint_points(ours, [1], "wall")
    with pytest.raises(LabelError, match="Merge it again"):
        apply_merge(ours, plan)
    with pytest.raises(ProjectError, match="is this project"):
        merge_project(ours, ours.paths.root)
    with pytest.raises(ProjectError, match="Extract it"):
        merge_project(ours, tmp_path / "out" / "packed.zip")


def test_pack_leaks_no_directory_name_or_linked_file_and_replaces_nothing(ours, tmp_path):
    (tmp_path / "private").write_text("secret")
    ours.paths.runs_directory.mkdir()
    (ours.paths.runs_directory / "link").symlink_to(tmp_path / "private")
    with ZipFile(pack_project(ours.snapshot(), tmp_path / "p.zip", include_scans=False)) as archive:
        assert archive.namelist() == ["ours/project.sqlite"]
        assert bytes(tmp_path) not in archive.read("ours/project.sqlite")
    with pytest.raises(ExportError, match="already exists"):
        pack_project(ours.snapshot(), tmp_path / "p.zip")


def test_commands_pack_and_merge(ours, tmp_path, capsys):
    ours.close()
    assert run_command_line(["pack", str(ours.paths.root), "--out", str(tmp_path / "p.zip")]) == 0
    shutil.unpack_archive(tmp_path / "p.zip", tmp_path / "out")
    for directory, name in ((ours.paths.root, "wall"), (tmp_path / "out" / "ours", "window")):
        with Project(directory) as project:
            paint_points(project, [5, 6], name)
    arguments = ["merge", str(ours.paths.root), str(tmp_path / "out" / "ours"), "--prefer-theirs"]
    assert run_command_line(arguments) == 0
    assert "2 points are wall here, but window" in capsys.readouterr().out
    with Project(ours.paths.root) as project:
        assert get_names(project) == {5: "window", 6: "window"}
