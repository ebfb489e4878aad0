"""Transfer of the training state from rank 0 to the other ranks, which never open the project."""

from dataclasses import dataclass

from mpg.atomic import create_scratch_directory
from mpg.errors import ClusterError
from mpg.method.batches import TrainingBlock
from mpg.method.distributed import RankGroup
from mpg.method.recipes import Recipe
from mpg.method.training import Trainer
from mpg.sparse import select_engine
from mpg.workflows.requests import TrainingOptions

CHECKPOINT_FILE_NAME = "checkpoint.safetensors"


@dataclass(frozen=True, eq=False)
class RankPayload:
    """Everything that a secondary rank needs to construct the same `Trainer` as rank 0."""

    blocks: list[TrainingBlock]
    class_ids: list[int]
    recipe: Recipe
    seed: int
    voxel_size: float
    checkpoint: bytes  # the initial state, whether it is new, warm-started or resumed


def broadcast_training_state(trainer: Trainer, voxel_size: float, ranks: RankGroup) -> None:
    """Send the data and state of `trainer` to the secondary ranks. Only rank 0 calls this."""
    with create_scratch_directory() as directory:
        trainer.save_checkpoint(directory / CHECKPOINT_FILE_NAME)
        checkpoint = (directory / CHECKPOINT_FILE_NAME).read_bytes()
    payload = RankPayload(
        list(trainer.blocks),
        trainer.model.class_ids,
        trainer.recipe,
        trainer.seed,
        voxel_size,
        checkpoint,
    )
    ranks.broadcast_object(payload)


def release_secondary_ranks(ranks: RankGroup) -> None:
    """Make `run_secondary_rank` return on the other ranks. Only rank 0 calls this.

    All results must be saved first: torchrun may terminate the job soon after any host exits.
    """
    ranks.broadcast_object(None)


def run_secondary_rank(options: TrainingOptions, ranks: RankGroup) -> None:
    """Train on each payload from rank 0, until it calls `release_secondary_ranks`.

    Only the device and engine of `options` are used. Raises `ClusterError` if rank 0's checkpoint
    does not match this rank's trainer.
    """
    engine = select_engine(options.engine, options.device)
    payload: RankPayload | None = None
    while payload := ranks.broadcast_object(None):
        trainer = Trainer(
            payload.blocks,
            payload.class_ids,
            payload.recipe,
            engine,
            seed=payload.seed,
            voxel_size=payload.voxel_size,
            ranks=ranks,
        )
        with create_scratch_directory() as directory:
            (directory / CHECKPOINT_FILE_NAME).write_bytes(payload.checkpoint)
            if not trainer.load_checkpoint(directory / CHECKPOINT_FILE_NAME):
                raise ClusterError(
                    f"Rank {ranks.rank} cannot load the checkpoint of rank 0. Install the same "
                    "version of MPG Annotator on each host."
                )
        for _ in trainer:
            pass
