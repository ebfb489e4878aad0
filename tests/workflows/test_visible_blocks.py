"""The order in which a preview pass predicts visible and hidden blocks."""

import shutil
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from mpg.assist.embedding import GeometryEmbedding
from mpg.demo import Street
from mpg.geometry.building import open_working_set
from mpg.project import NO_CLASS
from mpg.workflows.events import ResultReady
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.predict import update_predictions
from mpg.workflows.requests import VisiblePoints
from mpg.workflows.result_commit import create_committing_listener
from mpg.workflows.settings import VOXEL_SIZE_KEY


class PassCancelled(Exception):
    pass


def run_pass(project, get_visible_points=lambda: None, max_results=None):
    """Return scan 1's classes after each stored result, cancelling after `max_results`."""
    results = []

    def record_event(event):
        if isinstance(event, ResultReady) and event.scan_id == 1:
            results.append(project.labelling(1).class_id)
        elif len(results) == max_results:
            raise PassCancelled

    listener = create_committing_listener(project, record_event)
    scans = prepare_scans(project.snapshot(), listener=listener)
    with suppress(PassCancelled):
        update_predictions(
            ProjectPreview(project.snapshot(examples_only=True), scans),
            listener,
            get_visible_points=get_visible_points,
        )
    return results


@pytest.fixture
def blocks(clicked, monkeypatch):
    """Return the unclicked point indices of each block."""
    open_small_blocks = partial(open_working_set, block_voxels=3000)
    monkeypatch.setattr("mpg.workflows.learning.preparation.open_working_set", open_small_blocks)
    monkeypatch.setattr("mpg.workflows.predict.FIRST_BATCH_VOXELS", 1)
    monkeypatch.setattr("mpg.workflows.predict.seams.MIN_WEIGHT", 1)  # no result for the cuts
    clicked.set_setting(VOXEL_SIZE_KEY, 0.05)
    working_set = prepare_scans(clicked.snapshot())[1]
    voxels = np.array(working_set.voxel_of_point)
    voxels[clicked.get_labels(1).point_indices] = -1
    voxel_slices = [files.voxel_slice for files in working_set.blocks]
    assert len(voxel_slices) >= 4
    return [np.flatnonzero((span.start <= voxels) & (voxels < span.stop)) for span in voxel_slices]


def make_visible_points(*blocks):
    """Return one visible point for each of `blocks`, with descending priority."""
    points = np.array([block[0] for block in blocks])
    return VisiblePoints({1: points}, {1: np.arange(len(points), 0, -1)})


def find_labelled_blocks(classes, blocks):
    return {index for index, points in enumerate(blocks) if (classes[points] != NO_CLASS).any()}


def test_visible_blocks_are_stored_first_with_final_classes(clicked, blocks):
    visible = make_visible_points(blocks[3], blocks[1])
    first, second, complete = run_pass(clicked, lambda: visible)
    assert (find_labelled_blocks(first, blocks), find_labelled_blocks(second, blocks)) == (
        {3},
        {3, 1},
    )
    assert complete[np.concatenate(blocks)].all() and not clicked.scans[1].has_partial_prediction
    np.testing.assert_array_equal(second[second != NO_CLASS], complete[second != NO_CLASS])
    assert not run_pass(clicked, lambda: visible)


def test_prediction_order_follows_view_changes(clicked, blocks):
    before, after = (
        make_visible_points(blocks[3], blocks[1]),
        make_visible_points(blocks[2], blocks[3]),
    )
    first, second, _ = run_pass(
        clicked, lambda: after if clicked.scans[1].prediction_name else before
    )
    assert (find_labelled_blocks(first, blocks), find_labelled_blocks(second, blocks)) == (
        {3},
        {3, 2},
    )


def test_cancelled_pass_does_not_affect_next_pass(clicked, blocks):
    (before,) = run_pass(clicked)
    other_class_id = next(entry.id for entry in clicked.scheme if entry.id != before[blocks[2][0]])
    clicked.click(1, blocks[2][0], other_class_id)
    visible = make_visible_points(blocks[2])
    (amended,) = run_pass(clicked, lambda: visible, max_results=1)
    changed = np.flatnonzero(amended != before)
    assert len(changed) > 1 and np.isin(changed, blocks[2]).all()
    clicked.undo()  # back to the revision that the complete prediction was computed at
    np.testing.assert_array_equal(run_pass(clicked), [before])


def test_predictions_update_when_labelled_scans_change(clicked, tmp_path):
    path = Street(3000, tile=5).write(tmp_path / "other.laz")
    extra = clicked.add_scan(path)
    clicked.click(extra.id, 0, 1)
    assert run_pass(clicked)
    shutil.move(path, tmp_path / "away.laz")
    assert not run_pass(clicked), "a missing scan must not change what is shown"
    clicked.click(1, 0, 1)
    assert run_pass(clicked)
    clicked.relink_scan(extra.id, tmp_path / "away.laz")
    assert run_pass(clicked) and not run_pass(clicked)
    clicked.remove_scan(extra.id)
    assert run_pass(clicked)


def test_pass_over_many_blocks_keeps_the_embeddings_of_its_first_blocks(
    clicked, blocks, monkeypatch
):
    monkeypatch.setattr("mpg.workflows.learning.embedding_cache.MAX_CACHED_BLOCKS", 2)
    scans = prepare_scans(clicked.snapshot())
    cache, block_files = scans.embedding_cache, scans[1].blocks
    basis = GeometryEmbedding.fit(block_files[0].patches.features[:])

    def embed_blocks(ordered_files):
        cache.start_pass()
        return [cache.embed_block(basis, files) for files in ordered_files]

    for ordered_files in (block_files, block_files[::-1]):
        first, second = embed_blocks(ordered_files), embed_blocks(ordered_files)
        is_reused = [old is new for old, new in zip(first, second)]
        assert is_reused == [True, True] + [False] * (len(block_files) - 2)
