"""Predictions that are stored block by block, while a pass over a large scan is running."""

import shutil

import numpy as np
import pytest

from mpg.errors import LabelError, ProjectError
from mpg.project import NO_CLASS, UNANSWERED, Audit, Prediction
from mpg.project.audits import QUESTION_DTYPE
from mpg.project.results import MAX_AMENDMENTS, Provenance, split_result_name
from mpg.scans import read_field
from mpg.workflows.audit import draw_audit
from mpg.workflows.export import plan_export, run_export

SPANS = [(start, start + 10) for start in range(0, 200, 10)]
VOXEL_OF_POINT = np.random.default_rng(0).integers(-1, 200, 1000, dtype=np.int32)


class FakePreview:
    """Stores results for the second scan as the preview does, and tracks the expected classes."""

    def __init__(self, project, index_file):
        np.save(index_file, VOXEL_OF_POINT)
        self._store, self._index_file = project.paths.result_store, index_file
        self._provenance, self._last_result = Provenance("b" * 16, project.revision, None), None
        self._rng, self._expected_class_ids = np.random.default_rng(1), np.zeros(200, np.uint16)

    @property
    def expected(self):
        return np.append(self._expected_class_ids, NO_CLASS)[VOXEL_OF_POINT]

    def store_complete(self):
        name = self._store.add_result(
            self._predict_span((0, 200)), self._provenance, self._index_file
        )
        self._last_result = self._store.load(Prediction, name, len(VOXEL_OF_POINT))
        return name

    def store_amendment(self, *blocks):
        values = {SPANS[block]: self._predict_span(SPANS[block]) for block in blocks}
        self._last_result = self._store.amend_result(
            self._last_result, values, self._provenance, self._index_file
        )
        return self._last_result.name

    def _predict_span(self, span):
        class_ids = self._rng.integers(1, 3, span[1] - span[0]).astype(np.uint16)
        self._expected_class_ids[slice(*span)] = class_ids
        return Prediction(class_ids, np.full(len(class_ids), 0.5, np.float16))


@pytest.fixture
def preview(project, tmp_path):
    return FakePreview(project, tmp_path / "voxels.npy")


@pytest.mark.parametrize("has_base", [True, False])
def test_newest_amendment_wins_and_unused_parts_are_deleted(
    project, preview, list_stored_results, has_base
):
    if has_base:
        project.commit_results([(2, "prediction", preview.store_complete())])
    rng, max_amendment_count = np.random.default_rng(2), 0
    for _ in range(40):
        name = preview.store_amendment(*rng.choice(len(SPANS), rng.integers(1, 3), replace=False))
        assert project.commit_results([(2, "prediction", name)])[0]
        np.testing.assert_array_equal(project.labelling(2).class_id, preview.expected)
        assert list_stored_results() == set(split_result_name(name))
        max_amendment_count = max(max_amendment_count, len(split_result_name(name)) - has_base)
    assert max_amendment_count == MAX_AMENDMENTS
    project.commit_results([(2, "prediction", name := preview.store_complete())])
    assert list_stored_results() == {name} and not project.scans[2].has_partial_prediction


def test_running_export_keeps_its_result_parts(project, preview, tmp_path):
    project.commit_results(
        [(2, "prediction", preview.store_complete()), (2, "prediction", preview.store_amendment(3))]
    )
    plan, expected = (
        plan_export(project.snapshot(), tmp_path / "out", scan_ids=[2]),
        preview.expected,
    )
    project.commit_results(
        [(2, "prediction", preview.store_amendment(3)), (2, "prediction", preview.store_complete())]
    )
    project.cleaner.close()
    written = read_field(run_export(plan)[0], "classification")
    np.testing.assert_array_equal(written, np.array([0, 64, 65])[expected])


def test_reopen_discards_uncommitted_amendment(
    project, preview, reopen_project, list_stored_results
):
    project.commit_results([(2, "prediction", preview.store_complete())])
    project.commit_results([(2, "prediction", name := preview.store_amendment(0, 5))])
    expected, _ = preview.expected, preview.store_amendment(5, 6)  # stored, but never committed
    assert len(list_stored_results()) == 3
    reopened = reopen_project()
    np.testing.assert_array_equal(reopened.labelling(2).class_id, expected)
    assert reopened.scans[2].has_partial_prediction and not reopened.lost_results
    assert {path.name for path in reopened.paths.result_store.directory.glob("*/")} == set(
        split_result_name(name)
    )


def test_amendment_is_rejected_without_its_base(project, preview, list_stored_results):
    project.commit_results([(2, "prediction", base_name := preview.store_complete())])
    project.mark_done(2)
    assert not project.commit_results([(2, "prediction", preview.store_amendment(0))])[0]
    project.mark_done(2, False)
    assert not project.commit_results([(2, "prediction", preview.store_amendment(1))])[0]
    project.remove_scan(2)
    assert project.commit_results([(2, "prediction", preview.store_amendment(2))] * 2) == [
        False,
        False,
    ]
    assert not project.commit_results([(2, "prediction", base_name)])[0]
    assert list_stored_results() == {base_name}


def test_partial_prediction_blocks_mark_done_and_audit(project, preview, store_prediction):
    project.commit_results([(1, "prediction", store_prediction(1))])
    project.commit_results(
        [(2, "prediction", preview.store_complete()), (2, "prediction", preview.store_amendment(0))]
    )
    for freeze in (lambda: project.mark_done(2), lambda: draw_audit(project.snapshot())):
        with pytest.raises(LabelError, match=r"only part of south\.las"):
            freeze()


def test_open_audit_accepts_results_until_prediction_is_complete(project, preview):
    project.commit_results([(2, "prediction", preview.store_amendment(0))])
    project.begin_audit(
        Audit(np.array([(2, 5, 1, 0.5, 9, UNANSWERED, 0)], QUESTION_DTYPE), (1, 2), 0)
    )
    names = [
        preview.store_amendment(1),
        preview.store_complete(),
        preview.store_amendment(2),
        preview.store_complete(),
    ]
    accepted_flags = project.commit_results((2, "prediction", name) for name in names)
    assert accepted_flags == [True, True, False, False]


def test_export_notes_describe_stale_prediction(project, preview, tmp_path):
    def get_notes():
        return " ".join(plan_export(project.snapshot(), tmp_path / "out", scan_ids=[2]).notes)

    assert "has no prediction yet" in get_notes()
    project.commit_results([(2, "prediction", preview.store_amendment(0))])
    assert "the rest has no class" in get_notes()
    project.commit_results([(2, "prediction", preview.store_complete())])
    assert not get_notes()
    project.click(1, 30, 1)
    assert "from before the last edit" in get_notes()
    project.mark_done(2)
    assert not get_notes()
    project.mark_done(2, False)
    project.commit_results([(2, "prediction", preview.store_amendment(0))])
    assert "relabelled only part" in get_notes()


@pytest.mark.parametrize("part_index", [0, 1])
def test_reopen_drops_prediction_with_missing_part(project, preview, reopen_project, part_index):
    project.commit_results([(2, "prediction", preview.store_complete())])
    project.commit_results([(2, "prediction", name := preview.store_amendment(0))])
    shutil.rmtree(project.paths.result_store.directory / split_result_name(name)[part_index])
    assert [entry.id for entry, _ in reopen_project().lost_results] == [2]


def test_amendment_named_as_complete_prediction_is_damaged(project, preview):
    project.commit_results([(2, "prediction", split_result_name(preview.store_amendment(0))[0])])
    with pytest.raises(ProjectError, match="damaged"):
        project.labelling(2)
