"""Deletion of the results, caches and temporary files that a project no longer refers to."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from mpg.atomic import remove_abandoned_files, remove_path
from mpg.errors import ProjectError
from mpg.project.history import History
from mpg.project.pins import (
    PIN_KEY_PREFIX,
    get_pin_key,
    get_previous_key,
    get_previous_name,
    list_pinned_names,
)
from mpg.project.results import (
    RESULT_KINDS,
    DamagedResultError,
    Provenance,
    ResultKind,
    split_result_name,
)
from mpg.project.snapshot import ProjectPaths, ResultLease, ScanEntry

_CACHE_NAME_PATTERN = re.compile(r"\d+-[xyz]-(own|[-+.e\d]+)(-v\d+(-[0-9a-f]{8})?)?")
_SAFETENSORS_TEMPORARY_GLOB = ".tmp??????"
# A deletion receives the leases that exist when it is queued.
_Deletion = Callable[[list[ResultLease]], None]


def list_retained_results(
    scan_ids: Iterable[int], settings: Mapping[str, Any], history: History
) -> set[str]:
    """Return the previous predictions of `scan_ids`, and all that undo or redo can pin."""
    pins = [
        value
        for edit in (*history.undo_stack, *history.redo_stack)
        for key, values in edit.settings.items()
        if key.startswith(PIN_KEY_PREFIX)
        for value in values
    ]
    previous_names = (get_previous_name(settings, scan_id) for scan_id in scan_ids)
    return {*list_pinned_names(pins), *filter(None, previous_names)}


def find_damaged_references(
    paths: ProjectPaths, scans: list[ScanEntry], settings: Mapping[str, Any]
) -> dict[str, ScanEntry]:
    """Return the scans whose pinned or previous prediction is damaged, by the setting's name."""
    damaged = {}
    for entry in scans:
        names = {get_previous_key(entry.id): get_previous_name(settings, entry.id)}
        for name in list_pinned_names([settings.get(get_pin_key(entry.id))]):
            names[get_pin_key(entry.id)] = name
        for key in filter(names.get, names):
            with suppress(ProjectError):  # which may be transient
                try:
                    paths.result_store.verify_result(names[key] or "")
                except DamagedResultError:
                    damaged[key] = entry
    return damaged


def remove_unreferenced_files(
    paths: ProjectPaths, scans: list[ScanEntry], retained_names: Iterable[str] = ()
) -> list[tuple[ScanEntry, ResultKind]]:
    """Delete the files that neither `scans` nor the results `retained_names` need.

    Returns the results of `scans` that are missing or damaged.
    """
    damaged_results = _remove_unreferenced_results(paths, scans, retained_names)
    caches_in_use = set(map(paths.get_cache_directory, scans))
    for cache in {*paths.cache_root.glob("*"), *paths.root.glob("cache/*")}:
        if cache not in caches_in_use and _CACHE_NAME_PATTERN.fullmatch(cache.name):
            remove_path(cache)
    directories = (paths.root, paths.runs_directory, paths.checksums_directory, paths.cache_root)
    for directory in directories:
        remove_abandoned_files(directory)
    for temporary_path in list(paths.runs_directory.glob(_SAFETENSORS_TEMPORARY_GLOB)):
        if temporary_path.is_file():
            remove_path(temporary_path)
    return damaged_results


def _remove_unreferenced_results(
    paths: ProjectPaths, scans: list[ScanEntry], retained_names: Iterable[str]
) -> list[tuple[ScanEntry, ResultKind]]:
    """Delete the results that are not referred to, and return the damaged ones of `scans`."""
    referenced_parts: dict[str, Provenance] = {}
    damaged_results, are_all_readable = [], True
    owners = list(product(scans, RESULT_KINDS))
    names = [*(entry.get_result_name(kind) for entry, kind in owners), *retained_names]
    for index, name in enumerate(names):
        try:
            if name:
                referenced_parts |= paths.result_store.verify_result(name)
        except DamagedResultError:
            damaged_results += owners[index : index + 1]  # a retained result has no owner
        except ProjectError:
            are_all_readable = False  # the error may be transient, and any index may be in use
    if are_all_readable:
        paths.result_store.delete_unreferenced(referenced_parts)
    return damaged_results


def describe_lost_results(results: Sequence[tuple[ScanEntry, ResultKind]]) -> str:
    """Return a message for the user about `results` that were missing or damaged."""
    first_name, *other_names = {entry.id: entry.name for entry, _ in results}.values()
    subject = f"{first_name} and {len(other_names):,} more" if other_names else first_name
    return (
        f"The stored results of {subject} were missing or damaged. The labels are safe. "
        "The preview makes new ones for scans that are not done; train again for MPG's."
    )


class ResultCleaner:
    """Deletes obsolete results once no snapshot holds a lease on them.

    It uses a background thread, because deleting large files is slow.
    """

    def __init__(self, paths: ProjectPaths) -> None:
        self._result_store = paths.result_store
        self._executor = ThreadPoolExecutor(1)
        self._leases: WeakSet[ResultLease] = WeakSet()
        self._deferred_deletions: list[_Deletion] | None = None
        # Only the executor's thread accesses these two.
        self._obsolete_names: set[str] = set()
        self._names_by_lease: WeakKeyDictionary[ResultLease, set[str]] = WeakKeyDictionary()

    def create_lease(
        self, scans: tuple[ScanEntry, ...], settings: Mapping[str, Any] = {}
    ) -> ResultLease:
        """Return a lease that keeps the results of `scans` on disk until it is collected."""
        self._leases.add(lease := ResultLease(scans, settings))
        return lease

    def schedule_result_deletion(self, names: Iterable[str]) -> None:
        """Delete the result parts `names` in the background; leased ones go at a later call."""
        self._submit(partial(self._delete_unleased_results, set(names)))

    def schedule_path_deletion(self, path: Path) -> None:
        """Delete the file or directory `path` in the background."""
        self._submit(lambda _: remove_path(path))

    @contextmanager
    def defer_deletions(self) -> Iterator[None]:
        """Postpone deletions until the block ends, and cancel them if it raises."""
        deletions: list[_Deletion] = []
        self._deferred_deletions = deletions
        try:
            yield
        finally:
            self._deferred_deletions = None
        for deletion in deletions:
            self._submit(deletion)

    def _submit(self, deletion: _Deletion) -> None:
        """Queue `deletion` on the executor, or postpone it inside `defer_deletions`."""
        if self._deferred_deletions is None:
            self._executor.submit(deletion, list(self._leases))
        else:
            self._deferred_deletions.append(deletion)

    def close(self) -> None:
        """Wait for the queued deletions to finish."""
        self._executor.shutdown()

    def _delete_unleased_results(self, names: set[str], leases: list[ResultLease]) -> None:
        """Mark `names` as obsolete, and delete the obsolete parts that `leases` do not cover."""
        self._obsolete_names |= names
        unleased_names = self._obsolete_names.difference(*map(self._get_leased_names, leases))
        leases.clear()
        self._obsolete_names -= unleased_names
        for name in unleased_names:
            self._result_store.delete_result(name)

    def _get_leased_names(self, lease: ResultLease) -> set[str]:
        """Return the names of the result parts that `lease` keeps on disk."""
        if lease not in self._names_by_lease:
            names = [scan.get_result_name(kind) for scan in lease.scans for kind in RESULT_KINDS]
            names += [get_previous_name(lease.settings, scan.id) for scan in lease.scans]
            self._names_by_lease[lease] = {
                part for name in names for part in split_result_name(name)
            }
        return self._names_by_lease[lease]
