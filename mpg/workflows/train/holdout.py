"""The labels held out from training, for the gate and the blend's weights. Imports torch."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.spatial import cKDTree

from mpg.method.blend import Blend, HoldoutScore
from mpg.method.block_inputs import BlockInputs
from mpg.method.events import GateResult
from mpg.method.fusion import ModelOutputs, fit_blend, score_blend
from mpg.method.gate import evaluate_gate
from mpg.method.inference import InferenceResult, run_inference
from mpg.method.model import Model
from mpg.project import Labels, Origin, Snapshot
from mpg.sparse import Engine
from mpg.workflows.audit import get_answered_questions, get_question_labelling, get_usable_audits
from mpg.workflows.dense_labels import DenseLabels
from mpg.workflows.learning import BlockPreview, ProjectPreview
from mpg.workflows.train.class_prior import compute_prior_ratios
from mpg.workflows.train.evidence import adjust_network_outputs, refine_voxels
from mpg.workflows.train.holdout_regions import HoldoutRegions

HOLDOUT_STRIDE = 10  # clicks of a class
MIN_HOLDOUT_CLICKS, MAX_HOLDOUT_CLICKS = 15, 500
MIN_GATE_CLICKS = 110  # about the sample size that rejects a teacher with 89% accuracy
CONTEXT_RADIUS = 24  # voxels around a held-out point that the network sees; about a training crop
HOLDOUT_DTYPE = np.dtype([("scan_id", int), ("point", int), ("answer", int), ("weight", float)])


@dataclass(frozen=True, eq=False)
class HoldoutSet:
    """Labelled points that the network is not trained on, as `HOLDOUT_DTYPE` rows."""

    # These two are for the blend. The final preview and refinement do learn from their labels.
    clicks: np.ndarray
    regions: HoldoutRegions
    gate_points: np.ndarray
    audit_ids: tuple[int, ...]  # the source of `gate_points`; empty if they are clicks
    training_preview: ProjectPreview  # fitted without both, so it may supply seed targets

    @classmethod
    def from_preview(
        cls,
        preview: ProjectPreview,
        *,
        afresh: bool,
        unseen_points: Collection[tuple[int, int]] | None = None,
        seen_points: Collection[tuple[int, int]] = frozenset(),
        dense_labels: DenseLabels | None = None,
    ) -> Self:
        """Hold out some clicks and regions, and give the gate the audit answers or those clicks.

        The gate gets clicks only if `afresh` is true, because the teacher may otherwise descend
        from a network that was trained on them. A run that resumes a checkpoint passes that run's
        `list_points` as `unseen_points`. Answers on points with `dense_labels` are omitted, because
        the network is trained on those. `seen_points`, which the initial network has learned, are
        never held out.
        """
        snapshot = preview.snapshot
        clicks = _select_holdout_clicks(preview, unseen_points, seen_points)
        regions = HoldoutRegions.from_preview(preview, unseen_points, seen_points)
        training_preview = _exclude_examples(preview, clicks, regions)
        audits = get_usable_audits(snapshot)
        if len(questions := get_answered_questions(snapshot, audits)):
            labelling = get_question_labelling(_drop_predictions(snapshot), questions)
            unlabelled_questions = questions[labelling.origin == Origin.NONE]
            points = unlabelled_questions[list(HOLDOUT_DTYPE.names or ())].astype(HOLDOUT_DTYPE)
            points = points[~_find_labelled_points(points, dense_labels or {})]
            audit_ids = tuple(audit.id for audit in audits)
            return cls(clicks, regions, points, audit_ids, training_preview)
        can_decide_gate = afresh and len(clicks) >= MIN_GATE_CLICKS
        return cls(clicks, regions, clicks if can_decide_gate else clicks[:0], (), training_preview)

    def list_points(self) -> list[tuple[int, int]]:
        """Return the (scan id, point index) of each held-out click and each region's centre."""
        return self.clicks[["scan_id", "point"]].tolist() + self.regions.centres

    def evaluate_teacher(self, model: Model, engine: Engine) -> GateResult:
        """Return the gate's result for the teacher of `model`, which must be in stage 2."""
        assert model.teacher is not None
        teacher, points = replace(model, student=model.teacher, teacher=None), self.gate_points
        class_ids, confidence = np.zeros(len(points), int), np.zeros(len(points))
        for crop in _infer_around_points(teacher, points, self.training_preview, engine):
            prediction = crop.inference.plf
            labels = prediction.label.cpu().numpy()[crop.point_offsets]
            class_ids[crop.rows] = np.take(model.class_ids, labels)
            confidence[crop.rows] = prediction.confidence.cpu().numpy()[crop.point_offsets]
        is_predicted = confidence > 0  # false in unreadable scans
        points = points[is_predicted]
        return evaluate_gate(
            class_ids[is_predicted], points["answer"], confidence[is_predicted], points["weight"]
        )

    def fit_blend(
        self,
        model: Model,
        engine: Engine,
        default: Blend,
        label_trust: float,
        dense_labels: DenseLabels,
    ) -> tuple[Blend, HoldoutScore | None]:
        """Fit the blend of the student of `model` to the held-out labels, and score it on them.

        Returns `default` and no score if there are none.
        """
        preview, student = self.training_preview, replace(model, teacher=None)
        points, groups = self._collect_test_points(dense_labels)
        if not len(points):
            return default, None
        networks, previews, refinements, point_rows = [], [], [], []
        for crop in _infer_around_points(student, points, preview, engine, around_examples=True):
            prior_ratios = torch.from_numpy(compute_prior_ratios(preview, crop.scan_id))
            network, reference = adjust_network_outputs(
                crop.inference, crop.block_preview, crop.voxels, default, label_trust, prior_ratios
            )
            voxels = crop.voxels[crop.point_offsets]
            networks.append(network[crop.point_offsets])
            previews.append(reference[crop.point_offsets])
            refinements.append(refine_voxels(preview, crop.scan_id, crop.block_preview, voxels))
            point_rows.append(crop.rows)
        refinement = torch.cat(refinements) if default.refinement_weight else None
        outputs = ModelOutputs(torch.cat(networks), torch.cat(previews), refinement)
        order = np.concatenate(point_rows)
        classes = torch.from_numpy(preview.class_ids.searchsorted(points["answer"][order]))
        group_indices = torch.from_numpy(groups[order])
        blend = fit_blend(outputs, classes, group_indices, default)
        return blend, score_blend(outputs, classes, group_indices, blend)

    def _collect_test_points(self, dense_labels: DenseLabels) -> tuple[np.ndarray, np.ndarray]:
        """Return N `HOLDOUT_DTYPE` rows, and (N,) indices of the click or region of each."""
        samples = zip(self.regions.centres, self.regions.sample_test_labels(dense_labels))
        groups = [[click] for click in self.clicks.tolist()]
        groups += [_list_rows(scan_id, labels) for (scan_id, _), labels in samples]
        points = np.array([row for group in groups for row in group], HOLDOUT_DTYPE)
        group_indices = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        is_known = np.isin(points["answer"], self.training_preview.class_ids)
        return points[is_known], group_indices[is_known]


def _list_rows(scan_id: int, labels: Labels) -> list[tuple[int, int, int, float]]:
    """Return the `HOLDOUT_DTYPE` row of each of the scan's `labels`, as a tuple."""
    columns = (labels.point_indices.tolist(), labels.class_id.tolist())
    return [(scan_id, point_index, class_id, 1.0) for point_index, class_id in zip(*columns)]


def _exclude_examples(
    preview: ProjectPreview, clicks: np.ndarray, regions: HoldoutRegions
) -> ProjectPreview:
    """Return a preview of the same scans, without `clicks` and the dense labels in `regions`."""
    if not len(clicks) and not regions.centres:
        return preview
    training_labels = dict(preview.snapshot.labels)
    for scan_id, labels in preview.labels.items():
        is_held_out = np.where(
            labels.origin == Origin.CLICK,
            np.isin(labels.point_indices, clicks["point"][clicks["scan_id"] == scan_id]),
            regions.find_members(scan_id, labels.point_indices),
        )
        training_labels[scan_id] = labels[~is_held_out]
    return ProjectPreview(replace(preview.snapshot, labels=training_labels), preview.scans)


def _find_labelled_points(points: np.ndarray, dense_labels: DenseLabels) -> np.ndarray:
    """Return the (N,) mask of the `HOLDOUT_DTYPE` rows `points` that are in `dense_labels`."""
    is_labelled = np.zeros(len(points), bool)
    for scan_id in dense_labels.keys() & set(points["scan_id"].tolist()):
        rows = np.flatnonzero(points["scan_id"] == scan_id)
        for labels in dense_labels[scan_id]:
            is_labelled[rows] |= labels.look_up(points["point"][rows])[1] != Origin.NONE
    return is_labelled


def _drop_predictions(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` without predictions, so that a damaged one cannot abort training."""
    scans = tuple(replace(entry, prediction_name=None) for entry in snapshot.scans)
    return replace(snapshot, scans=scans)


def _select_holdout_clicks(
    preview: ProjectPreview,
    unseen_points: Collection[tuple[int, int]] | None,
    seen_points: Collection[tuple[int, int]],
) -> np.ndarray:
    """Return `HOLDOUT_DTYPE` rows for the clicks in `unseen_points`, or else some of each class.

    Every class keeps at least one click for training. A new sample avoids `seen_points`, and is
    returned empty if it has fewer than `MIN_HOLDOUT_CLICKS` rows. Scans that are marked as done are
    skipped, because the network is trained on their predictions.
    """
    rows = [
        row
        for scan_id, labels in preview.labels.items()
        if not preview.scans.entries[scan_id].is_done
        for row in _list_rows(scan_id, labels.clicks)
    ]
    clicks = np.array(rows, HOLDOUT_DTYPE)
    if unseen_points is not None:
        unseen_points = set(unseen_points)
        is_unseen = np.array([row[:2] in unseen_points for row in rows], bool)
        has_training_click = np.isin(clicks["answer"], clicks["answer"][~is_unseen])
        return clicks[is_unseen & has_training_click]
    stride = max(HOLDOUT_STRIDE, len(clicks) // MAX_HOLDOUT_CLICKS)
    is_unseen, samples = np.array([row[:2] not in seen_points for row in rows], bool), []
    for is_in_class in (clicks["answer"] == class_id for class_id in preview.class_ids):
        count, candidates = is_in_class.sum() // stride, clicks[is_in_class & is_unseen]
        step = np.clip(len(candidates) // max(count, 1), 1, stride)
        samples.append(candidates[step - 1 :: step][:count])
    sample = np.concatenate(samples)
    return sample if len(sample) >= MIN_HOLDOUT_CLICKS else sample[:0]


class _Crop(NamedTuple):
    """The V voxels of one block that surround N held-out points, and a network's outputs there."""

    scan_id: int
    block_preview: BlockPreview
    rows: np.ndarray  # (N,) indices into the held-out points
    voxels: np.ndarray  # (V,) indices into the block
    point_offsets: np.ndarray  # (N,) indices into `voxels`
    inference: InferenceResult


def _infer_around_points(
    model: Model,
    points: np.ndarray,
    preview: ProjectPreview,
    engine: Engine,
    *,
    around_examples: bool = False,
) -> Iterator[_Crop]:
    """Run `model` within `CONTEXT_RADIUS` of `points`, by block. Unreadable scans are skipped.

    With `around_examples`, it also runs around the preview's examples in those blocks.
    """
    scans = preview.scans
    for scan_id in sorted(scans.entries.keys() & set(points["scan_id"].tolist())):
        working_set, rows = scans[scan_id], np.flatnonzero(points["scan_id"] == scan_id)
        scan_voxels = working_set.voxel_of_point[points["point"][rows]]
        for files in working_set.find_owning_blocks(points["point"][rows]):
            block, is_in_block = files.block, files.get_ownership_mask(scan_voxels)
            owned_offsets = scan_voxels[is_in_block] - files.voxel_slice.start
            point_voxels = np.flatnonzero(block.is_own)[owned_offsets]
            block_preview, anchors = preview.predict_block(scan_id, files), point_voxels
            if around_examples:
                anchors = np.append(anchors, block_preview.labelled_voxels)
            distances, _ = cKDTree(block.positions[anchors]).query(
                block.positions, distance_upper_bound=CONTEXT_RADIUS
            )
            voxels = np.flatnonzero(np.isfinite(distances))
            inputs, _ = BlockInputs.from_block(
                block,
                files.patches,
                working_set.missing_attributes,
                block_preview.image_features,
            ).select_voxels(voxels)
            inference = run_inference(model, inputs, np.arange(len(voxels)), engine, view_count=2)
            point_offsets = voxels.searchsorted(point_voxels)
            yield _Crop(scan_id, block_preview, rows[is_in_block], voxels, point_offsets, inference)
