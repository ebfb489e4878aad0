"""Comparing another project with this one, before anything changes.

The merge is three-way: a point that only one side has changed since the base, which `ancestry`
finds, takes that side's label.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mpg.errors import ProjectError, translate_write_errors
from mpg.geometry.voxels import sort_unique
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import NO_CLASS, Edit, Origin, Project, ScanEntry, Scheme, Snapshot
from mpg.project.classes import MAX_CLASS_ID
from mpg.project.labels import Labels
from mpg.project.pins import Pin, get_pin_key
from mpg.project.results import AMENDMENT_SEPARATOR, Prediction, Provenance
from mpg.workflows.teamwork.ancestry import (
    Ancestry,
    EditKey,
    get_done_state,
    get_edit_key,
    get_packing_key,
)

FOREIGN_REVISION = -1  # of a copied prediction, which no revision of this project has produced


@dataclass(frozen=True, eq=False)
class Conflict:
    """Holds the points of one scan to which the two projects give a certain pair of classes."""

    entry: ScanEntry  # of this project
    our_class_id: int  # `NO_CLASS` if the label was erased
    their_class_id: int
    their_labels: Labels


@dataclass
class MergePlan:
    """Describes a merge, so that the user can review its conflicts before anything changes."""

    source_name: str
    revision: int  # of this project, when it was compared
    scheme: Scheme  # this project's, with the classes that only the other has
    class_ids: dict[int, int] = field(default_factory=dict)  # by the other project's class id
    # Each scan has this project's entry or, in `new_scans`, the other project's.
    changes: dict[ScanEntry, Labels] = field(default_factory=dict)
    pins: dict[ScanEntry, Pin] = field(default_factory=dict)  # of copies in this project's store
    edit_keys: dict[ScanEntry, list[EditKey]] = field(default_factory=dict)  # their new edits
    new_scans: list[ScanEntry] = field(default_factory=list)
    finished_scans: dict[ScanEntry, str] = field(default_factory=dict)  # with `get_done_state`
    conflicts: list[Conflict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def describe_changes(self) -> str:
        """Return a sentence that counts the labels and scans that merge without a conflict."""
        changed = [labels for labels in self.changes.values() if len(labels)]
        counts = {
            "new label": sum(map(len, changed)),
            "changed scan": len(changed),
            "new scan": len(self.new_scans),
            "newly finished scan": len(self.finished_scans),
            "frozen prediction": len(self.pins),
        }
        parts = [f"{count:,} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
        return f"{self.source_name} has {', '.join(parts) or 'no new labels or scans'}."

    def describe_conflict(self, conflict: Conflict) -> str:
        """Return the scan, the point count and the two classes of `conflict`."""
        ours, theirs = (
            self.scheme[class_id].name if class_id else "erased"
            for class_id in (conflict.our_class_id, conflict.their_class_id)
        )
        count = len(conflict.their_labels)
        points = "1 point is" if count == 1 else f"{count:,} points are"
        return f"{conflict.entry.name}: {points} {ours} here, but {theirs} in {self.source_name}"


def plan_merge(
    ours: Snapshot,
    our_edits: Sequence[Edit],
    removed_scans: Collection[ScanEntry],
    other: Path,
    listener: Listener = ignore_event,
) -> MergePlan:
    """Compare `ours` with the project in the directory `other`. Any thread may call this.

    It copies their frozen predictions into our result store. If the plan is not applied, they are
    deleted when the project is next opened.
    """
    if other.suffix.lower() == ".zip":
        raise ProjectError(f"{other} is packed. Extract it, and name the project inside.")
    if other.resolve() == ours.paths.root:
        raise ProjectError(f"{other} is this project. Choose a colleague's project.")
    with Project(other, read_only=True) as their_project:
        theirs = their_project.snapshot()
        planner = _Planner(ours, theirs, Ancestry(our_edits, their_project.history.undo_stack))
    removed_fingerprints = {entry.fingerprint for entry in removed_scans}
    for done_count, (their_entry, entry) in enumerate(_match_scans(ours, theirs)):
        listener(Progress("Comparing the projects", done_count, len(theirs.scans)))
        if entry is None and their_entry.fingerprint in removed_fingerprints:
            planner.skip_scan(their_entry, "you have removed it")
        elif entry or (their_entry.is_present and their_entry.matches_file(their_entry.path)):
            planner.compare_scan(their_entry, entry)
        else:
            planner.skip_scan(their_entry, f"{their_entry.path} is missing or has changed")
    listener(Progress("Comparing the projects", 1, 1))
    return planner.complete_plan()


class _Planner:
    """Builds a `MergePlan` scan by scan."""

    def __init__(self, ours: Snapshot, theirs: Snapshot, ancestry: Ancestry) -> None:
        self._ours, self._theirs, self._ancestry = ours, theirs, ancestry
        scheme, class_ids = _match_classes(ours.scheme, theirs.scheme, ancestry.class_ids)
        source_name = theirs.paths.root.name.removesuffix(".mpg-project")
        self._plan = MergePlan(source_name, ours.revision, scheme, class_ids)
        table = np.full(MAX_CLASS_ID + 1, NO_CLASS, np.uint16)
        table[list(class_ids)] = list(class_ids.values())
        self._our_id_of_class = table[theirs.scheme.resolve_ids(np.arange(len(table)))]
        self._predicted_ids: set[int] = set()  # the classes of the copied predictions

    def skip_scan(self, their_entry: ScanEntry, reason: str) -> None:
        """Note that one of their scans is not merged."""
        self._plan.notes.append(
            f"{their_entry.name} is left out, because {reason}. To include it, add that scan to "
            "this project and merge again."
        )

    def compare_scan(self, their_entry: ScanEntry, entry: ScanEntry | None) -> None:
        """Plan the merge of one of their scans into our `entry`, or as a new scan if None."""
        plan, ancestry, target = self._plan, self._ancestry, entry or their_entry
        labels = self._theirs.labels[their_entry.id]
        labels = replace(labels, class_id=self._our_id_of_class[labels.class_id])
        if entry is None:
            plan.new_scans.append(their_entry)
            plan.changes[their_entry] = labels
        else:
            base = ancestry.compute_base(
                entry.id, their_entry.id, labels, plan.scheme, self._our_id_of_class
            )
            _compare_labels(plan, entry, base, self._ours.labels[entry.id], labels)
            if entry.is_done:
                return
        if new_edits := ancestry.list_new_edits(entry.id if entry else None, their_entry.id):
            plan.edit_keys[target] = list(map(get_edit_key, new_edits))
        if their_entry.is_done:
            if entry is None or new_edits or not self._was_done_before(their_entry, entry):
                plan.finished_scans[target] = get_done_state(self._theirs, their_entry)
                self._copy_prediction(their_entry, target)
        elif self._theirs.get_pin(their_entry.id):
            is_pin_new = any(get_pin_key(their_entry.id) in edit.settings for edit in new_edits)
            if entry is None or (is_pin_new and not ancestry.has_own_edits(entry.id)):
                self._copy_prediction(their_entry, target)
            elif is_pin_new:
                self._skip_prediction(entry, "you have edited that scan too")

    def complete_plan(self) -> MergePlan:
        """Return the plan, without the classes that we have deleted and the merge does not use."""
        plan = self._plan
        used_ids = self._predicted_ids | {conflict.their_class_id for conflict in plan.conflicts}
        for labels in plan.changes.values():
            used_ids.update(np.flatnonzero(np.bincount(labels.class_id)).tolist())
        for their_id, class_id in list(plan.class_ids.items()):
            is_added = class_id not in self._ours.scheme
            if is_added and their_id in self._ancestry.class_ids and class_id not in used_ids:
                plan.scheme = plan.scheme.removing(class_id)
                del plan.class_ids[their_id]
        return plan

    def _was_done_before(self, their_entry: ScanEntry, entry: ScanEntry) -> bool:
        """Return whether their scan was done, as it is now, when we packed or last merged it."""
        state = get_done_state(self._theirs, their_entry)
        packed = self._theirs.settings.get(get_packing_key(self._ours.paths))
        was_packed = isinstance(packed, dict) and packed.get(str(their_entry.id)) == state
        return was_packed or (entry.id, state) in self._ancestry.done_states

    def _copy_prediction(self, their_entry: ScanEntry, target: ScanEntry) -> None:
        """Store the prediction that their scan shows with our class ids, and plan to pin it."""
        if not (name := get_done_state(self._theirs, their_entry)):
            return
        if AMENDMENT_SEPARATOR in name:
            self._skip_prediction(target, "it is incomplete")
            return
        their_store, pin = self._theirs.paths.result_store, self._theirs.get_pin(their_entry.id)
        result = their_store.load(Prediction, name, their_entry.point_count)
        class_ids = self._our_id_of_class[result.values.class_id]
        self._predicted_ids.update(np.flatnonzero(np.bincount(class_ids)).tolist())
        index_name = result.provenance.index_name
        with translate_write_errors(self._ours.paths.root):
            copy_name = self._ours.paths.result_store.add_result(
                Prediction(class_ids, result.values.confidence),
                Provenance(index_name, FOREIGN_REVISION, None),
                their_store.directory / f"{index_name}.npy",
            )
        self._plan.pins[target] = Pin(copy_name, pin.field if pin else None)

    def _skip_prediction(self, entry: ScanEntry, reason: str) -> None:
        """Note that their frozen prediction of a scan is not merged."""
        self._plan.notes.append(f"Their frozen prediction of {entry.name} is left out: {reason}.")


def _match_classes(
    ours: Scheme, theirs: Scheme, earlier_ids: Mapping[int, int]
) -> tuple[Scheme, dict[int, int]]:
    """Return `ours` with their other classes, and its id for each of their class ids.

    Classes match by name, or else through `earlier_ids` if one side has renamed or merged one.
    """
    scheme, class_ids = ours, {}
    for label_class in theirs:
        earlier_id = np.clip(earlier_ids.get(label_class.id, NO_CLASS), NO_CLASS, MAX_CLASS_ID)
        if match := scheme.find(label_class.name):
            class_ids[label_class.id] = match.id
        elif class_id := int(ours.resolve_ids(earlier_id)):
            class_ids[label_class.id] = class_id
        else:
            is_colour_used = any(other.colour == label_class.colour for other in scheme)
            scheme = scheme.adding(
                label_class.name,
                colour=None if is_colour_used else label_class.colour,
                code=None if scheme.find(label_class.code) else label_class.code,
            )
            class_ids[label_class.id] = scheme.last_id
    return scheme, class_ids


def _match_scans(ours: Snapshot, theirs: Snapshot) -> Iterator[tuple[ScanEntry, ScanEntry | None]]:
    """Yield each of their scans with our entry for the same file content, or None."""
    unmatched: dict[str, list[ScanEntry]] = {}
    for entry in ours.scans:
        unmatched.setdefault(entry.fingerprint, []).append(entry)
    for their_entry in theirs.scans:
        candidates = unmatched.get(their_entry.fingerprint, [])
        candidates.sort(key=lambda entry: entry.name != their_entry.name)
        # A large file's fingerprint only samples it, but its checksum covers every byte.
        matches = (e for e in candidates if not e.is_present or their_entry.matches_file(e.path))
        if match := next(matches, None):
            candidates.remove(match)
        yield their_entry, match


def _compare_labels(
    plan: MergePlan, entry: ScanEntry, base: Labels, ours: Labels, theirs: Labels
) -> None:
    """Add to `plan` the changes and conflicts of one scan, whose labels all use its scheme."""
    points = sort_unique(np.concatenate([base.point_indices, theirs.point_indices]))
    base_ids, (our_ids, our_origins) = base.look_up(points)[0], ours.look_up(points)
    theirs = Labels(points, *theirs.look_up(points))
    differs = (theirs.class_id != base_ids) & (theirs.class_id != our_ids)
    is_frozen = entry.is_done | (our_origins == Origin.PROTECTED)
    if frozen_count := np.count_nonzero(differs & is_frozen):
        reason = "the scan is marked as done" if entry.is_done else "their classes are protected"
        plan.notes.append(f"{frozen_count:,} labels on {entry.name} are left out: {reason} here.")
    differs &= ~is_frozen
    plan.changes[entry] = theirs[differs & (our_ids == base_ids)]
    rows = np.flatnonzero(differs & (our_ids != base_ids))
    pairs = our_ids[rows].astype(np.int64) * (MAX_CLASS_ID + 1) + theirs.class_id[rows]
    for pair in sort_unique(pairs).tolist():
        our_id, their_id = divmod(pair, MAX_CLASS_ID + 1)
        plan.conflicts.append(Conflict(entry, our_id, their_id, theirs[rows[pairs == pair]]))
