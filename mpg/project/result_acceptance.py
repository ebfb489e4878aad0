"""The rules for results: which ones become current, and which prediction is kept as previous."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from mpg.errors import ProjectError
from mpg.project.pins import get_previous_key
from mpg.project.results import AMENDMENT_SEPARATOR, ResultKind, ResultStore, split_result_name
from mpg.project.scan_table import ScanTable
from mpg.project.snapshot import ScanEntry

ResultUpdate = tuple[int, ResultKind, str | None]  # scan id, kind, and name or None to remove it


@dataclass(frozen=True)
class ResultChanges:
    """What committing a sequence of `ResultUpdate`s changes in a project."""

    accepted_flags: list[bool] = field(default_factory=list)  # one per update
    # By scan id: the result names by kind, before and after the accepted updates.
    old_columns: dict[int, dict[str, str | None]] = field(default_factory=dict)
    new_columns: dict[int, dict[str, str | None]] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # these name the previous predictions
    scan_ids: set[int] = field(default_factory=set)  # of all updates
    part_names: set[str] = field(default_factory=set)  # of all new, replaced and rejected results


def plan_result_changes(
    updates: Iterable[ResultUpdate], scans: ScanTable, store: ResultStore, *, is_audit_open: bool
) -> ResultChanges:
    """Return the changes that applying `updates` in order makes. It stores nothing."""
    changes = ResultChanges()
    for scan_id, kind, name in updates:
        stored_name = scans[scan_id].get_result_name(kind)
        old_name = changes.new_columns.get(scan_id, {}).get(kind, stored_name)
        is_audited = is_audit_open and kind == "prediction"
        is_accepted = _can_replace(scans.active.get(scan_id), old_name, name, is_audited=is_audited)
        if is_accepted:
            changes.old_columns.setdefault(scan_id, {})[kind] = stored_name
            changes.new_columns.setdefault(scan_id, {})[kind] = name
            if kind == "prediction" and (base := _find_relabelled_base(store, old_name, name)):
                changes.settings[get_previous_key(scan_id)] = base
        changes.accepted_flags.append(is_accepted)
        changes.scan_ids.add(scan_id)
        changes.part_names.update(split_result_name(old_name), split_result_name(name))
    return changes


def _can_replace(
    entry: ScanEntry | None, old_name: str | None, name: str | None, *, is_audited: bool
) -> bool:
    """Return whether the result `name` may replace `old_name`. `entry` is None if removed."""
    if entry is None:
        return False
    if name is None:
        return True
    # An audit freezes only complete predictions, or a scan would stay partly labelled.
    is_frozen = is_audited and old_name and AMENDMENT_SEPARATOR not in old_name
    has_base_parts = set(split_result_name(name)[:-1]) <= set(split_result_name(old_name))
    return has_base_parts and not (entry.is_done or is_frozen)


def _find_relabelled_base(store: ResultStore, old_name: str | None, name: str | None) -> str | None:
    """Return the complete part of the prediction `old_name` if `name` starts a new relabelling.

    Amendments, cross-faded seams and a run's interim predictions are steps of one relabelling.
    It returns None for those, and if either prediction is damaged.
    """
    if not (old_name and name) or old_name == name or old_name.startswith(AMENDMENT_SEPARATOR):
        return None
    base_name, new_part_name = split_result_name(old_name)[0], split_result_name(name)[-1]
    with suppress(ProjectError):
        old, new = (store.verify_result(part)[part] for part in (base_name, new_part_name))
        if old != new and not (old.is_interim and old.revision == new.revision):
            return base_name
    return None
