"""Starting a project from a model, and the identity of an `apply` job."""

import hashlib
import json

import numpy as np
import psutil
import pytest

from mpg.project import NO_CLASS, Project
from mpg.scans import ReadOptions
from mpg.workflows.apply import apply_model, tile_worker
from mpg.workflows.apply.manifests import compute_job_hash
from mpg.workflows.export import ExportOptions
from mpg.workflows.model_store import ModelCard
from mpg.workflows.settings import find_last_model, find_starting_model, get_voxel_size
from mpg.workflows.train.pretrained import find_model, start_from_model


def test_undo_reverts_classes_model_and_voxel_size(previewed, tmp_path):
    with Project.create(tmp_path / "new") as project:
        project.set_setting("voxel_size", 7)
        start_from_model(project, find_last_model(previewed))
        started_state = len(project.scheme), find_starting_model(project), get_voxel_size(project)
        assert started_state[0] == len(previewed.scheme) and started_state[1].is_dir()
        assert started_state[2] == ModelCard.load(find_last_model(previewed)).voxel_size
        project.undo()
        assert (len(project.scheme), find_last_model(project), get_voxel_size(project)) == (
            0,
            None,
            7,
        )
    with Project(tmp_path / "new") as project:
        project.redo()
        assert (
            len(project.scheme),
            find_starting_model(project),
            get_voxel_size(project),
        ) == started_state


@pytest.mark.parametrize("own_names", [[], ["tree house", "wall"]])
def test_start_from_model_uses_current_classes_of_source_project(previewed, tmp_path, own_names):
    kept, merged, deleted, *others = previewed.scheme
    scheme = previewed.scheme.merging(merged.id, into=kept.id).removing(deleted.id)
    previewed.edit("Edit classes", scheme=scheme.changing(kept.id, name="shell"))
    with Project.create(tmp_path / "new") as project:
        for name in own_names:
            project.edit("Add class", scheme=project.scheme.adding(name))
        start_from_model(project, *find_model(previewed.paths.root))
        class_ids = ModelCard.load(find_starting_model(project)).class_ids
        names = {label_class.id: label_class.name for label_class in project.scheme} | {
            NO_CLASS: None
        }
        output_names = [
            names[class_id] for class_id in project.scheme.resolve_ids(np.array(class_ids))
        ]
    assert output_names == ["shell", "shell", None, *(label_class.name for label_class in others)]


def test_job_hash_of_unedited_model_matches_version_1(previewed):
    model = find_last_model(previewed)
    files = [(model / name).read_bytes() for name in ("model.json", "preview.safetensors")]
    options = {"min_confidence": 0.0, "per_class": True}
    options |= dict.fromkeys(["evidence", "label_origin", "native_codes"], False)
    orientation = {"metres_per_unit": 0.001, "up_axis": "y"}
    hashed = [[hashlib.sha256(content).hexdigest() for content in files], options, orientation]
    expected_hash = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()

    arguments = model, ExportOptions(per_class=True), ReadOptions("y", 0.001)
    recoloured = previewed.scheme.changing(1, colour="#000000")
    assert compute_job_hash(*arguments) == compute_job_hash(*arguments, recoloured) == expected_hash
    assert compute_job_hash(*arguments, previewed.scheme.changing(1, code=200)) != expected_hash
    assert (
        compute_job_hash(*arguments[:2], ReadOptions("y", 0.001, ("y", "x", "z"))) != expected_hash
    )


@pytest.mark.skipif(not psutil.LINUX, reason="lists the memory maps of a child process")
def test_finished_tile_leaves_no_scratch_file_mapped(previewed, demo, tmp_path, monkeypatch):
    """Windows cannot delete a file while any process maps it."""
    wait_for_outcome, mapped_paths = tile_worker._wait_for_outcome, []

    def record_maps(worker, listener):
        outcome = wait_for_outcome(worker, listener)
        children = psutil.Process().children()
        paths = [region.path for child in children for region in child.memory_maps()]
        mapped_paths.append([path for path in paths if "/.partial-" in path])
        return outcome

    monkeypatch.setattr(tile_worker, "_wait_for_outcome", record_maps)
    apply_model(find_last_model(previewed), [demo.scan], tmp_path / "out")
    assert mapped_paths == [[]]
