"""The connected points that share the class of a clicked point, for the part tool."""

from functools import partial

import numpy as np

from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.selection.point_selection import SelectedPoints, SelectionContext

INITIAL_RADIUS = 3.0  # metres
GROWTH_FACTOR = 4
CELL_SPACINGS = 1.5


def select_component(context: SelectionContext, seed: Hit) -> SelectedPoints:
    """Yield the visible points that are connected to `seed` through points of its class.

    The search box grows until it holds the component, so a small one is quick in any scan.
    """
    from mpg.geometry.components import find_components  # slow to import
    from mpg.workflows.clean_up import get_cell_size

    cloud, snapshot = seed.cloud, context.request.snapshot
    seed_point = np.array([seed.point_index], np.uint32)
    seed_xyz = cloud.get_local_xyz(seed_point)
    class_id = context.compute_visibility(cloud, seed_point)[1].class_id[0]
    local_size = CELL_SPACINGS * cloud.get_spacing_at(seed.position)
    cell_size = max(get_cell_size(snapshot, cloud.entry), local_size)

    def get_membership(points: np.ndarray) -> np.ndarray:
        """Return 1 for each of `points` that is visible and has the seed's class, or else 0."""
        is_visible, labelling = context.compute_visibility(cloud, points)
        return (is_visible & (labelling.class_id == class_id)).astype(np.uint16)

    radius = INITIAL_RADIUS
    while True:
        cell_mask = cloud.find_cells_in([OrientedBox.from_centre(seed.position, radius)])
        iter_chunks = partial(cloud.iter_point_chunks, cell_mask)
        components = find_components(cloud.scan, get_membership, cell_size, iter_chunks())
        (component,) = components.look_up(seed_xyz, get_membership(seed_point))
        centres = components.grid.compute_centres(
            components.keys[components.component_of_row == component]
        )
        if np.abs(centres - seed_xyz).max(initial=0) < radius - 2 * cell_size or cell_mask.all():
            break
        radius *= GROWTH_FACTOR
    is_selected = np.arange(len(components.areas)) == component
    for points, _ in components.iter_points(cloud.scan, get_membership, is_selected, iter_chunks()):
        yield cloud, points
