"""The training loop of MPG's two stages, and its checkpoints."""

import json
import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mpg.errors import GPU_MEMORY_MESSAGE, TrainingError, is_gpu_memory_error
from mpg.method.batches import BatchSampler, TrainingBlock
from mpg.method.cpcm import compute_ramp_weight
from mpg.method.cwbass import PseudoLabelSelector
from mpg.method.distributed import SINGLE_PROCESS, RankGroup
from mpg.method.events import GateResult, TrainingStep
from mpg.method.gpu_batches import MIN_CROP_VOXELS, PreparationStream, fit_batch_to_device
from mpg.method.inference import run_inference
from mpg.method.inputs import Encoding
from mpg.method.model import Model
from mpg.method.objective import compute_objective
from mpg.method.recipes import Recipe, Selection
from mpg.sparse import Engine

REPORT_SECONDS = 0.5


class Trainer:
    """Trains a model while it is iterated, and yields a `TrainingStep` every `REPORT_SECONDS`.

    Between two reports, the model can be read or checkpointed.
    """

    def __init__(
        self,
        blocks: Sequence[TrainingBlock],
        class_ids: list[int],
        recipe: Recipe,
        engine: Engine,
        *,
        seed: int = 0,
        voxel_size: float | None = None,
        initial_model: Model | None = None,
        gate: Callable[[Model], GateResult] | None = None,
        ranks: RankGroup = SINGLE_PROCESS,
    ) -> None:
        """Create the model and the optimiser for stage 1.

        If `initial_model` has the recipe's architecture and uses the appearance and image features
        of `blocks`, stage 1 starts from it and has half as many steps. `gate` is called once, at
        the start of stage 2. A checkpoint loads only into a run with the same `voxel_size`. All
        `ranks` must start in the same state; each computes a part of every batch.
        """
        torch.manual_seed(seed)
        fit_encoding = Encoding.from_colour if recipe.inputs == "colour" else Encoding.from_features
        encoding = fit_encoding([block.inputs for block in blocks])
        self._input_identity = (voxel_size, sorted(encoding.used_appearance_features))
        if (
            initial_model is not None
            and initial_model.architecture == recipe.architecture
            and initial_model.encoding.uses_images == encoding.uses_images
            and initial_model.encoding.used_appearance_features >= encoding.used_appearance_features
        ):
            self.model = initial_model.create_warm_start(class_ids)
            recipe = replace(recipe, steps=(math.ceil(recipe.steps[0] / 2), *recipe.steps[1:]))
        else:
            self.model = Model.create_untrained(recipe.architecture, encoding, class_ids)
        self.model.to(engine.device)
        self.blocks, self.recipe, self.engine, self.seed = blocks, recipe, engine, seed
        self.stage, self.step = 0, 0  # both zero-based; `step` counts within the stage
        self._gate, self._ranks = gate, ranks
        self.selection: Selection | None = None  # chosen at the start of stage 2
        self._selector: PseudoLabelSelector | None = None
        self._stream = PreparationStream(engine.device)
        self._optimiser = self._create_optimiser()

    def __iter__(self) -> Iterator[TrainingStep]:
        """Run the remaining steps. Raises `TrainingError` on divergence or insufficient memory."""
        sampler = self._create_sampler()
        start_time, start_count = time.monotonic(), self._count_remaining_steps()
        is_warmed_up = is_teacher_considered = False
        while self._count_remaining_steps():
            if self.step == self.recipe.steps[self.stage]:
                self._start_next_stage()
            if self.stage and self.selection is None:
                self._choose_selection()
            if self.stage and not is_teacher_considered:
                self._cache_teacher(sampler)
                is_teacher_considered = True
            loss, ppf_kept, plf_kept = self._run_steps_until_report(sampler)
            if not math.isfinite(loss):
                raise TrainingError(
                    f"Training diverged (the loss is {loss}), and the last good result is kept. "
                    "Train again to resume from the last checkpoint, or train from scratch."
                )
            remaining_count = self._count_remaining_steps()
            if not is_warmed_up and self.step < self.recipe.steps[self.stage]:
                # The first steps include compilation, which would inflate the time estimate.
                start_time, start_count, is_warmed_up = time.monotonic(), remaining_count, True
                continue
            seconds_per_step = (time.monotonic() - start_time) / (start_count - remaining_count)
            yield TrainingStep(
                stage=self.stage + 1,
                step=sum(self.recipe.steps[: self.stage]) + self.step,
                steps=sum(self.recipe.steps),
                seconds_left=seconds_per_step * remaining_count,
                loss=loss,
                ppf_kept=ppf_kept,
                plf_kept=plf_kept if self.stage else None,
            )

    def save_checkpoint(self, path: Path, held_out_points: Sequence[tuple[int, int]] = ()) -> None:
        """Save the run's state, with the (scan id, point index) of each held-out point."""
        optimiser_tensors = {
            f"{parameter_index}.{name}": tensor
            for parameter_index, state in self._optimiser.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        note = [
            self._format_identity(),
            self._compute_label_checksums(),
            self.stage,
            self.step,
            list(held_out_points),
        ]
        self.model.save(path, optimiser_tensors, json.dumps(note))

    def load_checkpoint(self, path: Path) -> bool:
        """Restore the state in `path`. Returns False if it is missing, damaged or another run's."""
        try:
            model, optimiser_tensors, note = Model.load_with_extras(path)
            identity, label_checksums, stage, step = json.loads(note)[:4]
        except (TrainingError, ValueError):
            return False
        lacks_images = model.encoding.uses_images and not self.model.encoding.uses_images
        if identity != self._format_identity() or lacks_images:
            return False
        if label_checksums != self._compute_label_checksums():
            # Leave at least half of the stage for learning the new labels.
            step = min(step, self.recipe.steps[stage] // 2)
        self.model, self.stage, self.step = model.to(self.engine.device), stage, step
        self._optimiser = self._create_optimiser()
        optimiser_state = self._optimiser.state_dict()
        for key, tensor in optimiser_tensors.items():
            parameter_index, name = key.split(".")
            optimiser_state["state"].setdefault(int(parameter_index), {})[name] = tensor
        self._optimiser.load_state_dict(optimiser_state)
        return True

    def _create_sampler(self) -> BatchSampler:
        """Return a sampler of this rank's part of each batch, at a size that suits the device."""
        seed = (self.seed, self.stage, self.step, self._ranks.rank)
        rank_recipe = self.recipe.split_across_ranks(self._ranks.world_size)
        sampler = BatchSampler(self.blocks, self.model.encoding, rank_recipe, seed, self.engine)
        sampler.recipe = fit_batch_to_device(
            rank_recipe, self.model.student, self.engine, self._count_voxels()
        )
        return sampler

    def _start_next_stage(self) -> None:
        """Make the student the teacher, and give all ranks the same new student."""
        self.model.promote_student()
        self._ranks.broadcast_tensors(list(self.model.student.parameters()))
        self.stage, self.step = self.stage + 1, 0
        self._optimiser = self._create_optimiser()

    def _choose_selection(self) -> None:
        """Set stage 2's pseudo-label rule: the gate's choice on rank 0, or else the recipe's."""
        verdict = self._gate(self.model).verdict if self._gate else "undecided"
        verdict = self._ranks.broadcast_object(verdict)
        self.selection = self.recipe.selection if verdict == "undecided" else verdict
        if self.selection != "entropy":
            self._selector = PseudoLabelSelector(
                self.selection, len(self.model.class_ids), self.engine.device
            )

    def _cache_teacher(self, sampler: BatchSampler) -> None:
        """Run the teacher once on every block, if the recipe allows it and it saves work."""
        batch_size = sampler.recipe.crop_count * sampler.recipe.voxels_per_crop
        sampled_count = batch_size * (self.recipe.steps[self.stage] - self.step)
        teacher, inputs = self.model.teacher, (block.inputs for block in self.blocks)
        if teacher and self.recipe.allows_shortcuts and sampled_count > self._count_voxels():
            model = replace(self.model, student=teacher, teacher=None)
            sampler.cache_teacher(
                run_inference(model, block, np.arange(len(block)), self.engine, view_count=2).plf
                for block in inputs
            )

    def _format_identity(self) -> str:
        """Return the text that a checkpoint must contain to belong to this run."""
        recipe_identity = self.recipe.format_identity()
        return f"({recipe_identity}, {self.model.class_ids}, {self.seed}, {self._input_identity})"

    def _compute_label_checksums(self) -> list[int]:
        """Return the CRC-32 of each block's labels, then of the dense labels that exist."""
        arrays = [block.labels for block in self.blocks]
        arrays += [block.dense_labels for block in self.blocks if block.dense_labels is not None]
        return [zlib.crc32(labels.data) for labels in arrays]

    def _run_steps_until_report(self, sampler: BatchSampler) -> list[float]:
        """Train for `REPORT_SECONDS` or to the stage's end, and return the mean `ObjectiveResult`.

        Reading those values synchronises with the GPU, so it is not done at every step.
        """
        self.model.student.train()
        step_metrics: list[torch.Tensor] = []
        report_time = time.monotonic() + REPORT_SECONDS
        while self.step < self.recipe.steps[self.stage]:
            metrics = self._try_compute_gradients(sampler)
            is_out_of_memory, is_report_due = self._ranks.all_reduce_any(
                metrics is None, time.monotonic() > report_time
            )
            if metrics is not None and not is_out_of_memory:
                step_metrics.append(self._step_optimiser(metrics))
            if step_metrics and is_report_due:
                break
        return torch.stack(step_metrics).mean(dim=0).tolist()

    def _try_compute_gradients(self, sampler: BatchSampler) -> torch.Tensor | None:
        """Call `_compute_gradients`; if GPU memory runs out, halve the batch and return None."""
        try:
            return self._compute_gradients(sampler)
        except RuntimeError as error:
            if not is_gpu_memory_error(error):
                raise
            recipe = sampler.recipe
            if recipe.crop_count > self.recipe.crop_count:
                sampler.recipe = replace(recipe, crop_count=math.ceil(recipe.crop_count / 2))
            elif recipe.voxels_per_crop >= 2 * MIN_CROP_VOXELS:
                sampler.recipe = replace(recipe, voxels_per_crop=recipe.voxels_per_crop // 2)
            else:
                raise TrainingError(GPU_MEMORY_MESSAGE) from error
        return None

    def _compute_gradients(self, sampler: BatchSampler) -> torch.Tensor:
        """Backpropagate the loss of one batch, and return its `ObjectiveResult` as a tensor."""
        recipe, step_count = self.recipe, self.recipe.steps[self.stage]
        rate_factor = compute_learning_rate_factor(self.step, step_count, recipe)
        for parameter_group in self._optimiser.param_groups:
            parameter_group["lr"] = recipe.learning_rate * rate_factor
        self._optimiser.zero_grad()
        is_masked = recipe.weights.masked > 0 and self.step % recipe.masked_view_interval == 0
        ramp_weight = compute_ramp_weight(epoch=self.step * recipe.epochs // step_count)
        batch = self._stream.prepare_batch(lambda: sampler.sample_batch(masked=is_masked))
        result = compute_objective(self.model, batch, recipe, ramp_weight, self._selector)
        result.loss.backward()
        return torch.stack(result).detach()

    def _step_optimiser(self, metrics: torch.Tensor) -> torch.Tensor:
        """Update the weights with the ranks' mean gradient, and return their mean `metrics`.

        Running statistics and prototypes are averaged too, so the ranks' models stay identical.
        """
        if self._ranks.world_size > 1:
            student = self.model.student
            gradients = [
                parameter.grad for parameter in student.parameters() if parameter.grad is not None
            ]
            self._ranks.all_reduce_mean([metrics, *gradients, *student.buffers()])
        self._optimiser.step()
        self.step += 1
        return metrics

    def _create_optimiser(self) -> torch.optim.Optimizer:
        """Return the recipe's optimiser for the current student."""
        parameters, recipe = self.model.student.parameters(), self.recipe
        rate, decay = recipe.learning_rate, recipe.weight_decay
        if recipe.optimiser == "sgd":
            return torch.optim.SGD(
                parameters, rate, momentum=0.9, dampening=0.1, weight_decay=decay
            )
        return torch.optim.AdamW(parameters, rate, (0.9, 0.98), weight_decay=decay, fused=True)

    def _count_voxels(self) -> int:
        """Return the number of voxels in all training blocks."""
        return sum(len(block.inputs) for block in self.blocks)

    def _count_remaining_steps(self) -> int:
        """Return the number of steps that remain in both stages."""
        return sum(self.recipe.steps[self.stage :]) - self.step


def read_held_out_points(path: Path) -> list[tuple[int, int]] | None:
    """Return the points that a checkpoint records as held out, or None without a checkpoint."""
    try:
        note = json.loads(Model.load_with_extras(path)[2])
        return [(scan_id, point_index) for points in note[4:] for scan_id, point_index in points]
    except (TrainingError, ValueError, TypeError):
        return None


def compute_learning_rate_factor(step: int, step_count: int, recipe: Recipe) -> float:
    """Return CPCM's polynomial decay at `step`; for AdamW, with a warm-up over 5% of the stage."""
    warm_up = min(1, (step + 1) / (step_count / 20)) if recipe.optimiser == "adamw" else 1
    return warm_up * (1 - step / (step_count + 1)) ** 0.9
