"""The views in which the annotator of gestures.py works, through the window's selection code."""

import copy
import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np
from selection import VIEW_SIZE

from mpg.imaging.weights import SAM2, fetch_weights
from mpg.project import Project
from mpg.selection.prompts import Prompts, ScoredMask
from mpg.selection.segmenter import Segmenter
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.pointcloud.wall_outlines import WallOutlines
from mpg_annotator.model.rendering.render_data import RenderDataBuilder, RenderRequest
from mpg_annotator.model.selection.object_selection import SelectionView
from mpg_annotator.model.selection.point_selection import ANY_POINTS, SelectionContext
from mpg_annotator.model.view.camera import Camera
from mpg_annotator.model.view.display_settings import DisplaySettings

VIEW_SPAN = 18.0  # metres from the top of a view to its bottom
MAX_VIEW_STEP = 0.85  # of a view's size, so that neighbouring views overlap
CELL_PIXELS = 5  # the resolution at which a rectangle is aimed
EDGE_ERROR_PIXELS = 3.0  # the standard deviation of each edge of a dragged rectangle


class EncodedImage:
    """Stands in for `SegmenterProcess`, and keeps one image's encoding for every later visit."""

    def __init__(self, segmenter: Segmenter) -> None:
        self._segmenter, self._is_encoded = copy.copy(segmenter), False  # shares the weights

    def predict_masks(
        self, colours: np.ndarray, prompts: Prompts, shape: tuple[int, int]
    ) -> list[ScoredMask]:
        """Return the masks of `prompts`. `colours` must be the same image in every call."""
        if not self._is_encoded:
            self._segmenter.encode_image(colours)
            self._is_encoded = True
        return self._segmenter.predict_masks(prompts, shape)


class View:
    """One camera position, with the (N, 2) column and row of each point of its cloud."""

    def __init__(
        self, request: RenderRequest, outlines: WallOutlines, segmenter: Segmenter
    ) -> None:
        (cloud,), camera = request.clouds, request.camera
        layers = RenderDataBuilder().build_render_data(request)[0].layers
        self._context = SelectionContext(request, layers, False, ANY_POINTS)
        self.selection_view = SelectionView(camera, layers, [outlines], EncodedImage(segmenter))
        self.pixels = camera.project_points(cloud.get_positions(slice(None)))[:, :2]

    @cached_property
    def visible_points(self) -> np.ndarray:
        """The indices of the points that are on screen and not occluded."""
        chunks = self._context.select_by_mask(np.ones(VIEW_SIZE[::-1], bool))
        return np.concatenate([point_indices for _, point_indices in chunks])

    def create_context(self, project: Project) -> SelectionContext:
        """Return the context of a selection in the project's current labelling."""
        request = replace(self._context.request, snapshot=project.snapshot())
        return replace(self._context, request=request)

    def aim_rectangle(self, point: int, gains: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the top, bottom, left and right pixel of a rectangle, and its sum of `gains`.

        It is the rectangle around the visible `point` with the highest sum of the (N,) `gains`.
        """
        width, height = np.floor_divide(VIEW_SIZE, CELL_PIXELS) + 1
        columns, rows = (self.pixels[self.visible_points] // CELL_PIXELS).astype(int).T
        cells = np.bincount(rows * width + columns, gains[self.visible_points], height * width)
        sums = np.pad(cells.reshape(height, width).cumsum(0).cumsum(1), (1, 0)).astype(np.float32)
        column, row = (self.pixels[point] // CELL_PIXELS).astype(int)
        # Edges are ordered from `point` outwards, so that a tie gives the smaller rectangle.
        bands = sums[None, row + 1 :] - sums[row::-1, None]
        lefts, rights = bands[..., column::-1], bands[..., column + 1 :]
        totals = rights.max(axis=2) - lefts.min(axis=2)
        up, down = band = np.unravel_index(totals.argmax(), totals.shape)
        left, right = column - lefts[band].argmin(), column + 1 + rights[band].argmax()
        return CELL_PIXELS * np.array([row - up, row + 1 + down, left, right]), float(totals[band])


def drag_rectangle(edges: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (height, width) mask of a drag that is aimed at `edges`, and misses each a bit."""
    top, bottom, left, right = rng.normal(edges, EDGE_ERROR_PIXELS).round().astype(int).clip(0)
    mask = np.zeros(VIEW_SIZE[::-1], bool)
    mask[top:bottom, left:right] = True
    return mask


def create_views(project: Project, cloud: PointCloud, outlines: WallOutlines) -> list[View]:
    """Return a grid of orthographic views that face the largest wall and cover `cloud`."""
    camera = Camera(span=VIEW_SPAN, orthographic=True, width=VIEW_SIZE[0], height=VIEW_SIZE[1])
    camera = camera.face_normal(outlines.normals[0]).with_target(outlines.centres[0] + cloud.origin)
    pixels = camera.project_points(cloud.outline_positions)[:, :2]
    centres = []
    for first, last, size in zip(pixels.min(axis=0), pixels.max(axis=0), VIEW_SIZE):
        step_count = int(np.ceil(max(last - first - size, 0) / (MAX_VIEW_STEP * size)))
        centres.append(np.linspace(first + size / 2, last - size / 2, step_count + 1))
    cameras = [camera.with_target(camera.unproject_pixel(c)) for c in itertools.product(*centres)]
    request = RenderRequest((cloud,), camera, DisplaySettings(), project.snapshot(), 1_000_000, {})
    segmenter = Segmenter(fetch_weights(model=SAM2))
    return [View(replace(request, camera=camera), outlines, segmenter) for camera in cameras]
