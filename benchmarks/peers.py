"""Compare our speed with other programs', in alternating runs on the same input.

    python benchmarks/peers.py features SCAN
    python benchmarks/peers.py preview CLICKS SCAN... --peer "COMMAND"

`features` needs CloudCompare and xvfb-run. COMMAND is any program that labels those scans from
those clicks.
"""

import argparse
import shlex
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from plyfile import PlyData, PlyElement
from scale import MPG_COMMAND, measure_command

from mpg.geometry.covariance import compute_neighbourhood_statistics
from mpg.geometry.neighbours import find_nearest_neighbours
from mpg.geometry.voxels import Lattice, estimate_voxel_size, voxelise
from mpg.scans import load_scan

FEATURES = ("PLANARITY", "LINEARITY", "SPHERICITY", "VERTICALITY")
NEIGHBOUR_COUNTS = (14, 48)  # the application's default, and a typical count in CloudCompare


def compute_features(
    xyz: np.ndarray, lattice: Lattice, neighbour_count: int
) -> tuple[np.ndarray, float]:
    """Return the (4, N) `FEATURES` of unordered (N, 3) `xyz`, and the median neighbourhood radius.

    Runs on one thread.
    """
    order = np.argsort(keys := lattice.compute_keys(xyz))
    xyz = xyz[order]
    neighbours = find_nearest_neighbours(keys[order], xyz, neighbour_count)
    statistics = compute_neighbourhood_statistics(
        xyz, np.empty((len(xyz), 0), np.float32), neighbours
    )
    low, middle, high = statistics.axis_deviations.T**2
    ratios = np.array([middle - low, high - middle, low]) / high
    radii = np.linalg.norm(xyz[neighbours[::100, -1]] - xyz[::100], axis=1)
    return np.vstack([ratios, 1 - np.abs(statistics.normal[:, 2])]), float(np.median(radii))


def compare_features(path: Path, directory: Path, round_count: int) -> None:
    """Time our features and CloudCompare's, less its start-up, on the scan's voxel centres."""
    scan = load_scan(path, directory)
    lattice = Lattice.from_scan(scan, estimate_voxel_size(scan))
    voxels = voxelise(scan, np.flatnonzero(scan.usable), lattice)
    xyz = voxels.centres[np.argsort(voxels.point_indices)]
    vertices = np.rec.fromarrays(xyz.T, names="x,y,z")
    PlyData([PlyElement.describe(vertices, "vertex")]).write(directory / "points.ply")
    load_command = ("xvfb-run", "-a", "CloudCompare", "-SILENT", "-AUTO_SAVE", "OFF", "-O")
    for neighbour_count in NEIGHBOUR_COUNTS:
        (values, radius), times = compute_features(xyz, lattice, neighbour_count), []
        feature_options = [token for name in FEATURES for token in ("-FEATURE", name, radius)]
        for _ in range(round_count):
            start_time = time.perf_counter()
            compute_features(xyz, lattice, neighbour_count)
            ours = time.perf_counter() - start_time
            theirs = [
                measure_command(
                    *load_command, directory / "points.ply", *feature_options[:option_count]
                )[0]
                for option_count in (0, 3, None)
            ]
            times.append([ours, *theirs])
        ours, load_seconds, *total_seconds = np.median(times, axis=0)
        one_feature, four_features = np.subtract(total_seconds, load_seconds)
        print(
            f"{len(xyz):,} points, {neighbour_count} neighbours or {radius:.3f} m: "
            f"ours {ours:.2f} s (mean planarity {np.nanmean(values[0]):.2f}); "
            f"CloudCompare {four_features:.2f} s ({four_features / ours:.1f} times), "
            f"or {one_feature:.2f} s for one feature ({one_feature / ours:.1f} times)"
        )


def compare_preview(
    clicks: Path, scans: list[Path], peer_command: str, directory: Path, round_count: int
) -> None:
    """Print the median time and memory of `mpg segment --effort preview` and `peer_command`."""
    segment = (
        *MPG_COMMAND,
        "segment",
        *scans,
        "--clicks",
        clicks,
        "--effort",
        "preview",
        "--image-features",
        "off",
        "--overwrite",
    )
    measurements = [
        (measure_command(*segment, "--out", directory), measure_command(*shlex.split(peer_command)))
        for _ in range(round_count)
    ]
    ours, theirs = np.median(measurements, axis=0)
    print("ours {:.1f} s, {:.0f} MB; theirs {:.1f} s, {:.0f} MB".format(*ours, *theirs))
    print(f"{theirs[0] / ours[0]:.2f} times the speed, in {ours[1] / theirs[1]:.2f} of the memory")


def main() -> None:
    """Run the comparison that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=("features", "preview"))
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    first_path, *other_paths = arguments.paths
    with TemporaryDirectory() as directory:
        if arguments.comparison == "features":
            compare_features(first_path, Path(directory), arguments.rounds)
        else:
            compare_preview(
                first_path, other_paths, arguments.peer, Path(directory), arguments.rounds
            )


if __name__ == "__main__":
    main()
