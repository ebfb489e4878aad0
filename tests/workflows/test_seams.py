"""Tests of the cross-fading of predictions along the cuts between blocks and between tiles."""

from functools import partial

import laspy
import numpy as np
import pytest
from scipy.spatial import cKDTree

from mpg.geometry.building import open_working_set
from mpg.project import Origin, Project, Stroke
from mpg.workflows.events import ResultReady
from mpg.workflows.learning import preparation
from mpg.workflows.project_setup import populate_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import VOXEL_SIZE_KEY
from mpg.workflows.train import train_project

VOXEL_SIZE = 0.08  # the street is then wide enough for two blocks


@pytest.mark.parametrize(
    ("cut", "effort"), [("blocks", "preview"), ("tiles", "preview"), ("blocks", "standard")]
)
def test_cross_fading_removes_class_borders_along_cuts(cut, effort, demo, tmp_path, monkeypatch):
    cloud, rng = laspy.read(demo.scan), np.random.default_rng(0)
    cloud.points = cloud.points[np.argsort(cloud.x)]
    tile_points = np.array_split(np.arange(len(cloud)), 3 if cut == "tiles" else 1)
    paths = [tmp_path / f"{index}.las" for index in range(len(tile_points))]
    for path, points in zip(paths, tile_points):
        laspy.LasData(cloud.header, cloud.points[points]).write(path)
    if cut == "blocks":
        open_blocks = partial(open_working_set, block_voxels=10_000)
        monkeypatch.setattr(preparation, "open_working_set", open_blocks)

    with Project.create(tmp_path / "project") as project:
        populate_project(project, paths, classes=demo.classes)
        project.set_setting(VOXEL_SIZE_KEY, VOXEL_SIZE)
        # Random labels make the classifier unsure, so that the two sides of a cut disagree.
        clicks = [
            Stroke(scan_id, np.sort(rng.choice(len(points), 2, False)), item.id, Origin.CLICK)
            for scan_id, points in enumerate(tile_points, 1)
            for item in project.scheme
        ]
        project.edit("Clicks", clicks)
        unblended = {}

        def keep_first_prediction(event):
            is_prediction = isinstance(event, ResultReady) and event.kind == "prediction"
            if is_prediction and event.scan_id not in unblended:
                unblended[event.scan_id] = project.labelling(event.scan_id).class_id

        train_project(project, TrainingOptions(effort, steps=2), listener=keep_first_prediction)
        blended = np.concatenate([project.labelling(i).class_id for i in project.scans])
        scans = preparation.prepare_scans(project.snapshot())
        parts = np.concatenate(
            [i + scans[i].find_block_indices(scans[i].voxel_of_point) for i in project.scans]
        )

    pairs = cKDTree(cloud.xyz).query_pairs(3 * VOXEL_SIZE, output_type="ndarray").T
    cut_pairs = pairs[:, np.not_equal(*parts[pairs])]
    before = np.concatenate([unblended[scan_id] for scan_id in sorted(unblended)])
    border_counts = [np.sum(np.not_equal(*ids[cut_pairs])) for ids in (before, blended)]
    # Where the network overrules the preview, nothing is cross-faded.
    assert border_counts[1] < (0.85 if effort == "preview" else 0.95) * border_counts[0]
    assert np.mean(blended == before) > 0.9
