"""The detected walls of the displayed scans, which give the side that they are viewed from."""

import numpy as np

from mpg.progress import Event
from mpg.project import ScanEntry
from mpg.scans import ReadOptions
from mpg.scans.plane_detection import Wall
from mpg.workflows.events import ScanPrepared
from mpg_annotator.model.controllers.cloud_data import CloudDataLoader
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.pointcloud.point_cloud import PointCloud
from mpg_annotator.model.pointcloud.wall_outlines import WallOutlines, load_wall_outlines
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.session import Session

MAX_MAIN_WALL_DISTANCE = 1.0  # metres from its plane, as its extent is not known


class WallController(CloudDataLoader[WallOutlines]):
    """Loads each displayed scan's walls in the background, once the workers have prepared it."""

    def __init__(self, session: Session, open_scans: OpenScans) -> None:
        super().__init__(session, open_scans, "Finding the walls", load_wall_outlines)
        self._prepared: set[tuple[int, ReadOptions]] = set()  # scan ids, with how they were read
        session.event_received.connect(self._handle_event)

    def get_outlines(self, cloud: PointCloud) -> WallOutlines | None:
        """Return the detected walls of `cloud`, or None until they are loaded."""
        return self.get_data(cloud)

    def find_nearest_wall(self, hit: Hit) -> Wall | None:
        """Return the plane of the wall that `hit` belongs to, or None if no wall is near.

        Its normal points to the scanned side. Until the walls are loaded, only the main one counts.
        """
        if outlines := self.get_outlines(hit.cloud):
            return outlines.find_nearest_wall(hit.position, hit.cloud.origin)
        wall = hit.cloud.main_wall
        distance = np.abs((hit.position - wall.position) @ wall.normal)
        return wall if distance < MAX_MAIN_WALL_DISTANCE else None

    def _is_ready(self, entry: ScanEntry) -> bool:
        """Return whether the scan's working set exists, so that loading need not build it."""
        return (entry.id, entry.orientation) in self._prepared or super()._is_ready(entry)

    def _handle_event(self, event: Event) -> None:
        """Load the walls of a scan that has just been prepared."""
        if isinstance(event, ScanPrepared) and (
            entry := self._session.project.scans.get(event.scan_id)
        ):
            self._prepared.add((entry.id, entry.orientation))
            self._load_missing_data()
