"""Measure border artefacts in each dataset's first scan: whole, in blocks and in four tiles.

    python benchmarks/borders.py [preview|standard] [--sets NAME...] [--seeds 0 1 2]

All variants get the same clicks. The tiles are labelled in their project, and then with its model
by `mpg apply`. A false border is a pair of neighbouring points of one true class, in different
blocks or tiles, that are predicted differently. A row such as `standard:100` sets the step count.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import laspy
import numpy as np
from accuracy import list_scans, parse_arguments
from scipy.spatial import cKDTree

from mpg.geometry.building import open_working_set
from mpg.geometry.voxels import estimate_voxel_size
from mpg.project import Origin, Scheme, Stroke
from mpg.scans import load_scan, read_field
from mpg.workflows.apply import apply_model
from mpg.workflows.learning import preparation
from mpg.workflows.project_setup import open_working_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model
from mpg.workflows.train import train_project

CLICKS_PER_CLASS, NEIGHBOUR_COUNT = 8, 6


def predict_codes(
    cloud: laspy.LasData, tile_of_point: np.ndarray, effort: str, seeds: list[int]
) -> np.ndarray:
    """Write one scan per value of (N,) `tile_of_point`, and return (2, seeds, N) class codes.

    The first are the project's. The second are those of `apply_model` if there are several scans.
    """
    effort, _, steps = effort.partition(":")
    truth = np.array(cloud.classification)
    codes, scheme = np.unique(truth[truth > 0]), Scheme()
    for code in codes:
        scheme = scheme.adding(f"class {code}", code=int(code))
    predicted_codes = np.zeros((2, len(seeds), len(truth)), truth.dtype)
    with TemporaryDirectory() as directory, open_working_project() as project:
        project.edit("Classes", scheme=scheme)
        tile_points = {}
        for tile_index in np.unique(tile_of_point):
            path = Path(directory, f"{tile_index}.las")
            point_indices = np.flatnonzero(tile_of_point == tile_index)
            laspy.LasData(cloud.header, cloud.points[point_indices]).write(path)
            tile_points[project.add_scan(path).id] = point_indices
        for seed, seed_codes, applied_codes in zip(seeds, *predicted_codes):
            rng, strokes = np.random.default_rng(seed), []
            for label_class, code in zip(scheme, codes):
                clicked = rng.choice(np.flatnonzero(truth == code), CLICKS_PER_CLASS)
                for scan_id, point_indices in tile_points.items():
                    if len(points := np.flatnonzero(np.isin(point_indices, clicked))):
                        strokes.append(Stroke(scan_id, points, label_class.id, Origin.CLICK))
            project.edit("Clicks", strokes)
            options = TrainingOptions(effort, seed, steps=int(steps) if steps else None)
            train_project(project, options, afresh=True)
            for scan_id, point_indices in tile_points.items():
                seed_codes[point_indices] = codes[project.labelling(scan_id).class_id - 1]
            if len(tile_points) > 1:
                paths = [project.scans[scan_id].path for scan_id in tile_points]
                output_directory = Path(directory, f"seed {seed}")
                outputs = apply_model(find_last_model(project), paths, output_directory)
                for path, point_indices in zip(outputs, tile_points.values(), strict=True):
                    applied_codes[point_indices] = read_field(path, "classification")
            project.undo()
    return predicted_codes


def split_into_tiles(xyz: np.ndarray) -> np.ndarray:
    """Return each point's tile index, after twice halving each tile across its longer side."""
    tile_of_point = np.zeros(len(xyz), int)
    for tile_count in (1, 2):
        for tile_index in range(tile_count):
            points = np.flatnonzero(tile_of_point == tile_index)
            coordinates = xyz[points, np.ptp(xyz[points, :2], axis=0).argmax()]
            tile_of_point[points] += tile_count * (coordinates > np.median(coordinates))
    return tile_of_point


def split_into_blocks(path: Path) -> tuple[np.ndarray, int]:
    """Return each point's block index, and the voxel limit that gives about four blocks."""
    with TemporaryDirectory() as directory:
        scan = load_scan(path, Path(directory))
        voxel_size = estimate_voxel_size(scan)
        block_voxels = open_working_set(scan, Path(directory, "whole"), voxel_size).voxel_count // 3
        partitioned = open_working_set(
            scan, Path(directory, "cut"), voxel_size, block_voxels=block_voxels
        )
        starts = [files.voxel_slice.start for files in partitioned.blocks]
        return np.searchsorted(starts, partitioned.voxel_of_point, side="right"), block_voxels


def measure_borders(path: Path, effort: str, seeds: list[int]) -> None:
    """Print the false border rate and accuracy of the scan at `path`, whole and partitioned."""
    cloud = laspy.read(path)
    xyz, truth = cloud.xyz, np.array(cloud.classification)
    source = np.repeat(np.arange(len(xyz)), NEIGHBOUR_COUNT)
    neighbour = cKDTree(xyz).query(xyz, NEIGHBOUR_COUNT + 1)[1][:, 1:].ravel()

    predict_all_seeds = partial(predict_codes, cloud, effort=effort, seeds=seeds)
    tile_of_point = split_into_tiles(xyz)
    block_of_point, block_voxels = split_into_blocks(path)
    with patch.object(
        preparation, "open_working_set", partial(open_working_set, block_voxels=block_voxels)
    ):
        blocks, _ = predict_all_seeds(0 * tile_of_point)
    whole, _ = predict_all_seeds(0 * tile_of_point)
    tiles, applied = predict_all_seeds(tile_of_point)
    for name, partition, partitioned in (
        ("blocks", block_of_point, blocks),
        ("tiles", tile_of_point, tiles),
        ("applied tiles", tile_of_point, applied),
    ):
        crosses_border = (
            (partition[source] != partition[neighbour])
            & (truth[source] == truth[neighbour])
            & (truth[source] > 0)
        )
        false_border_rates = [
            np.mean(predicted[:, source[crosses_border]] != predicted[:, neighbour[crosses_border]])
            for predicted in (whole, partitioned)
        ]
        accuracies = [
            np.mean((predicted == truth)[:, truth > 0]) for predicted in (whole, partitioned)
        ]
        summary = "false borders {:.1%} to {:.1%}, accuracy {:.1%} to {:.1%}".format(
            *false_border_rates, *accuracies
        )
        print(f"{path.parent.name}, whole to {name}: {summary}", flush=True)


def main() -> None:
    """Measure the first scan of each selected dataset at each effort."""
    arguments = parse_arguments(["preview"], __doc__)
    for effort in arguments.rows:
        for dataset in arguments.sets:
            measure_borders(list_scans(dataset)[0], effort, arguments.seeds)


if __name__ == "__main__":
    main()
