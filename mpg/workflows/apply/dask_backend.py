"""Labelling tiles on a Dask cluster. Dask is an optional dependency, imported on first use."""

import shutil
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mpg.atomic import create_scratch_directory
from mpg.errors import ClusterError
from mpg.imaging.weights import FILE_NAMES
from mpg.progress import Listener, Notice
from mpg.workflows.apply.manifests import MANIFEST_DIRECTORY_NAME
from mpg.workflows.apply.tile_worker import (
    ApplyJob,
    Tile,
    TileOutcome,
    create_tile_failure,
    label_tile_in_subprocess,
)

if TYPE_CHECKING:
    from distributed import Client

CONNECT_TIMEOUT = 10  # seconds


def label_on_cluster(
    job: ApplyJob, tiles: Sequence[Tile], output_directory: Path, address: str, listener: Listener
) -> Generator[TileOutcome]:
    """Submit `tiles` to the scheduler at `address`, and yield their outcomes as they complete.

    Dask reassigns the tile of a lost worker. Raises ClusterError if the scheduler is unreachable or
    the cluster cannot run the task.
    """
    with _connect_client(address) as client, _share_weights(job, output_directory) as job:
        from distributed import KilledWorker, as_completed

        if not client.nthreads():
            listener(Notice(f"Waiting for a worker to join {address}."))
        tile_by_future = {
            client.submit(label_tile_in_subprocess, replace(tile, job=job), pure=False): tile
            for tile in tiles
        }
        for future in as_completed(tile_by_future, loop=client.loop):
            tile = tile_by_future.pop(future)
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = create_tile_failure(
                    tile, "Every worker that ran it exited. See their logs."
                )
            except CancelledError as error:
                raise ClusterError(
                    f"The connection to the scheduler at {address} was lost. "
                    "Restart it, and run the command again to label the remaining tiles."
                ) from error
            except Exception as error:  # a tile's own errors come back as outcomes
                raise ClusterError(
                    f"The cluster cannot run a tile: {_get_first_line(error)}. Install the same "
                    "MPG Annotator for the scheduler and every worker, and give them scratch space."
                ) from error
            future.release()  # or it would be labelled again if its worker left
            yield outcome


@contextmanager
def _share_weights(job: ApplyJob, output_directory: Path) -> Iterator[ApplyJob]:
    """Yield `job` with a temporary copy of its weights below the shared `output_directory`.

    The workers then need neither a network nor weights of their own.
    """
    if job.weights_directory is None:
        yield job
        return
    # No worker writes to this directory, so none can take the copy for an abandoned file.
    parent = output_directory / MANIFEST_DIRECTORY_NAME / "weights"
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            directory = stack.enter_context(create_scratch_directory(parent))
            shutil.copymode(parent, directory)  # the workers may run as another user
            for file_name in FILE_NAMES:
                shutil.copyfile(job.weights_directory / file_name, directory / file_name)
        except OSError as error:
            raise ClusterError(
                f"The image encoder's weights cannot be copied to {parent}: {error.strerror}. "
                "Free some space, or choose another output directory."
            ) from error
        yield replace(job, weights_directory=directory)


def _connect_client(address: str) -> "Client":
    """Connect to the scheduler at `address`. Raises ClusterError if it or Dask is missing."""
    try:
        from distributed import Client
    except ImportError as error:
        raise ClusterError(
            "A cluster needs Dask, which is not installed. Run: pip install distributed"
        ) from error
    try:
        return Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {address}. "
            "Give the address that 'dask scheduler' prints, such as tcp://HOST:8786."
        ) from error


def _get_first_line(error: Exception) -> str:
    """Return the first line of the error's message, or else the name of its type."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
