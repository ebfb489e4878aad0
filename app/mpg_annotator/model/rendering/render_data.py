"""The conversion of scans, labels and settings to coloured points. It runs off the GUI thread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mpg.compiled import compiled
from mpg.project import Snapshot
from mpg.workflows.export.noise_points import NoisePoints
from mpg_annotator.model.overlays import OVERLAYS
from mpg_annotator.model.pointcloud.lod_grid import MIN_SPACING
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.rendering.colour_modes import BaseColours, compute_base_colours
from mpg_annotator.model.rendering.lod_sampling import LodSample, sample_cloud, select_levels
from mpg_annotator.model.rendering.picking import DepthBuffer, Layer, pick_point
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.colour_maps import Legend
from mpg_annotator.model.view.display_settings import DisplaySettings, PointAttributes

SIZE_STEPS = 16  # packed size values per doubling of the spacing, from `MIN_SPACING`

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class RenderData:
    """The coloured points of each displayed cloud, and the legends of their colours."""

    layers: tuple[Layer, ...] = ()
    legends: tuple[Legend, ...] = ()
    revision: int = 0  # incremented by each change that needs an immediate redraw


@dataclass(frozen=True)
class RenderRequest:
    """All the inputs from which `RenderData` is built."""

    clouds: tuple[PointCloud, ...]
    camera: Camera
    display: DisplaySettings
    snapshot: Snapshot
    point_budget: int
    noise: Mapping[int, NoisePoints | None]  # by scan id


class RenderDataBuilder:
    """Builds render data, repeating only the steps whose inputs have changed."""

    def __init__(self) -> None:
        self._step_cache: dict[str, tuple[Any, Any]] = {}
        self._previous_result: tuple[RenderData, DisplaySettings | None] = RenderData(), None

    def build_render_data(self, request: RenderRequest) -> tuple[RenderData, DepthBuffer | None]:
        """Return the render data and the depth buffer, which is None without clouds.

        Each is the same object as in the previous call if its inputs are unchanged.
        """
        clouds, camera, display = request.clouds, request.camera, request.display
        if not clouds:
            self._step_cache.clear()
            return self._assign_revision(RenderData(), display), None
        levels = select_levels(clouds, camera, display.clip_boxes, request.point_budget)
        samples = self._run_cached_step(
            "samples",
            (clouds, [cloud_levels.tobytes() for cloud_levels in levels]),
            lambda: list(map(sample_cloud, clouds, levels)),
        )
        wall = display.wall or clouds[0].main_wall
        colours = self._run_cached_step(
            "colours",
            (samples, display.colour_mode, wall),
            lambda: compute_base_colours(samples, display.colour_mode, wall),
        )
        snapshot = request.snapshot
        label_inputs = (samples, _get_snapshot_key(clouds, snapshot))
        attributes = self._run_cached_step(
            "attributes",
            label_inputs,
            lambda: [
                PointAttributes(snapshot, sample.cloud.id, sample.point_indices)
                for sample in samples
            ],
        )
        render_data = self._run_cached_step(
            "render_data",
            (label_inputs, display, request.noise),
            lambda: self._assign_revision(
                _compose_layers(samples, colours, attributes, display, request.noise), display
            ),
        )
        visibility_inputs = (
            (label_inputs, replace(display, highlight=None)) if display.hides_points else None
        )
        depth_buffer = self._run_cached_step(
            "depth_buffer",
            (samples, visibility_inputs, camera),
            lambda: _build_depth_buffer(render_data.layers, camera),
        )
        return render_data, depth_buffer

    def _assign_revision(self, render_data: RenderData, display: DisplaySettings) -> RenderData:
        """Return `render_data` with the next revision, or the same if at most one point changed.

        A click changes one point, which its marker covers. A redraw would only delay the preview.
        """
        previous, previous_display = self._previous_result
        pairs = list(zip(previous.layers, render_data.layers))
        is_similar = (
            display == previous_display
            and len(previous.layers) == len(render_data.layers)
            and all(old.xyz is new.xyz for old, new in pairs)
            and sum(np.count_nonzero(old.appearance != new.appearance) for old, new in pairs) <= 3
        )
        revision = previous.revision if is_similar else previous.revision + 1
        render_data = replace(render_data, revision=revision)
        self._previous_result = render_data, display
        return render_data

    def _run_cached_step(self, name: str, inputs: Any, compute: Callable[[], Value]) -> Value:
        """Return the result of `compute`, cached under `name` for as long as `inputs` is equal."""
        if name not in self._step_cache or self._step_cache[name][0] != inputs:
            self._step_cache[name] = inputs, compute()
        return self._step_cache[name][1]


def _get_snapshot_key(clouds: Sequence[PointCloud], snapshot: Snapshot) -> object:
    """Return a cache key that is equal for snapshots that differ only outside `clouds`."""
    scan_ids = {cloud.id for cloud in clouds}
    scans = [(scan, snapshot.labels[scan.id]) for scan in snapshot.scans if scan.id in scan_ids]
    pins = [snapshot.get_pin(cloud.id) for cloud in clouds]
    return snapshot.scheme, snapshot.calibration, snapshot.locked_class_ids, scans, pins


def _build_depth_buffer(layers: Sequence[Layer], camera: Camera) -> DepthBuffer:
    """Build the depth buffer, and load the picking kernel so that the GUI thread need not."""
    depth_buffer = DepthBuffer(layers, camera)
    pick_point(layers[:1], camera, (0, 0))
    return depth_buffer


def _compose_layers(
    samples: Sequence[LodSample],
    colours: BaseColours,
    attributes: Sequence[PointAttributes],
    display: DisplaySettings,
    noise: Mapping[int, NoisePoints | None],
) -> RenderData:
    """Blend the overlay into the base colours, drop hidden points, and build the legends."""
    overlay, scheme = OVERLAYS[display.overlay], attributes[0].snapshot.scheme
    table, layers, counts = overlay.build_colour_table(scheme), [], []
    for sample, rgb, sample_attributes in zip(samples, colours.rgb, attributes):
        if display.overlay_shown and overlay.is_available(sample_attributes):
            rows = overlay.compute_rows(sample_attributes, display).astype(np.uint16, copy=False)
            if noise_points := noise.get(sample.cloud.id):
                rows = rows * ~noise_points.compute_mask(
                    sample.cloud.header, scheme, sample.point_indices, sample_attributes.labelling
                )
            counts.append(np.bincount(rows, minlength=len(table)))
            rgb = _blend_overlay(rgb, table, rows, display.opacity, overlay.dims_other_points)
        if display.highlight:
            rgb = display.highlight.tint_colours(sample.cloud.id, sample.point_indices, rgb)
        arrays = [sample.point_indices, sample.xyz, sample.spacing, rgb]
        tier_ends = sample.tier_ends
        if display.hides_points:
            is_visible = display.compute_visibility(
                sample_attributes, sample.xyz, sample.cloud.origin
            )
            visible_indices = np.flatnonzero(is_visible)
            arrays = [array.take(visible_indices, axis=0) for array in arrays]
            tier_ends = np.searchsorted(visible_indices, tier_ends)
        point_indices, xyz, spacing, rgb = arrays
        appearance = _pack_colours_and_sizes(rgb, spacing)
        layers.append(Layer(sample.cloud, point_indices, xyz, spacing, appearance, tier_ends))
    legends = [colours.legend]
    if display.overlay_shown:
        legends.insert(0, overlay.build_legend(scheme, np.sum(counts, axis=0) if counts else None))
    return RenderData(tuple(layers), tuple(filter(None, legends)))


@compiled
def _pack_colours_and_sizes(rgb: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Pack (N, 3) `rgb` and the logarithm of (N,) `spacing` into an (N, 4) uint8 array."""
    packed = np.empty((len(rgb), 4), np.uint8)
    previous_spacing, size = -1.0, 0
    for i in range(len(rgb)):
        if spacing[i] != previous_spacing:  # it changes only from cell to cell
            previous_spacing = spacing[i]
            size = min(int(SIZE_STEPS * np.log2(previous_spacing / MIN_SPACING) + 0.5), 255)
        packed[i, 0], packed[i, 1], packed[i, 2] = rgb[i, 0], rgb[i, 1], rgb[i, 2]
        packed[i, 3] = size
    return packed


@compiled(boundscheck=True)
def _blend_overlay(
    rgb: np.ndarray, table: np.ndarray, rows: np.ndarray, opacity: float, dims_other_points: bool
) -> np.ndarray:
    """Blend `table[rows]` over (N, 3) `rgb`. Points in row 0 keep their colour, or are dimmed.

    The base hue fades faster with `opacity` than the base brightness, so that classes keep
    their own colours.
    """
    blended = rgb.copy()
    base_weight = (1 - opacity) ** 2
    for i, row in enumerate(rows):
        brightness = 0.3 * rgb[i, 0] + 0.6 * rgb[i, 1] + 0.1 * rgb[i, 2]
        shade = 1 + min(1.8 * (1 - opacity), 0.8) * (brightness / 255 - 0.65)
        for channel in range(3):
            if row:
                value = (
                    base_weight * rgb[i, channel] + (1 - base_weight) * shade * table[row, channel]
                )
                blended[i, channel] = min(value, 255)
            elif dims_other_points:
                blended[i, channel] = 28 + 0.25 * brightness
    return blended
