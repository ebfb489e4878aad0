"""A model's outputs for each voxel of a scan, stored as evidence. This module imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from mpg.assist.calibration import estimate_confidence
from mpg.memory import release_freed_memory
from mpg.method.blend import Blend
from mpg.method.block_inputs import BlockInputs
from mpg.method.click_prototypes import correct_with_prototypes
from mpg.method.fusion import ModelOutputs, blend_probabilities, match_class_fractions
from mpg.method.inference import InferenceResult, run_inference
from mpg.method.model import Model
from mpg.method.recipes import Recipe
from mpg.method.training import Trainer
from mpg.progress import Progress
from mpg.project import Evidence
from mpg.project.results import Provenance
from mpg.sparse import Engine
from mpg.workflows.events import ResultReady
from mpg.workflows.learning import BlockPreview, ProjectPreview
from mpg.workflows.predict import load_compatible_evidence
from mpg.workflows.train.callbacks import RunCallbacks
from mpg.workflows.train.class_prior import compute_prior_ratios

PREDICTION_FIELDS = ("class_id", "confidence", "support")
MAX_INTERIM_VOXELS = 3_000_000  # inference on more would take longer than the training itself
CLASS_BIAS_RATIO = 2  # to `Blend.prior_power`, which removes only a part of that bias


@dataclass(frozen=True)
class EvidenceWriter:
    """Runs a model on the preview's scans, and stores and commits its outputs as `Evidence`."""

    preview: ProjectPreview
    recipe: Recipe
    engine: Engine
    callbacks: RunCallbacks
    label_trust: float  # from 0 to 1: see `mpg.method.label_trust`
    blend: Blend

    def write_final_evidence(self, model: Model, run_name: str) -> None:
        """Write the evidence of a trained `model` for every scan that is not marked as done."""
        entries = [entry for entry in self.preview.scans.entries.values() if not entry.is_done]
        total_count, done_count = sum(entry.point_count for entry in entries), 0
        task_name = "Applying the network"
        for entry in entries:
            self.callbacks.report_progress(Progress(task_name, done_count, total_count))
            self._store_evidence(entry.id, self._infer_scan(model, entry.id), run_name)
            done_count += entry.point_count
        self.callbacks.report_progress(Progress(task_name, total_count, total_count))

    def write_interim_evidence(
        self, trainer: Trainer, scan_ids: Sequence[int], run_name: str
    ) -> None:
        """Write the evidence of a partly trained model for `scan_ids`, to refresh the overlays.

        The `PREDICTION_FIELDS` of earlier evidence are kept, so that a good result is not degraded.
        If there is none, the network's blend weight is scaled by its progress through the stage.
        """
        stage_fraction = trainer.step / trainer.recipe.steps[trainer.stage]
        interim_writer = replace(
            self,
            recipe=replace(self.recipe, view_count=2),
            label_trust=self.label_trust * stage_fraction,
            blend=Blend(self.blend.network_weight * stage_fraction),
        )
        source_name = f"{run_name}, stage {trainer.stage + 1} step {trainer.step}"
        voxel_budget = MAX_INTERIM_VOXELS
        for scan_id in scan_ids:
            voxel_budget -= self.preview.scans[scan_id].voxel_count
            if voxel_budget < 0:
                return
            columns = interim_writer._infer_scan(trainer.model, scan_id)
            entry = self.preview.scans.entries[scan_id]
            if previous := load_compatible_evidence(self.preview, entry):
                columns |= {name: getattr(previous.values, name) for name in PREDICTION_FIELDS}
            self._store_evidence(scan_id, columns, source_name)

    def _infer_scan(self, model: Model, scan_id: int) -> dict[str, np.ndarray]:
        """Return the fields of `Evidence` by name, with one value per voxel of the scan."""
        columns = {}
        for block_preview in self.preview.predict_blocks(scan_id):
            for name, values in self._infer_block(model, scan_id, block_preview).items():
                if name not in columns:
                    columns[name] = np.empty(self.preview.scans[scan_id].voxel_count, values.dtype)
                columns[name][block_preview.voxel_slice] = values
            release_freed_memory()
        return columns

    def _infer_block(
        self, model: Model, scan_id: int, block_preview: BlockPreview
    ) -> dict[str, np.ndarray]:
        """Return the fields of `Evidence` by name, for the block's voxels without its halo."""
        block, patches = block_preview.block, block_preview.patches
        missing_attributes = self.preview.scans[scan_id].missing_attributes
        inputs = BlockInputs.from_block(
            block, patches, missing_attributes, block_preview.image_features
        )
        voxels = np.union1d(np.flatnonzero(block.is_own), block_preview.labelled_voxels)
        inference = run_inference(model, inputs, voxels, self.engine, self.recipe.view_count)
        prior_ratios = torch.from_numpy(compute_prior_ratios(self.preview, scan_id))
        network_probabilities, preview_probabilities = adjust_network_outputs(
            inference, block_preview, voxels, self.blend, self.label_trust, prior_ratios
        )
        refined_probabilities = None
        if self.blend.refinement_weight:
            refined_probabilities = refine_voxels(self.preview, scan_id, block_preview, voxels)
        blend = self.blend
        if scan_id not in self.preview.labels:
            blend = blend.without_click_support(self.recipe.network_weight, self.label_trust)
        outputs = ModelOutputs(network_probabilities, preview_probabilities, refined_probabilities)
        probabilities = blend_probabilities(outputs, blend, prior_ratios)
        class_indices = probabilities.max(dim=1).indices

        class_columns = {
            "class_id": class_indices,
            "ppf_class": inference.ppf.label,
            "plf_class": inference.plf.label,
        }
        float_columns = {
            "confidence": torch.from_numpy(estimate_confidence(probabilities.numpy())),
            "support": preview_probabilities.gather(1, class_indices[:, None])[:, 0],
            "ppf_confidence": inference.ppf.confidence,
            "plf_entropy": inference.plf.entropy,
        }
        class_ids = self.preview.class_ids
        columns = (
            {name: class_ids[indices.cpu().numpy()] for name, indices in class_columns.items()}
            | {name: values.half().cpu().numpy() for name, values in float_columns.items()}
            | {"plf_agreement": inference.plf.agreement.cpu().numpy()}
        )
        return {name: values[block.is_own[voxels]] for name, values in columns.items()}

    def _store_evidence(
        self, scan_id: int, columns: dict[str, np.ndarray], source_name: str
    ) -> None:
        """Add `columns` to the result store as the scan's evidence, and commit the result."""
        snapshot, working_set = self.preview.snapshot, self.preview.scans[scan_id]
        provenance = Provenance(working_set.index_name, snapshot.revision, source_name)
        result_name = snapshot.paths.result_store.add_result(
            Evidence(**columns), provenance, working_set.index_path
        )
        self.callbacks.commit_result(ResultReady(scan_id, "evidence", result_name))


def adjust_network_outputs(
    inference: InferenceResult,
    block_preview: BlockPreview,
    voxels: np.ndarray,
    blend: Blend,
    label_trust: float,
    prior_ratios: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the network's and the preview's (V, K) probabilities, ready to be blended.

    `inference` is that of the block's ascending `voxels`, which must include the labelled ones.
    """
    patch_indices = block_preview.patches.patch_of_voxel[voxels]
    preview = torch.from_numpy(block_preview.probabilities[patch_indices])
    network = inference.probabilities.cpu()
    if 0 < blend.network_weight < 1:
        network = correct_with_prototypes(
            match_class_fractions(preview, network, strength=1 - label_trust),
            inference.features.cpu(),
            torch.from_numpy(block_preview.block.positions[voxels]),
            torch.from_numpy(voxels.searchsorted(block_preview.labelled_voxels)),
            torch.from_numpy(block_preview.classes).long(),
            class_biases=prior_ratios ** (-CLASS_BIAS_RATIO * blend.prior_power),
        )
    return network, preview


def refine_voxels(
    preview: ProjectPreview, scan_id: int, block_preview: BlockPreview, voxels: np.ndarray
) -> torch.Tensor:
    """Return the refinement's (N, K) probabilities for N of a block's `voxels`."""
    classifier, block = preview.get_classifier(scan_id), block_preview.block
    probabilities = classifier.refine_voxels(
        classifier.refinement, block, block_preview.patches, block_preview.image_scores, voxels
    )
    return torch.from_numpy(probabilities)
