"""Edits: the steps of undo and redo, each stored as one database row."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from sqlite3 import Row
from typing import Any, Self

import numpy as np

from mpg.project.changes import ChangeKind
from mpg.project.classes import MAX_CLASS_ID, Scheme
from mpg.project.labels import Origin, Stroke


@dataclass(frozen=True, eq=False)
class Edit:
    """One undo step, which holds strokes on any scans, a new scheme, or both."""

    title: str
    strokes: tuple[Stroke, ...] = ()
    scheme: Scheme | None = None
    id: int = 0
    time: float = 0.0  # seconds since the epoch
    # By setting name: the values before and after the edit. None means that it is not set.
    settings: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    finished_scan_ids: tuple[int, ...] = ()  # the scans that it marks as done
    overwrites_clicks: bool = False  # whether it erases or paints over clicks or imported labels

    @property
    def change_kinds(self) -> ChangeKind:
        """What applying or reverting the edit changes. Any edit makes a new label revision."""
        kinds = ChangeKind.LABELS
        if self.scheme is not None:
            kinds |= ChangeKind.CLASSES
        if self.settings:
            kinds |= ChangeKind.SETTINGS
        if self.finished_scan_ids:
            kinds |= ChangeKind.SCANS
        return kinds

    @cached_property
    def is_single_click(self) -> bool:
        """Whether the edit has exactly one click, as in the window, unlike an imported file."""
        clicks = (stroke for stroke in self.strokes if stroke.origin == Origin.CLICK)
        return sum(len(stroke.point_indices) for stroke in clicks) == 1

    @property
    def point_count(self) -> int:
        """The total size of the strokes."""
        return sum(len(stroke.point_indices) for stroke in self.strokes)

    def group_strokes_by_scan(self) -> dict[int, list[Stroke]]:
        """Return the strokes by scan id, in their original order."""
        strokes: dict[int, list[Stroke]] = {}
        for stroke in self.strokes:
            strokes.setdefault(stroke.scan_id, []).append(stroke)
        return strokes

    def encode(self) -> tuple[str, bytes]:
        """Return the change as JSON, and the strokes' point indices as compressed deltas."""
        change: dict[str, Any] = {
            "strokes": [
                [stroke.scan_id, stroke.class_id, stroke.origin, len(stroke.point_indices)]
                for stroke in self.strokes
            ],
            "scheme": None if self.scheme is None else self.scheme.to_json(),
        }
        if self.settings:
            change["settings"] = self.settings
        if self.finished_scan_ids:
            change["finished"] = self.finished_scan_ids
        if self.overwrites_clicks:
            change["overwrites_clicks"] = True
        deltas = (
            np.diff(stroke.point_indices, prepend=np.uint32(0)).astype("<u4").data
            for stroke in self.strokes
        )
        return json.dumps(change, default=int), zlib.compress(b"".join(deltas), level=1)

    @classmethod
    def decode(cls, row: Row, scan_sizes: Mapping[int, int]) -> Self:
        """Parse a row of the `gestures` table. Raises `ValueError` if it is malformed.

        Project files are untrusted, so no stroke is decompressed beyond its scan's point count,
        which `scan_sizes` gives by scan id.
        """
        change, compressed = json.loads(row["change"]), row["points"]
        decompressor = zlib.decompressobj()
        strokes = []
        for scan_id, class_id, origin, point_count in change["strokes"]:
            scan_size = scan_sizes[scan_id]
            if not (0 <= point_count <= scan_size and class_id in range(MAX_CLASS_ID + 1)):
                raise ValueError(f"edit {row['id']} has an out-of-range point count or class id")
            deltas = b""
            if point_count:  # zlib takes 0 for no limit
                deltas = decompressor.decompress(compressed, 4 * point_count)
                compressed = decompressor.unconsumed_tail
            point_indices = np.frombuffer(deltas, "<u4").cumsum(dtype=np.uint32)
            stroke = Stroke(scan_id, point_indices, class_id, Origin(origin))
            is_complete = len(stroke.point_indices) == point_count
            if not is_complete or (point_count and stroke.point_indices[-1] >= scan_size):
                raise ValueError(f"edit {row['id']} has missing or out-of-range point indices")
            strokes.append(stroke)
        # Reaching the end of the stream verifies its checksum.
        if decompressor.decompress(compressed, 1) or not decompressor.eof:
            raise ValueError(f"edit {row['id']} has damaged point indices")
        scheme = None if change["scheme"] is None else Scheme.from_json(change["scheme"])
        settings = {name: (old, new) for name, (old, new) in change.get("settings", {}).items()}
        title, time = os.fsdecode(row["title"]), float(row["time"])
        finished_ids = tuple(change.get("finished", ()))
        if not set(finished_ids) <= scan_sizes.keys():
            raise ValueError(f"edit {row['id']} finishes an unknown scan")
        overwrites_clicks = change.get("overwrites_clicks") is True
        return cls(
            title,
            tuple(strokes),
            scheme,
            row["id"],
            time,
            settings,
            finished_ids,
            overwrites_clicks,
        )
