"""The training loop: its stages, loss terms, checkpoints and error handling."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from mpg.errors import TrainingError
from mpg.method.batches import BatchSampler
from mpg.method.inference import run_inference
from mpg.method.inputs import Encoding
from mpg.method.objective import compute_objective
from mpg.method.plf import TeacherPrediction
from mpg.method.recipes import STANDARD, LossWeights, create_paper_recipe
from mpg.method.training import Trainer, compute_learning_rate_factor
from mpg.sparse import select_engine

CLASS_IDS = list(range(1, 10))
SHORT_RECIPE = replace(STANDARD, steps=(6, 6), crop_count=2, voxels_per_crop=1500)
ZERO_WEIGHTS = LossWeights(**dict.fromkeys(vars(STANDARD.weights), 0))


@pytest.fixture(scope="module")
def engine():
    return select_engine(device="cpu")


def flatten_weights(network):
    return torch.cat([parameter.detach().ravel() for parameter in network.parameters()])


def run_to_completion(trainer):
    list(trainer)
    return trainer.model


def test_stage_2_freezes_teacher_and_reinitialises_student(blocks, engine):
    trainer = Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine)
    next(report for report in trainer if report.step == 6)
    first = copy.deepcopy(trainer.model.student)
    model = run_to_completion(trainer)
    for name, tensor in first.state_dict().items():
        assert torch.equal(model.teacher.state_dict()[name], tensor), name
    kernels = [student.network.stem.kernel.detach().ravel() for student in (first, model.student)]
    assert abs(torch.cosine_similarity(*kernels, dim=0)) < 0.5


def test_colour_encoding_retains_geometry_without_colour_or_intensity(blocks, engine):
    (block,) = blocks
    inputs = replace(block.inputs, has_feature=np.zeros_like(block.inputs.has_feature))
    recipe = replace(SHORT_RECIPE, inputs="colour", steps=(6,))
    model = run_to_completion(Trainer([replace(block, inputs=inputs)], CLASS_IDS, recipe, engine))
    probabilities = run_inference(
        model, inputs, np.arange(len(inputs)), engine, view_count=2
    ).probabilities
    assert probabilities.std(dim=0).max() > 1e-3


def test_training_is_deterministic_for_seed(blocks, engine, trained_model):
    models = [
        run_to_completion(Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine, seed=seed))
        for seed in (0, 1)
    ]
    first, repeated, other = (flatten_weights(model.student) for model in [trained_model, *models])
    assert torch.equal(first, repeated) and not torch.equal(first, other)


@pytest.fixture(scope="module")
def trained_model(blocks, engine):
    return run_to_completion(Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine))


@pytest.mark.parametrize("term", list(vars(ZERO_WEIGHTS)))
def test_eq_12_and_13_terms_have_gradients_and_scale_with_weight(
    blocks, engine, trained_model, term
):
    recipe = replace(SHORT_RECIPE, ppf_threshold=0.2, plf_entropy_limit=1)
    sampler = BatchSampler(blocks, trained_model.encoding, recipe, [0], engine)
    batch = sampler.sample_batch(masked=True)

    def compute_loss(weight, ramp_weight):
        weighted = replace(recipe, weights=replace(ZERO_WEIGHTS, **{term: weight}))
        model_copy = copy.deepcopy(trained_model)
        model_copy.student.zero_grad()
        value = compute_objective(model_copy, batch, weighted, ramp_weight).loss
        value.backward()
        return value.item(), model_copy.student.network.stem.kernel.grad.abs().sum().item()

    value, gradient = compute_loss(1, ramp_weight=1)
    assert value != 0 and gradient > 0 and compute_loss(0, ramp_weight=1) == (0, 0)
    is_ramped = term in ("consistency", "masked", "ppf")
    assert compute_loss(3, ramp_weight=0.5)[0] == pytest.approx(
        value * (1.5 if is_ramped else 3), rel=1e-4
    )


def test_joined_views_give_same_outputs_as_separate_passes(blocks, engine, trained_model):
    def compute_scores(allows_shortcuts):
        recipe = replace(SHORT_RECIPE, allows_shortcuts=allows_shortcuts, dropout_probability=0.5)
        sampler = BatchSampler(blocks, trained_model.encoding, recipe, [0], engine)
        passes = sampler.sample_batch(masked=False).passes
        assert len(passes) == (1 if allows_shortcuts else 2)
        return [view.scores for each in passes for view in each.run_network(trained_model.teacher)]

    torch.testing.assert_close(compute_scores(True), compute_scores(False))


def test_batch_targets_and_cached_teacher_belong_to_same_voxels(blocks, engine):
    """The fake teacher repeats each voxel's label, and its patch's first seed value."""
    blocks = [blocks[0].limit_voxels(500), blocks[0]]
    encoding = Encoding.from_features([block.inputs for block in blocks])
    sampler = BatchSampler(blocks, encoding, replace(SHORT_RECIPE, crop_count=16), [0], engine)
    sampler.cache_teacher(
        TeacherPrediction(
            torch.from_numpy(block.labels),
            *[torch.from_numpy(block.seeds[block.inputs.patch_of_voxel, 0])] * 3,
        )
        for block in blocks
    )
    batch = sampler.sample_batch(masked=False)
    assert len(batch.labelled_rows) >= 8
    assert torch.equal(batch.teacher_prediction.label.long(), batch.examples)
    assert torch.equal(batch.teacher_prediction.confidence, batch.seeds[:, 0])


@pytest.mark.parametrize(("allows_shortcuts", "expected_count"), [(True, 2), (False, 12)])
def test_teacher_is_cached_only_if_recipe_allows(blocks, engine, allows_shortcuts, expected_count):
    recipe = replace(SHORT_RECIPE, steps=(1, 6), allows_shortcuts=allows_shortcuts)
    trainer, calls = Trainer(blocks, CLASS_IDS, recipe, engine), []
    trainer.model.student.network.register_forward_hook(
        lambda network, *_: calls.append(network.training)
    )
    run_to_completion(trainer)
    assert calls.count(False) == expected_count


def test_load_checkpoint_accepts_only_same_run(blocks, engine, tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    trainer = Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine)
    next(report for report in trainer if report.step == 6)
    trainer.save_checkpoint(path)
    resumed = Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine)
    assert resumed.load_checkpoint(path)
    assert {report.stage for report in resumed} == {2}
    assert torch.equal(
        flatten_weights(resumed.model.teacher), flatten_weights(trainer.model.student)
    )
    assert not Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine, seed=1).load_checkpoint(path)
    assert not Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine, voxel_size=0.5).load_checkpoint(
        path
    )
    relabelled = [replace(block, labels=np.roll(block.labels, 1)) for block in blocks]
    relabelled_trainer = Trainer(relabelled, CLASS_IDS, SHORT_RECIPE, engine)
    assert relabelled_trainer.load_checkpoint(path) and relabelled_trainer.step == 3
    path.write_bytes(b"damaged")
    assert not Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine).load_checkpoint(path)


def test_warm_start_preserves_weights_of_existing_classes(blocks, engine, trained_model):
    model = trained_model
    warm_trainer = Trainer(blocks, [*CLASS_IDS[1:], 10], SHORT_RECIPE, engine, initial_model=model)
    before, after = model.student.network, warm_trainer.model.student.network
    assert torch.equal(after.head.weight[:8], before.head.weight[1:])
    assert torch.equal(after.stem.kernel, before.stem.kernel)
    assert warm_trainer.recipe.steps == (3, 6)


def test_warm_start_ignores_colourless_model_for_coloured_scans(blocks, engine):
    inputs = blocks[0].inputs
    colourless_inputs = replace(
        inputs, features=inputs.features * (np.arange(inputs.features.shape[1]) > 2)
    )
    colourless_model = Trainer(
        [replace(blocks[0], inputs=colourless_inputs)], CLASS_IDS, SHORT_RECIPE, engine
    ).model
    assert colourless_model.encoding.used_appearance_features == {3}
    trainer = Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine, initial_model=colourless_model)
    assert trainer.model.encoding.used_appearance_features == {0, 1, 2, 3}


def test_ppf_keeps_labels_when_class_has_only_seed_targets(blocks, engine):
    partly_labelled = [
        replace(block, labels=np.where(block.labels == 2, -1, block.labels)) for block in blocks
    ]
    reports = list(
        Trainer(partly_labelled, CLASS_IDS, replace(SHORT_RECIPE, ppf_threshold=0), engine)
    )
    assert 0.3 < reports[-1].ppf_kept < 0.97


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB."),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.02 GB, ...)"),
    ],
)
def test_out_of_memory_shrinks_crops_and_moves_inference_to_cpu(blocks, engine, error):
    def limit_engine_memory(limit):
        def create_grid(coordinates, dtype):
            if len(coordinates) > limit:
                raise error
            return engine.grid_type(coordinates, dtype)

        return replace(engine, grid_type=create_grid)

    assert list(Trainer(blocks, CLASS_IDS, SHORT_RECIPE, limit_engine_memory(3100)))[-1].step == 12
    with pytest.raises(TrainingError, match="too little free memory"):
        list(Trainer(blocks, CLASS_IDS, SHORT_RECIPE, limit_engine_memory(10)))
    arguments = (
        Trainer(blocks, CLASS_IDS, SHORT_RECIPE, engine).model,
        blocks[0].inputs,
        np.arange(50),
    )
    actual, expected = (
        run_inference(*arguments, candidate, view_count=2).probabilities
        for candidate in (limit_engine_memory(10), engine)
    )
    assert torch.equal(actual, expected)


def test_divergence_raises_training_error(blocks, engine):
    with pytest.raises(TrainingError, match="diverged"):
        list(Trainer(blocks, CLASS_IDS, replace(SHORT_RECIPE, learning_rate=1e30), engine))


def test_limit_voxels_preserves_labels_and_their_seed_targets(blocks):
    original, limited = blocks[0], blocks[0].limit_voxels(1000)
    assert 1000 <= len(limited.inputs) < 1100 < len(original.inputs)
    actual, expected = (
        block.seeds[block.inputs.patch_of_voxel[block.labels >= 0]] for block in (limited, original)
    )
    assert actual.tolist() == expected.tolist()


def test_paper_recipe_has_published_hyperparameters():
    recipe = create_paper_recipe(voxel_count=3_200_000, labelled_fraction=0.0001)
    assert (recipe.steps, recipe.weights.masked, recipe.mask_divisions) == ((3000, 3000), 10, 8)
    assert (recipe.weights.seeds, recipe.network_weight, recipe.use_refinement) == (0, 1, False)
    assert create_paper_recipe(1, labelled_fraction=0.001).weights.masked == 5
    assert compute_learning_rate_factor(50, 99, recipe) == pytest.approx(0.5**0.9)
