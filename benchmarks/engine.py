"""Time the CPU engine against the same network built from MinkowskiEngine's own modules.

    MPG_TEST_DATA=DIRECTORY python benchmarks/engine.py [--json]

DIRECTORY contains LAS or LAZ scans in metres, in `facades/` and `rooms/`. Each configuration runs
in its own process, and they alternate on the same batches. Speed ratios are the numba engine's
speed divided by MinkowskiEngine's.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import laspy
import numpy as np

VOXEL_SIZE = 0.05
CLASS_COUNT = 13
STANDARD_CHANNELS = 96  # The features of a voxel, and those of its patch.
# Every library in the process, restricted to the instructions of a CPU without AVX-512.
AVX2_ONLY = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Workload:
    """A network architecture, its input width, and the batches to run `repeat_count` times."""

    architecture: dict  # Its fields, since unpickling an Architecture would load torch too early.
    channel_count: int
    batches: list[np.ndarray]
    repeat_count: int


@dataclass(frozen=True)
class Configuration:
    """An engine with its precision, thread counts and instruction set."""

    uses_numba: bool
    precision: str = "auto"
    threads: int = 1
    blas_threads: int = 1
    avx2_only: bool = False


@dataclass(frozen=True)
class Measurement:
    """Seconds for one pass over the batches, and the process's peak resident megabytes."""

    gradients: float  # Maps, forward and backward.
    step: float  # Those, a cross-entropy loss and the optimiser.
    inference: float  # Maps and forward.
    memory: float


CONFIGURATIONS = {
    "ours": Configuration(True),
    "theirs": Configuration(False),
    "ours_fp32": Configuration(True, precision="fp32"),
    "ours_two": Configuration(True, threads=2),
    # OpenBLAS's threads and OpenMP's can contend for cores, so the faster of these two is used.
    "theirs_two": Configuration(False, threads=2, blas_threads=2),
    "theirs_two_openmp": Configuration(False, threads=2),
    "ours_avx2": Configuration(True, avx2_only=True),
    "theirs_avx2": Configuration(False, avx2_only=True),
}


def create_workloads(data_directory: Path) -> dict[str, Workload]:
    """Return four batches of the shape that `standard` trains on, and two pairs of whole rooms."""
    from mpg.method.recipes import STANDARD
    from mpg.method.unet import RES16UNET34C

    facades, rooms = (
        sorted((data_directory / kind).glob("*.la[sz]")) for kind in ("facades", "rooms")
    )
    if not facades or len(rooms) < 4:
        sys.exit(f"{data_directory} needs a scan in facades/ and four in rooms/.")
    standard = [
        create_batch(
            *sample_crops(read_voxels(path), STANDARD.crop_count, STANDARD.voxels_per_crop)
        )
        for path in (facades[0], facades[-1], *rooms[:2])
    ]
    paper = [create_batch(*map(read_voxels, pair)) for pair in (rooms[:2], rooms[2:4])]
    return {
        "standard": Workload(
            asdict(STANDARD.architecture), STANDARD_CHANNELS, standard, repeat_count=10
        ),
        "paper": Workload(asdict(RES16UNET34C), 3, paper, repeat_count=3),
    }


def read_voxels(path: Path) -> np.ndarray:
    """Return the (N, 3) distinct voxel coordinates of the scan at `path`."""
    points = laspy.read(path).xyz
    return np.unique(((points - points.min(axis=0)) / VOXEL_SIZE).astype(np.int32), axis=0)


def sample_crops(scan: np.ndarray, count: int, size: int) -> list[np.ndarray]:
    """Return `count` random spherical crops of `size` voxels from `scan`."""
    centres = np.random.default_rng(0).choice(scan, count)
    distances = np.linalg.norm(scan - centres[:, None], axis=2)
    return [scan[np.sort(nearest[:size])] for nearest in distances.argsort(axis=1)]


def create_batch(*scans: np.ndarray) -> np.ndarray:
    """Concatenate (N, 3) voxel arrays into rows of batch index, x, y and z."""
    return np.concatenate([np.insert(scan, 0, index, axis=1) for index, scan in enumerate(scans)])


_time_batch: Callable[[int], tuple[float, float, float]]  # Set in each configuration's process.


def initialise_process(configuration: Configuration, workload: Workload) -> None:
    """Set the environment variables that libraries read on import, then build the network."""
    global _time_batch
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(AVX2_ONLY if configuration.avx2_only else {})
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["OMP_NUM_THREADS"] = str(configuration.threads)
    os.environ["OPENBLAS_NUM_THREADS"] = str(configuration.blas_threads)

    import torch
    from torch.nn.functional import cross_entropy

    from mpg.method.unet import Architecture, UNet
    from mpg.sparse import select_engine

    torch.set_num_threads(configuration.threads)
    shape = Architecture(**workload.architecture), workload.channel_count, CLASS_COUNT
    network: torch.nn.Module
    if configuration.uses_numba:
        engine, network = select_engine("auto", "cpu", configuration.precision), UNet(*shape)
    else:
        from minkowski_unet import MinkowskiUNet

        network = MinkowskiUNet(*shape)

    def compute_logits(inputs: torch.Tensor, coordinates: torch.Tensor) -> torch.Tensor:
        """Return the logits of the configuration's network."""
        if configuration.uses_numba:
            return network(inputs, engine.grid(coordinates))[0]
        return network(inputs, coordinates)

    optimiser = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-3)
    clock = time.process_time if configuration.threads == 1 else time.perf_counter

    def time_batch(index: int) -> tuple[float, float, float]:
        """Return the seconds for gradients, a whole step and inference on batch `index`."""
        coordinates = torch.from_numpy(workload.batches[index])
        inputs = torch.randn(len(coordinates), workload.channel_count)
        labels = torch.randint(CLASS_COUNT, (len(coordinates),))
        network.train()
        start = clock()
        optimiser.zero_grad()
        logits = compute_logits(inputs, coordinates)
        forward_end = clock()
        (logit_gradient,) = torch.autograd.grad(cross_entropy(logits, labels), logits)
        loss_seconds = clock() - forward_end
        logits.backward(logit_gradient)
        gradients = clock() - start - loss_seconds
        del logits  # MinkowskiEngine's graph holds its inputs even after the backward pass.
        optimiser.step()
        step = clock() - start
        network.eval()
        start = clock()
        with torch.no_grad():
            compute_logits(inputs, coordinates)
        return gradients, step, clock() - start

    _time_batch = time_batch


def measure_batch(index: int) -> tuple[float, ...]:
    """Return the three durations for batch `index`, and the peak resident megabytes."""
    return *_time_batch(index), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_workload(workload: Workload, names: list[str]) -> dict[str, Measurement]:
    """Time each configuration. A batch's minimum time counts, which excludes compilation."""
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [
            stack.enter_context(
                ProcessPoolExecutor(1, spawn, initialise_process, (CONFIGURATIONS[name], workload))
            )
            for name in names
        ]
        samples = np.array(  # (repeats, batches, configurations, values)
            [
                [
                    [process.submit(measure_batch, index).result() for process in processes]
                    for index in range(len(workload.batches))
                ]
                for _ in range(workload.repeat_count)
            ]
        )
    seconds, memory = samples[..., :3].min(axis=0).sum(axis=0), samples[-1, -1, :, 3]
    return {name: Measurement(*seconds[i], memory[i]) for i, name in enumerate(names)}


def compare_engines(name: str, workload: Workload) -> dict[str, float]:
    """Return the speed and memory ratios and the step rates of `workload`, keyed by `name`."""
    measurements = measure_workload(workload, list(CONFIGURATIONS))
    ours, theirs = measurements["ours"], measurements["theirs"]
    theirs_two = min(
        measurements["theirs_two"].gradients, measurements["theirs_two_openmp"].gradients
    )
    voxel_count, step_count = sum(map(len, workload.batches)), len(workload.batches)
    return {
        name: theirs.gradients / ours.gradients,
        f"{name}_fp32": theirs.gradients / measurements["ours_fp32"].gradients,
        f"{name}_two_threads": theirs_two / measurements["ours_two"].gradients,
        f"{name}_avx2": measurements["theirs_avx2"].gradients / measurements["ours_avx2"].gradients,
        f"{name}_inference": theirs.inference / ours.inference,
        f"{name}_memory": ours.memory / theirs.memory,
        f"{name}_memory_fp32": measurements["ours_fp32"].memory / theirs.memory,
        f"{name}_voxels_a_step": voxel_count / step_count,
        f"{name}_steps_a_second": step_count / ours.step,
        f"{name}_steps_a_second_two_threads": step_count / measurements["ours_two"].step,
        f"{name}_steps_a_second_minkowski": step_count / theirs.step,
    }


def main() -> None:
    """Run the benchmark and print its results."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    as_json = parser.parse_args().json
    if "MPG_TEST_DATA" not in os.environ:
        sys.exit("Set MPG_TEST_DATA to a directory with scans in facades/ and rooms/.")
    if not find_spec("MinkowskiEngine"):
        sys.exit("MinkowskiEngine is missing. Build it with packaging/install_minkowski.sh.")
    results = {}
    for name, workload in create_workloads(Path(os.environ["MPG_TEST_DATA"])).items():
        results |= {key: round(value, 2) for key, value in compare_engines(name, workload).items()}
    lines = (f"{key:40}{value:10.2f}" for key, value in results.items())
    print(json.dumps(results) if as_json else "\n".join(lines))


if __name__ == "__main__":
    main()
