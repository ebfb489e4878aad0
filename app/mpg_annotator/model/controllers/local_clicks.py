"""Clicks in Finish mode, whose regions are selected off the GUI thread."""

import numpy as np

from mpg.project import Origin, Stroke
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.display_settings import DisplaySettings, PointAttributes


def build_click_strokes(
    session: Session, display: DisplaySettings, hit: Hit, class_id: int
) -> list[Stroke]:
    """Return the click on `hit`, after a stroke of its visible region if the scan is pinned.

    A scan that is not prepared gets no region, as this process must not build a working set.
    """
    snapshot, cloud = session.snapshot, hit.cloud
    click = Stroke(cloud.id, np.array([hit.point_index]), class_id, Origin.CLICK)
    if not (snapshot.get_pin(cloud.id) and session.is_scan_prepared(cloud.id)):
        return [click]

    from mpg.workflows.finishing.regions import select_region  # slow to import

    points = select_region(snapshot, cloud.id, hit.point_index, class_id)
    attributes = PointAttributes(snapshot, cloud.id, points)
    is_visible = display.compute_visibility(attributes, cloud.get_local_xyz(points), cloud.origin)
    region = points[is_visible & (points != hit.point_index)]
    return [Stroke(cloud.id, region, class_id, Origin.STROKE), click]
