"""The vertical section, which shows the profile of a wall."""

from dataclasses import dataclass

import numpy as np

from mpg_annotator.model.pointcloud.oriented_box import OrientedBox


@dataclass(frozen=True, eq=False)
class Section:
    """A thin, upright slice of the scans."""

    position: np.ndarray  # the world position at which it was first cut
    normal: np.ndarray  # horizontal, along the wall
    thickness: float  # metres
    offset: float = 0.0  # metres from `position` along `normal`

    @property
    def clip_box(self) -> OrientedBox:
        depths = (self.offset - self.thickness / 2, self.offset + self.thickness / 2)
        return OrientedBox.from_plane(self.position, self.normal, depths)
