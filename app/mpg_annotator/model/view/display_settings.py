"""The display settings, and the point attributes by which they colour and filter points."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpg.project import Evidence, Labelling, Result, Snapshot
from mpg.scans.plane_detection import Wall
from mpg.workflows.requests import PLF_ENTROPY_LIMIT, PPF_THRESHOLD
from mpg_annotator.model.pointcloud.oriented_box import OrientedBox
from mpg_annotator.model.view.highlight import Highlight
from mpg_annotator.model.view.section import Section


@dataclass(frozen=True)
class DisplaySettings:
    """The immutable settings for colouring, sizing, clipping and filtering the displayed points."""

    colour_mode: str = "Colour"  # a key of `COLOUR_MODES`, or else a field of the file
    overlay: str = "Classes"
    overlay_shown: bool = True
    opacity: float = 0.6
    point_size: float = 1.0  # 1 just closes the gaps between points
    eye_dome: bool = True
    markers_shown: bool = True
    ppf_threshold: float = PPF_THRESHOLD
    plf_entropy_limit: float = PLF_ENTROPY_LIMIT
    hidden_classes: frozenset[int] = frozenset()
    hide_confident: bool = False
    confidence_threshold: float = 0.9
    wall: Wall | None = None  # the one that was last faced
    slab_shown: bool = False
    slab: tuple[float, float] = (-4.0, 2.0)  # metres along that wall's normal
    section: Section | None = None  # While there is one, it replaces the slab.
    box: OrientedBox | None = None
    ceiling: float | None = None  # the height above which nothing is shown
    cutaway: OrientedBox | None = None  # Points inside it are hidden, to uncover a reviewed point.
    highlight: Highlight | None = None

    @cached_property
    def clip_boxes(self) -> list[OrientedBox]:
        """The boxes whose intersection is displayed."""
        boxes = [self.box] if self.box else []
        if self.section:
            boxes.append(self.section.clip_box)
        elif self.wall and self.slab_shown:
            boxes.append(OrientedBox.from_plane(self.wall.position, self.wall.normal, self.slab))
        if self.ceiling is not None:
            boxes.append(OrientedBox.from_max_height(self.ceiling))
        return boxes

    @property
    def hides_by_label(self) -> bool:
        return bool(self.hidden_classes) or self.hide_confident

    @property
    def hides_points(self) -> bool:
        return bool(self.clip_boxes or self.cutaway) or self.hides_by_label

    def hide_labels(self) -> "DisplaySettings":
        """Return the settings without any overlay or filter that would reveal the labelling."""
        return replace(
            self,
            overlay_shown=False,
            hidden_classes=frozenset(),
            hide_confident=False,
            highlight=None,
        )

    def compute_visibility(
        self, attributes: "PointAttributes", xyz: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        """Return the (N,) mask of points that are neither clipped nor filtered out.

        `xyz` is (N, 3), measured from `origin`. The tools edit only the points in this mask.
        """
        is_visible = np.ones(len(xyz), bool)
        for box in self.clip_boxes:
            is_visible &= box.contains_points(xyz, origin)
        if self.cutaway:
            is_visible &= ~self.cutaway.contains_points(xyz, origin)
        if self.hidden_classes:
            is_visible &= ~np.isin(
                attributes.labelling.class_id, list(self.hidden_classes), kind="table"
            )
        if self.hide_confident:
            is_visible &= attributes.labelling.confidence < self.confidence_threshold
        return is_visible


@dataclass(frozen=True, eq=False)
class PointAttributes:
    """The labelling and evidence of some points of one scan, each loaded on first use."""

    snapshot: Snapshot
    scan_id: int
    point_indices: np.ndarray

    @cached_property
    def labelling(self) -> Labelling:
        labeller = self.snapshot.create_labeller(self.snapshot.get_scan(self.scan_id))
        return labeller(self.point_indices)

    @cached_property
    def _evidence(self) -> Result[Evidence] | None:
        return self.snapshot.paths.load_evidence(self.snapshot.get_scan(self.scan_id))

    @property
    def has_evidence(self) -> bool:
        return self._evidence is not None

    def get_evidence(self, name: str) -> np.ndarray:
        """Return the points' values of the `Evidence` field `name`, with current class ids."""
        assert self._evidence is not None
        values = self._evidence.look_up(self.point_indices, name)
        return self.snapshot.scheme.resolve_ids(values) if name.endswith("_class") else values
