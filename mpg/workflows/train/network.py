"""One MPG training run on a project's snapshot. Importing this module imports torch."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mpg.atomic import remove_path
from mpg.errors import TrainingError
from mpg.geometry.working_set import BlockFiles
from mpg.method import recipes
from mpg.method.batches import TrainingBlock, measure_class_trust
from mpg.method.blend import Blend
from mpg.method.block_inputs import BlockInputs
from mpg.method.cpcm import UNLABELLED
from mpg.method.distributed import SINGLE_PROCESS, RankGroup
from mpg.method.events import GateResult, TrainingStarted
from mpg.method.model import Model
from mpg.method.training import Trainer, read_held_out_points
from mpg.progress import Listener, Progress
from mpg.sparse import Engine, select_engine
from mpg.workflows.dense_labels import DenseLabels
from mpg.workflows.events import GateDecided, TrainingFinished
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.model_store import ModelCard, get_next_run_directory, save_run
from mpg.workflows.requests import TrainingOptions, TrainingRequest
from mpg.workflows.settings import NETWORK_FILE_NAME, find_last_network
from mpg.workflows.train.callbacks import RunCallbacks
from mpg.workflows.train.class_prior import measure_prior_strength
from mpg.workflows.train.evidence import EvidenceWriter
from mpg.workflows.train.holdout import HoldoutSet
from mpg.workflows.train.holdout_regions import HoldoutRegions
from mpg.workflows.train.rank_sync import CHECKPOINT_FILE_NAME, broadcast_training_state
from mpg.workflows.train.voxel_labels import VoxelLabeller

VOXELS_PER_TRAINING_BLOCK = 60_000
CHECKPOINT_INTERVAL = 10  # seconds
INTERIM_EVIDENCE_INTERVAL = 5  # seconds
MAX_OVERHEAD_FRACTION = 0.15  # of the training time, for checkpoints and interim evidence each


def train_network(
    request: TrainingRequest,
    preview: ProjectPreview,
    callbacks: RunCallbacks,
    ranks: RankGroup | None = None,
) -> None:
    """Train both stages, save the model, and write every scan's evidence.

    If `ranks` is given, this must be rank 0, and the other ranks must be in `run_secondary_rank`.
    """
    options, runs_directory = request.options, preview.snapshot.paths.runs_directory
    engine = select_engine(
        options.engine, options.device, has_small_batches=options.effort != "paper"
    )
    callbacks.report_progress(TrainingStarted(engine.description, engine.notice))
    recipe = build_recipe(options, preview, request.dense_labels)
    initial_model, seen_points = None, frozenset[tuple[int, int]]()
    if not request.afresh:
        initial_model, seen_points = _load_last_network(preview)
    run_directory = get_next_run_directory(runs_directory)
    run_name = run_directory.name
    checkpoint_path = runs_directory / CHECKPOINT_FILE_NAME

    training_preview, held_out_points, holdout, gate = preview, [], None, None
    if recipe.gated:
        unseen_points = None if request.afresh else read_held_out_points(checkpoint_path)
        holdout = HoldoutSet.from_preview(
            preview,
            afresh=initial_model is None,
            unseen_points=unseen_points,
            seen_points=seen_points,
            dense_labels=request.dense_labels,
        )
        training_preview, held_out_points = holdout.training_preview, holdout.list_points()
        gate = partial(_decide_gate, holdout, engine, run_name, callbacks)

    blocks = build_training_blocks(
        training_preview,
        recipe,
        callbacks.report_progress,
        request.dense_labels,
        holdout.regions if holdout else None,
    )
    label_trust = float(measure_class_trust(blocks).mean())
    trainer = Trainer(
        blocks,
        preview.class_ids.tolist(),
        recipe,
        engine,
        seed=options.seed,
        voxel_size=preview.scans.voxel_size,
        initial_model=initial_model,
        gate=gate,
        ranks=ranks or SINGLE_PROCESS,
    )
    is_resumed = not request.afresh and trainer.load_checkpoint(checkpoint_path)
    if ranks is not None:
        broadcast_training_state(trainer, preview.scans.voxel_size, ranks)

    blend = Blend.create_default(
        recipe.network_weight,
        _get_refinement_weight(recipe, preview),
        label_trust,
        measure_prior_strength(preview, preview.scans.sorted_ids[0]),
    )
    evidence_writer = EvidenceWriter(preview, recipe, engine, callbacks, label_trust, blend)
    visible_scan_ids = [
        scan_id for scan_id in request.visible_scan_ids if scan_id in preview.scans.entries
    ]
    checkpoint_throttle = _Throttle(CHECKPOINT_INTERVAL)
    evidence_throttle = _Throttle(INTERIM_EVIDENCE_INTERVAL)
    try:
        for step_event in trainer:
            callbacks.report_progress(step_event)
            checkpoint_throttle.run_if_due(
                lambda: trainer.save_checkpoint(checkpoint_path, held_out_points)
            )
            evidence_throttle.run_if_due(
                lambda: evidence_writer.write_interim_evidence(trainer, visible_scan_ids, run_name)
            )
    except TrainingError:
        if is_resumed:  # every later run would resume from this checkpoint and fail likewise
            remove_path(checkpoint_path)
        raise

    score = None
    if holdout is not None and 0 < blend.network_weight < 1:
        blend, score = holdout.fit_blend(
            trainer.model, engine, blend, label_trust, request.dense_labels
        )
    card = preview.create_model_card(options.effort, options.seed)
    learned_points = seen_points.union(
        (scan_id, point_index)
        for scan_id, labels in training_preview.labels.items()
        for point_index in labels.point_indices.tolist()
    )
    card = replace(
        card,
        label_trust=label_trust,
        blend=blend,
        holdout_score=score,
        learned_points=learned_points,
    )
    save_run(run_directory, card, trainer.model.save)
    replace(evidence_writer, blend=blend).write_final_evidence(trainer.model, run_name)
    callbacks.commit_result(TrainingFinished(run_name, preview.snapshot.revision))
    remove_path(checkpoint_path)


def apply_network(
    model_directory: Path,
    preview: ProjectPreview,
    options: TrainingOptions,
    callbacks: RunCallbacks,
) -> None:
    """Write every scan's evidence with a saved network, which must have the preview's classes."""
    card = ModelCard.load(model_directory)
    engine = select_engine(options.engine, options.device, has_small_batches=card.effort != "paper")
    recipe = build_recipe(replace(options, effort=card.effort), preview)
    model = _load_network(model_directory, card)
    model.sort_classes()  # to match the preview: this project's class ids may have another order
    blend = card.blend or Blend(recipe.network_weight, _get_refinement_weight(recipe, preview))
    evidence_writer = EvidenceWriter(preview, recipe, engine, callbacks, card.label_trust, blend)
    evidence_writer.write_final_evidence(model.to(engine.device), model_directory.name)


def build_recipe(
    options: TrainingOptions, preview: ProjectPreview, dense_labels: DenseLabels | None = None
) -> recipes.Recipe:
    """Return the recipe of `options.effort`, with the options' thresholds and step count."""
    voxel_count = sum(preview.scans[scan_id].voxel_count for scan_id in preview.scans.entries)
    point_count = sum(entry.point_count for entry in preview.scans.entries.values())
    dense_count = sum(len(labels) for chunks in (dense_labels or {}).values() for labels in chunks)
    labelled_fraction = max(len(preview.examples.classes), dense_count) / point_count
    recipe = replace(
        recipes.select_recipe(options.effort, voxel_count, labelled_fraction),
        ppf_threshold=options.ppf_threshold,
        plf_entropy_limit=options.plf_entropy_limit,
    )
    return recipe.with_total_steps(options.steps) if options.steps else recipe


def build_training_blocks(
    preview: ProjectPreview,
    recipe: recipes.Recipe,
    listener: Listener,
    dense_labels: DenseLabels | None = None,
    holdout_regions: HoldoutRegions | None = None,
) -> list[TrainingBlock]:
    """Return blocks with labels and seed targets, limited to about `recipe.max_voxel_count`."""
    block_count = recipe.max_voxel_count // VOXELS_PER_TRAINING_BLOCK
    labeller = VoxelLabeller(preview, dense_labels or {}, holdout_regions)
    selected_blocks = _select_training_blocks(preview, labeller, block_count)
    total_voxel_count = sum(len(files.block) for _, files in selected_blocks)
    training_blocks = []
    for done_count, (scan_id, files) in enumerate(selected_blocks, 1):
        block = _build_training_block(preview, labeller, scan_id, files)
        if not recipe.weights.seeds:  # the published method has one kind of label
            block = replace(block, labels=block.merge_labels(), dense_labels=None)
        voxel_limit = recipe.max_voxel_count * len(block.inputs) // total_voxel_count
        training_blocks.append(block.limit_voxels(voxel_limit))
        listener(Progress("Seeding the network", done_count, len(selected_blocks)))
    return training_blocks


def _get_refinement_weight(recipe: recipes.Recipe, preview: ProjectPreview) -> float:
    """Return the weight that the number of examples gives the refinement, if the recipe uses it."""
    refinement = preview.get_classifier(preview.scans.sorted_ids[0]).refinement
    return refinement.blend_weight if recipe.use_refinement else 0.0


def _build_training_block(
    preview: ProjectPreview, labeller: VoxelLabeller, scan_id: int, files: BlockFiles
) -> TrainingBlock:
    """Return one block's inputs, labels and seed targets, with conflicting labels removed."""
    block_preview = preview.predict_block(scan_id, files)
    labelled_voxels, classes = block_preview.labelled_voxels, block_preview.classes
    labels = np.full(len(block_preview.block), UNLABELLED, np.int16)
    labels[labelled_voxels] = classes
    has_conflict = labels[labelled_voxels] != classes
    labels[labelled_voxels[has_conflict]] = UNLABELLED
    seeds = preview.get_classifier(scan_id).compute_seed_targets(block_preview.probabilities)
    inputs = BlockInputs.from_block(
        block_preview.block,
        block_preview.patches,
        preview.scans[scan_id].missing_attributes,
        block_preview.image_features,
    )
    return TrainingBlock(inputs, labels, seeds, labeller.label_block(scan_id, block_preview.block))


def _decide_gate(
    holdout: HoldoutSet, engine: Engine, run_name: str, callbacks: RunCallbacks, model: Model
) -> GateResult:
    """Evaluate the teacher of `model` on `holdout`, then commit and return the gate's result."""
    gate_result = holdout.evaluate_teacher(model, engine)
    callbacks.commit_result(GateDecided(run_name, gate_result, holdout.audit_ids))
    return gate_result


def _select_training_blocks(
    preview: ProjectPreview, labeller: VoxelLabeller, block_count: int
) -> list[tuple[int, BlockFiles]]:
    """Return (scan id, files) of every block with examples, plus others up to `block_count`.

    The others are random. Those with dense labels go first, and may always be half of that count.
    """
    scans, rng = preview.scans, np.random.default_rng(0)
    labelled_blocks = [
        (scan_id, files)
        for scan_id, labels in preview.labels.items()
        for files in scans[scan_id].find_owning_blocks(labels.point_indices)
    ]
    dense_blocks = [
        (scan_id, files)
        for scan_id in rng.permutation(labeller.list_scan_ids())[:block_count].tolist()
        for files in labeller.find_blocks(scan_id)
        if (scan_id, files) not in labelled_blocks
    ]
    dense_count = max(block_count // 2, block_count - len(labelled_blocks))
    dense_indices = np.sort(rng.permutation(len(dense_blocks))[:dense_count])
    labelled_blocks += [dense_blocks[index] for index in dense_indices]
    sampled_scan_ids = rng.permutation(scans.sorted_ids)[:block_count].tolist()
    unlabelled_blocks = [
        (scan_id, files)
        for scan_id in sampled_scan_ids
        for files in scans[scan_id].blocks
        if (scan_id, files) not in labelled_blocks
    ]
    remaining_count = max(0, block_count - len(labelled_blocks))
    sampled_indices = rng.permutation(len(unlabelled_blocks))[:remaining_count]
    return labelled_blocks + [unlabelled_blocks[index] for index in sampled_indices]


def _load_last_network(preview: ProjectPreview) -> tuple[Model | None, frozenset[tuple[int, int]]]:
    """Return the project's last network, and the `ModelCard.learned_points` of it.

    The network is None if it is absent, damaged or of another voxel size. A warm start only saves
    time, so an unusable network does not prevent training.
    """
    with suppress(TrainingError):
        if model_directory := find_last_network(preview.snapshot):
            card = ModelCard.load(model_directory)
            if preview.scans.plan.has_size(card.voxel_size):
                return _load_network(model_directory, card), card.learned_points
    return None, frozenset()


def _load_network(model_directory: Path, card: ModelCard) -> Model:
    """Load the network in `model_directory`, with this project's class ids from `card`."""
    return replace(Model.load(model_directory / NETWORK_FILE_NAME), class_ids=card.class_ids)


class _Throttle:
    """Runs a task at most once per interval, and less often if it is slow."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._due_time = time.monotonic() + interval_seconds

    def run_if_due(self, task: Callable[[], None]) -> None:
        """Call `task` if it is due, and schedule the next call within `MAX_OVERHEAD_FRACTION`."""
        if (start_time := time.monotonic()) >= self._due_time:
            task()
            end_time = time.monotonic()
            min_delay = (end_time - start_time) / MAX_OVERHEAD_FRACTION
            self._due_time = end_time + max(self._interval_seconds, min_delay)
