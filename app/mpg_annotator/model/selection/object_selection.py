"""The selection of an object from clicks on the view. Its slow methods run off the GUI thread."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from mpg.selection.prompts import Prompt
from mpg.selection.segmenter_process import SegmenterProcess
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.pointcloud.wall_outlines import WallOutlines
from mpg_annotator.model.rendering.picking import Layer
from mpg_annotator.model.selection.point_selection import SelectedPoints, SelectionContext
from mpg_annotator.model.view.camera import NEAR_PLANE_FRACTION, Camera, Pixel

if TYPE_CHECKING:  # These would delay the window's start, so methods import what they need.
    from mpg.geometry.walls import Wall
    from mpg.imaging.cameras import Camera as ImageCamera
    from mpg.selection.candidates import Candidate
    from mpg.selection.regions import Region
    from mpg.selection.view_image import ViewImage


@dataclass(frozen=True)
class Click:
    """A click that adds to the object, or excludes from it."""

    pixel: Pixel
    is_included: bool = True


@dataclass(eq=False)
class SelectionView:
    """The points that one camera shows. Its image is in the local metres of the first layer."""

    camera: Camera
    layers: Sequence[Layer]
    wall_outlines: Sequence[WallOutlines | None]  # of each layer
    segmenter: SegmenterProcess | None
    _image: "ViewImage | None" = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def origin(self) -> np.ndarray:
        return self.layers[0].cloud.origin

    def render_image(self) -> "ViewImage":
        """Return the image of the view without any overlay, rendering it on the first call."""
        from mpg.selection.view_image import compute_scan_colours, render_view

        with self._lock:
            if self._image is None:
                layers = self.layers
                xyz = [layer.xyz + np.float32(layer.cloud.origin - self.origin) for layer in layers]
                colours = [
                    compute_scan_colours(layer.cloud.scan, layer.point_indices) for layer in layers
                ]
                spacings = [layer.spacing for layer in layers]
                points = np.concatenate(xyz), np.concatenate(colours), np.concatenate(spacings)
                camera = _convert_camera(self.camera, self.origin)
                self._image = render_view(camera, *points, self._list_walls())
            return self._image

    def list_candidates(self, clicks: Sequence[Click]) -> "list[Candidate]":
        """Return the objects that `clicks` may mean: by SAM if the image is encoded already."""
        from mpg.selection.candidates import list_candidates

        image = self.render_image()
        prompts = [Prompt(self.to_image_pixel(click.pixel), click.is_included) for click in clicks]
        shape = image.depths.shape
        masks = self.segmenter and self.segmenter.predict_masks(image.colours, prompts, shape)
        return list_candidates(image, prompts, masks or [], self._list_walls())

    def _list_walls(self) -> "list[Wall]":
        """Return the walls of all the layers."""
        return [
            wall
            for layer, outlines in zip(self.layers, self.wall_outlines)
            for wall in list_walls(layer.cloud, outlines, self.origin)
        ]

    @property
    def image_rectangle(self) -> tuple[float, float, float, float]:
        """The left, top, width and height of the rendered image, in the viewer's pixels."""
        assert self._image is not None
        camera = self._image.camera
        scale = _convert_camera(self.camera, self.origin).scale / camera.scale
        height, width = (count * scale for count in camera.pixel_shape)
        return (self.camera.width - width) / 2, (self.camera.height - height) / 2, width, height

    def to_image_pixel(self, pixel: Pixel) -> tuple[float, float]:
        """Return the row and column, in the rendered image, of the viewer's `pixel`."""
        assert self._image is not None
        left, top, width, height = self.image_rectangle
        fractions = np.clip([(pixel[1] - top) / height, (pixel[0] - left) / width], 0, 1 - 1e-6)
        row, column = (fractions * self._image.camera.pixel_shape).tolist()
        return row, column


@dataclass(frozen=True, eq=False)
class ObjectSelection:
    """Some clicks on a view, and the choice among the objects that they may mean."""

    view: SelectionView
    clicks: tuple[Click, ...]
    step_count: int = 0  # how often the user has asked for the next candidate
    candidates: "Sequence[Candidate] | None" = None  # None until `compute_candidates`

    @property
    def candidate_index(self) -> int:
        return self.step_count % len(self.candidates or [None])

    @property
    def candidate(self) -> "Candidate | None":
        """The chosen candidate, or None if there are none yet."""
        return self.candidates[self.candidate_index] if self.candidates else None

    def compute_candidates(self) -> Self:
        """Return the selection with its candidates, which takes a fraction of a second."""
        if self.candidates is not None:
            return self
        return replace(self, candidates=self.view.list_candidates(self.clicks))

    def covers_pixel(self, pixel: Pixel) -> bool:
        """Return whether the viewer's `pixel` shows the chosen candidate."""
        if not self.candidate:
            return False
        return bool(self.candidate.mask[Prompt(self.view.to_image_pixel(pixel)).pixel_index])

    def select_points(self, context: SelectionContext) -> SelectedPoints:
        """Yield each cloud with chunks of the chosen candidate's points, at full resolution."""
        if not (candidate := self.candidate):
            return
        if context.select_occluded:
            camera = self.view.camera
            rows = [self.view.to_image_pixel((0, y + 0.5))[0] for y in range(camera.height)]
            columns = [self.view.to_image_pixel((x + 0.5, 0))[1] for x in range(camera.width)]
            mask = candidate.mask[np.ix_(np.array(rows, np.intp), np.array(columns, np.intp))]
            yield from context.select_by_mask(mask)
            return
        for cloud in context.request.clouds:
            for point_indices in iter_points_in_region(cloud, candidate.region, self.view.origin):
                yield cloud, point_indices


def list_walls(
    cloud: PointCloud, outlines: WallOutlines | None, origin: np.ndarray
) -> "list[Wall]":
    """Return the cloud's walls in metres from `origin`: the main one, if `outlines` has none."""
    from mpg.geometry.walls import Wall

    if outlines and len(outlines.centres):
        centres, normals, sizes = outlines.centres + cloud.origin, outlines.normals, outlines.sizes
    else:
        size = 2 * np.linalg.norm(np.ptp(cloud.scan.core_bounds, axis=0))
        centres, normals = cloud.main_wall.position[None], cloud.main_wall.normal[None]
        sizes = np.full((1, 2), size)
    return [
        Wall((x, y), (normal[0], normal[1]), width, z - height / 2, z + height / 2, width * height)
        for (x, y, z), normal, (width, height) in zip(centres - origin, normals, sizes)
    ]


def iter_points_in_region(
    cloud: PointCloud, region: "Region", origin: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield chunks of the indices of the cloud's points in a `region` measured from `origin`."""
    offset = np.float32(cloud.origin - origin)
    cell_mask = cloud.find_cells_in([OrientedBox(origin, np.eye(3), *region.bounds)])
    for point_indices in cloud.iter_point_chunks(cell_mask):
        yield point_indices[region.contains_points(cloud.get_local_xyz(point_indices) + offset)]


def _convert_camera(camera: Camera, origin: np.ndarray) -> "ImageCamera":
    """Return the renderer's equivalent of the viewer's `camera`, in metres from `origin`."""
    from mpg.imaging.cameras import TOKEN_PIXELS
    from mpg.imaging.cameras import Camera as ImageCamera

    token_shape = math.ceil(camera.height / TOKEN_PIXELS), math.ceil(camera.width / TOKEN_PIXELS)
    scale, near = 1 / camera.metres_per_pixel, -math.inf
    if not camera.orthographic:
        scale, near = scale * camera.distance, NEAR_PLANE_FRACTION * camera.distance
    position = camera.eye - origin
    return ImageCamera(
        position, camera.forward, token_shape, scale, near, math.inf, not camera.orthographic
    )
