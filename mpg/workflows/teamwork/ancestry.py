"""What two projects have exchanged so far, which is the base of a three-way merge.

They share the edits from before one was copied. Each merge also stores a `MergeRecord` in its undo
step, so that the next merge knows which of the other project's edits are no longer new.
"""

import hashlib
import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mpg.project import Edit, ProjectPaths, ScanEntry, Scheme, Snapshot, Stroke
from mpg.project.labels import Labels

MERGE_RECORD_KEY = "last_merge"  # a setting; the undo stack holds its earlier values
EditKey = tuple[float, str]  # the time and title, which identify an edit in every copy
ScanEdits = list[tuple[Edit, list[Stroke]]]  # edits, each with its strokes on one scan


@dataclass(frozen=True)
class MergeRecord:
    """Lists what one merge has read. Scan ids are those of the project that stores it."""

    edit_keys: dict[int, list[EditKey]] = field(default_factory=dict)  # by scan id
    class_ids: dict[int, int] = field(default_factory=dict)  # by the other project's class id
    done_states: dict[int, str] = field(default_factory=dict)  # `get_done_state` by scan id

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"edits": self.edit_keys, "classes": self.class_ids, "done": self.done_states}

    @classmethod
    def from_edit(cls, edit: Edit) -> Self | None:
        """Return the record that `edit` stores, or None if it is absent or malformed."""
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            _, stored = edit.settings[MERGE_RECORD_KEY]
            return cls(
                {
                    int(scan_id): [(float(time), str(title)) for time, title in keys]
                    for scan_id, keys in stored["edits"].items()
                },
                {int(theirs): int(ours) for theirs, ours in stored["classes"].items()},
                {int(scan_id): str(state) for scan_id, state in stored["done"].items()},
            )
        return None

    def collect_edit_keys(self) -> set[EditKey]:
        """Return the keys of the merged edits of all scans."""
        return set().union(*self.edit_keys.values())


def get_edit_key(edit: Edit) -> EditKey:
    """Return what identifies `edit` in every copy of its project."""
    return edit.time, edit.title


def get_done_state(snapshot: Snapshot, entry: ScanEntry) -> str:
    """Return the name of the prediction that a scan shows, or "" if it has none."""
    pin = snapshot.get_pin(entry.id)
    return pin.result_name if pin else entry.prediction_name or ""


def get_packing_key(paths: ProjectPaths) -> str:
    """Return the setting in which a packed copy of this project lists its done scans' states.

    The name differs between projects, because a colleague may return their work packed too.
    """
    location = os.fsencode(f"{platform.node()}:{paths.root}")
    return f"done_when_packed:{hashlib.sha256(location).hexdigest()[:16]}"


class Ancestry:
    """Divides the edits of two projects into shared, merged and new ones."""

    def __init__(self, our_edits: Sequence[Edit], their_edits: Sequence[Edit]) -> None:
        our_keys, their_keys = (set(map(get_edit_key, edits)) for edits in (our_edits, their_edits))
        self._common_keys = our_keys & their_keys
        self._our_edits, self._their_edits = map(_group_by_scan, (our_edits, their_edits))
        last_common_id = max(
            (e.scheme.last_id for e in our_edits if e.scheme and get_edit_key(e) in their_keys),
            default=0,
        )
        # By their class id: the id that the class had here when it was inherited or merged.
        self.class_ids = {class_id: class_id for class_id in range(1, last_common_id + 1)}
        self.done_states: set[tuple[int, str]] = set()  # with our scan id; merged earlier
        self._merge_ids: dict[tuple[int, EditKey], int] = {}  # by our scan id and their edit
        # The edits of either project whose labels the other has too.
        self._shared_keys = set(self._common_keys)
        for edit in our_edits:
            if record := MergeRecord.from_edit(edit):
                self.done_states.update(record.done_states.items())
                for scan_id, keys in record.edit_keys.items():
                    self._merge_ids |= {(scan_id, key): edit.id for key in keys}
                if their_keys & record.collect_edit_keys():
                    self.class_ids |= record.class_ids
                    self._shared_keys.add(get_edit_key(edit))
        for edit in their_edits:
            record = MergeRecord.from_edit(edit)
            if record and our_keys >= record.collect_edit_keys():  # They have merged our work.
                self._shared_keys |= {get_edit_key(edit), *record.collect_edit_keys()}

    def list_new_edits(self, our_scan_id: int | None, their_scan_id: int) -> list[Edit]:
        """Return their edits of a scan that this project has neither inherited nor merged."""
        return [
            edit
            for edit, _ in self._their_edits[their_scan_id]
            if (key := get_edit_key(edit)) not in self._shared_keys
            and (our_scan_id, key) not in self._merge_ids
        ]

    def has_own_edits(self, our_scan_id: int) -> bool:
        """Return whether this project has edits of a scan that the other lacks."""
        edits = self._our_edits[our_scan_id]
        return any(get_edit_key(edit) not in self._shared_keys for edit, _ in edits)

    def compute_base(
        self,
        our_scan_id: int,
        their_scan_id: int,
        their_labels: Labels,
        scheme: Scheme,
        our_id_of_class: np.ndarray,
    ) -> Labels:
        """Return the labels from which both sides' changes of a scan count, in our `scheme`.

        A merged edit counts, except where the merge did not take its label and neither side has
        changed the point since. So a conflict that kept our label can still be decided otherwise.
        """
        shared_strokes, strokes, merged_strokes = [], [], []
        for edit, their_strokes in self._their_edits[their_scan_id]:
            key = get_edit_key(edit)
            merge_id = self._merge_ids.get((our_scan_id, key))
            for stroke in their_strokes if merge_id or key in self._shared_keys else ():
                class_id = int(our_id_of_class[stroke.class_id])
                if key in self._common_keys:  # Its class may have been merged or deleted there.
                    class_id = int(scheme.resolve_ids(np.array(stroke.class_id))) or class_id
                strokes.append(replace(stroke, class_id=class_id))
                merged_strokes.append((merge_id or 0, stroke))
                if not merge_id:
                    shared_strokes.append(strokes[-1])
        base = Labels.from_strokes(strokes, scheme)
        if len(shared_strokes) == len(strokes):
            return base
        points = base.point_indices
        our_strokes = (
            (edit.id, stroke) for edit, group in self._our_edits[our_scan_id] for stroke in group
        )
        is_undecided = _find_last_ids(points, our_strokes) < _find_last_ids(points, merged_strokes)
        is_undecided &= their_labels.look_up(points)[0] == base.class_id
        shared_ids, _ = Labels.from_strokes(shared_strokes, scheme).look_up(points)
        return replace(base, class_id=np.where(is_undecided, shared_ids, base.class_id))


def _group_by_scan(edits: Iterable[Edit]) -> defaultdict[int, ScanEdits]:
    """Return the `edits` that have strokes on each scan, by scan id."""
    grouped: defaultdict[int, ScanEdits] = defaultdict(list)
    for edit in edits:
        for scan_id, strokes in edit.group_strokes_by_scan().items():
            grouped[scan_id].append((edit, strokes))
    return grouped


def _find_last_ids(points: np.ndarray, strokes: Iterable[tuple[int, Stroke]]) -> np.ndarray:
    """Return for the sorted indices `points` the id of the last (id, stroke) on each, or 0."""
    last_ids = np.zeros(len(points), np.uint32)
    for edit_id, stroke in strokes if len(points) else ():
        rows = points.searchsorted(stroke.point_indices).clip(max=len(points) - 1)
        last_ids[rows[points[rows] == stroke.point_indices]] = edit_id
    return last_ids
