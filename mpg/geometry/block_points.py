"""Point indices sorted by block into temporary files, so that no step holds a whole scan's."""

from pathlib import Path

import numpy as np


def append_points_by_block(points: np.ndarray, blocks: np.ndarray, directory: Path) -> list[int]:
    """Append each of the uint32 `points` to the file of its block. Returns the blocks that grew."""
    order = np.argsort(blocks, kind="stable")
    starts = np.flatnonzero(np.diff(blocks[order], prepend=-1))
    block_indices: list[int] = blocks[order[starts]].tolist()
    for block_index, members in zip(block_indices, np.split(points[order], starts[1:])):
        with (directory / f"{block_index}.points").open("ab") as file:
            file.write(members.data)
    return block_indices


def read_block_points(block_index: int, directory: Path) -> np.ndarray:
    """Return all the point indices that were appended to one block's file."""
    return np.fromfile(directory / f"{block_index}.points", np.uint32)
