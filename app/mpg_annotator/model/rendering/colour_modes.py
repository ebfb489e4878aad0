"""The colour modes, which give the base colours beneath any overlay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mpg.scans.plane_detection import Wall
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.lod_sampling import LodSample
from mpg_annotator.model.view.colour_maps import (
    DIVERGING_MAP,
    GREY_MAP,
    SEQUENTIAL_MAP,
    ColourMap,
    Legend,
    build_lookup_table,
    compute_lookup_indices,
)

FALLBACK_GREY = 200  # the grey of a scan that lacks the chosen channel
WALL_DEPTH = 1.0  # metres to either side that the colour map spans
NORMAL_SPACINGS = 4  # the size, in point spacings, of the voxels whose points share a normal


@dataclass(frozen=True)
class BaseColours:
    """The (N, 3) uint8 colours of each displayed sample, and their shared legend."""

    rgb: list[np.ndarray]
    legend: Legend | None = None


def list_colour_modes(clouds: Sequence[PointCloud]) -> list[str]:
    """Return the built-in colour modes that `clouds` support, in order of preference."""
    is_missing = {
        "Colour": all(cloud.scan.rgb is None for cloud in clouds),
        "Intensity": all(cloud.scan.intensity is None for cloud in clouds),
    }
    return [name for name in COLOUR_MODES if not is_missing.get(name)]


def list_extra_fields(clouds: Sequence[PointCloud]) -> list[str]:
    """Return the names of the files' fields that no built-in colour mode displays."""
    fields: dict[str, None] = {}
    for header in (cloud.header for cloud in clouds):
        displayed_fields = {
            header.find_field(role) for role in (*"xyz", "red", "green", "blue", "intensity")
        }
        fields |= {
            name: None for name in header.fields if name not in (*displayed_fields, *COLOUR_MODES)
        }
    return list(fields)


def compute_base_colours(samples: Sequence[LodSample], colour_mode: str, wall: Wall) -> BaseColours:
    """Colour `samples` by `colour_mode`: a key of `COLOUR_MODES`, or a field of the files."""
    if colour_mode in COLOUR_MODES:
        return COLOUR_MODES[colour_mode](samples, wall)
    return _colour_by_scalar(
        samples,
        colour_mode,
        SEQUENTIAL_MAP,
        lambda cloud, point_indices: (
            cloud.read_field(colour_mode)[point_indices]
            if colour_mode in cloud.header.fields
            else None
        ),
    )


def _create_grey_colours(sample: LodSample) -> np.ndarray:
    """Return a uniform (N, 3) grey for the points of `sample`."""
    return np.full((len(sample.point_indices), 3), FALLBACK_GREY, np.uint8)


def _colour_by_rgb(samples: Sequence[LodSample], wall: Wall) -> BaseColours:
    """Colour by gamma-corrected RGB. A scan without RGB is coloured by intensity instead."""
    rgb = []
    for sample in samples:
        if (scan_rgb := sample.cloud.scan.rgb) is None:
            rgb += _colour_by_intensity([sample], wall).rgb
        else:
            gamma_table = (255.5 * np.linspace(0, 1, 256) ** sample.cloud.gamma).astype(np.uint8)
            rgb.append(gamma_table[scan_rgb.take(sample.point_indices, axis=0)])
    return BaseColours(rgb)


def _colour_by_intensity(samples: Sequence[LodSample], wall: Wall) -> BaseColours:
    """Colour by intensity, normalised per scan because scanners differ in range."""
    rgb = []
    for sample in samples:
        scan = sample.cloud.scan
        if scan.intensity is None:
            rgb.append(_create_grey_colours(sample))
        else:
            intensity = scan.intensity.take(sample.point_indices)
            rgb.append(_apply_colour_map(GREY_MAP, intensity, *scan.intensity_range))
    return BaseColours(rgb, Legend("Intensity", colour_map=GREY_MAP, ticks=("weak", "strong")))


def _colour_by_height(samples: Sequence[LodSample], wall: Wall) -> BaseColours:
    """Colour by world height, on one scale for all scans."""
    return _colour_by_scalar(
        samples,
        "Height (m)",
        SEQUENTIAL_MAP,
        lambda cloud, point_indices: cloud.scan.xyz[point_indices, 2] + cloud.origin[2],
    )


def _colour_by_wall_depth(samples: Sequence[LodSample], wall: Wall) -> BaseColours:
    """Colour by signed distance from `wall`. A square-root scale keeps shallow relief visible."""
    rgb = []
    for sample in samples:
        depths = sample.xyz @ wall.normal + (sample.cloud.origin - wall.position) @ wall.normal
        scaled_depths = np.sign(depths) * np.sqrt(np.abs(depths) / WALL_DEPTH)
        rgb.append(_apply_colour_map(DIVERGING_MAP, scaled_depths, -1, 1))
    ticks = (f"{WALL_DEPTH:g} m in", "wall", f"{WALL_DEPTH:g} m out")
    return BaseColours(rgb, Legend("Depth from the wall", colour_map=DIVERGING_MAP, ticks=ticks))


def _colour_by_normal(samples: Sequence[LodSample], wall: Wall) -> BaseColours:
    """Colour by the normal in the axes of `wall`, so that all facades are coloured alike."""
    axis_colours = np.array([[235, 130, 70], [205, 205, 200], [70, 150, 235]])
    rgb = []
    for sample in samples:
        normals, voxel_indices = _estimate_normals(sample)
        rgb.append(
            (np.square(normals @ wall.axes.T) @ axis_colours).astype(np.uint8)[voxel_indices]
        )
    names = ("faces sideways", "faces like the wall", "faces up or down")
    swatches = tuple(
        (name, "#" + bytes(colour.tolist()).hex()) for name, colour in zip(names, axis_colours)
    )
    return BaseColours(rgb, Legend("Normal", swatches))


def _estimate_normals(sample: LodSample) -> tuple[np.ndarray, np.ndarray]:
    """Return the (V, 3) PCA normals of small voxels, and the (N,) voxel index of each point."""
    voxel_size = NORMAL_SPACINGS * 2 ** np.log2(sample.spacing).round()
    scaled = (sample.xyz - sample.cloud.scan.bounds[0]) / voxel_size[:, None]
    offsets, corners = np.modf(scaled)
    voxel_keys = corners.astype(np.int64) @ (2**42, 2**21, 1) + (voxel_size * 2**50).astype(
        np.int64
    )
    _, voxel_indices = np.unique(voxel_keys, return_inverse=True)
    counts = np.bincount(voxel_indices)
    offsets -= np.column_stack([np.bincount(voxel_indices, axis) / counts for axis in offsets.T])[
        voxel_indices
    ]
    scatter = np.zeros((len(counts), 3, 3))
    for i, j in zip(*np.tril_indices(3)):
        scatter[:, i, j] = np.bincount(voxel_indices, offsets[:, i] * offsets[:, j])
    normals = np.linalg.eigh(scatter)[1][:, :, 0]
    normals[counts < 4] = 3**-0.5
    return normals, voxel_indices


def _colour_by_scalar(
    samples: Sequence[LodSample],
    title: str,
    colour_map: ColourMap,
    get_values: Callable[[PointCloud, np.ndarray], np.ndarray | None],
) -> BaseColours:
    """Colour by the result of `get_values`, or grey for a cloud for which that is None.

    The range comes from whole scans, so that colours do not change when the camera moves.
    """
    subsets = [get_values(sample.cloud, sample.cloud.subsample_indices) for sample in samples]
    range_values = np.nan_to_num(np.concatenate([part for part in subsets if part is not None]))
    low, high = np.percentile(range_values, [1, 99])
    if low == high:
        low, high = range_values.min(), range_values.max()
    rgb = []
    for sample in samples:
        values = get_values(sample.cloud, sample.point_indices)
        if values is None:
            rgb.append(_create_grey_colours(sample))
        else:
            rgb.append(_apply_colour_map(colour_map, values, low, high))
    ticks = tuple(f"{end:,.0f}" if abs(end) >= 1000 else f"{end:.3g}" for end in (low, high))
    return BaseColours(rgb, Legend(title, colour_map=colour_map, ticks=ticks))


def _apply_colour_map(
    colour_map: ColourMap, values: np.ndarray, low: float, high: float
) -> np.ndarray:
    """Return the (N, 3) uint8 colours of `values`, with `colour_map` spanning `low` to `high`."""
    return build_lookup_table(colour_map).take(compute_lookup_indices(values, low, high), axis=0)


COLOUR_MODES: dict[str, Callable[[Sequence[LodSample], Wall], BaseColours]] = {
    "Colour": _colour_by_rgb,
    "Intensity": _colour_by_intensity,
    "Plain": lambda samples, wall: BaseColours(
        [_create_grey_colours(sample) for sample in samples]
    ),
    "Depth from the wall": _colour_by_wall_depth,
    "Normal": _colour_by_normal,
    "Height": _colour_by_height,
}
