"""Detection of the classes that scan files already hold, and the user's answer about them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.errors import LabelError
from mpg.progress import Listener
from mpg.project import NO_CLASS, Edit, ScanEntry
from mpg.workflows.finishing import check_no_locked_class
from mpg.workflows.finishing.initial_prediction import create_review_edit
from mpg.workflows.label_import import has_imported_labels
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.scan_list import ScanListModel
from mpg_annotator.model.scan_import.class_mapping import ClassImportPrompt, map_source_classes
from mpg_annotator.model.scan_import.class_policy import CLASS_POLICY_KEY, ClassPolicy, ClassUsage
from mpg_annotator.model.scan_import.import_edits import (
    build_label_strokes,
    check_import_replaceable,
    create_import_edit,
)
from mpg_annotator.model.scan_import.source_classes import (
    ClassSummary,
    SourceClass,
    read_class_points,
    read_scans,
    store_class_field,
    summarise_classes,
)
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.executors import TaskManager
from mpg_annotator.tasks.subprocess_call import run_in_subprocess

BATCH_POINT_COUNT = 2_000_000  # Smaller scans share one undo step, up to this many points.
IMPORTING_USAGES = (ClassUsage.LABELS, ClassUsage.REVIEW)
IMPORT_MESSAGES = {
    ClassUsage.LABELS: "Imported {} as labels.",
    ClassUsage.REVIEW: "Loaded {}. Space goes to where the model disagrees.",
}


class ExistingClassesController(QObject):
    """Checks each new scan in the background, then applies the stored answer or asks for one."""

    changed = Signal()
    prompt_requested = Signal(ClassImportPrompt)

    def __init__(self, session: Session, scan_list: ScanListModel, editor: Editor) -> None:
        super().__init__(session)
        self._session, self._project = session, session.project
        self._scan_list, self._editor = scan_list, editor
        self.policy = ClassPolicy.from_json(self._project.settings.get(CLASS_POLICY_KEY))
        if self.policy.usage is None:  # Imported labels show an answer that was not stored.
            for scan_id in filter(self._has_imported_labels, self._project.scans):
                self.policy.scan_usages[scan_id] = ClassUsage.LABELS
        self._checked_ids: set[int] = set()
        self._unanswered: dict[int, ClassSummary] = {}
        self._tasks = TaskManager(self)  # The session's tasks would delay imports and exports.
        session.scans_changed.connect(self._check_new_scans)
        scan_list.changed.connect(self._check_new_scans)
        scan_list.columns_changed.connect(self._reset_scan)
        self._check_new_scans()

    @property
    def is_checking(self) -> bool:
        """Whether the class fields of new scans are still being read."""
        return self._tasks.is_busy

    def find_unconfirmed_scans(self, scan_ids: Iterable[int]) -> list[int]:
        """Return the scans whose classes an export would replace without the user's consent.

        The question about them is unanswered, or their import is unfinished or was undone.
        """
        return [
            scan_id
            for scan_id in scan_ids
            if scan_id in self._unanswered
            or (
                self.policy.scan_usages.get(scan_id) in IMPORTING_USAGES
                and not self._has_imported_labels(scan_id)
            )
        ]

    def prompt_for_all_scans(self) -> None:
        """Emit `prompt_requested` for every classified scan, whatever was answered before."""

        def request_prompt(prompt: ClassImportPrompt) -> None:
            """Emit `prompt`, or warn if it has neither classes nor another field to offer."""
            if prompt.summaries or prompt.list_other_fields():
                self.prompt_requested.emit(prompt)
            else:
                self._session.show_warning(
                    "No scan has a field of class codes, so nothing is imported."
                )

        self.read_prompt(self._project.scans, self.policy.field_name, request_prompt)

    def read_prompt(
        self, scan_ids: Iterable[int], field: str, on_read: Callable[[ClassImportPrompt], object]
    ) -> None:
        """Summarise `field` of these scans in the background, and pass `on_read` the prompt."""
        self._start_check(
            self._session.tasks,
            list(filter(None, map(self._project.scans.get, scan_ids))),
            field,
            lambda results: on_read(self._build_prompt(self._drop_failures(results), field)),
        )

    def ignore_classes(self, prompt: ClassImportPrompt) -> None:
        """Let exports replace the classes of these and later scans. Remove imported labels."""
        self._project.check_no_open_audit()
        check_import_replaceable(self._project, self._select_editable(prompt.checked))
        self.policy.usage = ClassUsage.IGNORE
        self._store_usage(prompt.checked, ClassUsage.IGNORE)
        self._remove_imported_labels(prompt.checked)

    def import_classes(
        self,
        prompt: ClassImportPrompt,
        class_names: Mapping[SourceClass, str],
        *,
        is_protected: bool,
        usage: ClassUsage = ClassUsage.LABELS,
    ) -> None:
        """Use the codes of these and later scans as `usage`. A name without a class becomes one."""
        self._project.check_no_open_audit()
        check_import_replaceable(self._project, self._select_editable(prompt.summaries))
        if usage is ClassUsage.REVIEW:
            check_no_locked_class(self._project, "load a file's classes")
        map_source_classes(self._project.scheme, class_names)  # Raises for too many classes.
        if prompt.field != self.policy.field_name:
            self.policy.field_name, self.policy.class_ids = prompt.field, {}
        self.policy.usage, self.policy.is_protected = usage, is_protected
        self._start_import(prompt, class_names, usage)

    def close(self) -> None:
        """Cancel the background checks."""
        self._tasks.close()

    def _reset_scan(self, scan_id: int) -> None:
        """Forget what was found and done for a scan whose column roles have changed."""
        self._checked_ids.discard(scan_id)
        self._store_usage([scan_id], None)

    def _check_new_scans(self) -> None:
        """Start reading the classes of the readable scans that are unchecked and unanswered."""
        entries = []
        for entry in self._project.scans.values():
            if self._scan_list[entry.id].error:
                self._checked_ids.discard(entry.id)
            elif entry.id not in self._checked_ids and entry.id not in self.policy.scan_usages:
                self._checked_ids.add(entry.id)
                entries.append(entry)
        if entries:
            self._start_check(self._tasks, entries, self.policy.field_name, self._apply_policy)
            self.changed.emit()

    def _start_check(
        self,
        tasks: TaskManager,
        entries: Sequence[ScanEntry],
        field: str,
        on_checked: Callable[[Mapping[int, ClassSummary | str]], object],
    ) -> None:
        """Summarise `field` of `entries` in a task, and pass the results to `on_checked`."""
        summarise = partial(summarise_classes, self._project.scheme, field, set())
        tasks.start("Reading classes", partial(_read_in_background, summarise, entries), on_checked)

    def _apply_policy(self, results: Mapping[int, ClassSummary | str]) -> None:
        """Apply the stored answer to newly checked scans, or prompt if it does not cover them."""
        summaries = self._drop_failures(results)
        classified = {scan_id: row for scan_id, row in summaries.items() if row.is_classified}
        self._unanswered |= classified
        self.changed.emit()
        if unclassified_ids := summaries.keys() - classified.keys():
            self._store_usage(unclassified_ids, ClassUsage.ABSENT)
            if any(map(self._has_imported_labels, unclassified_ids)):  # from other column roles
                self._remove_imported_labels(unclassified_ids)
        for field in {summary.field for summary in classified.values()}:
            self._answer_prompt(
                self._build_prompt(
                    {scan_id: row for scan_id, row in classified.items() if row.field == field},
                    field,
                )
            )

    def _answer_prompt(self, prompt: ClassImportPrompt) -> None:
        """Apply the stored answer to the scans of `prompt`, or emit it if that is not possible."""
        classified = prompt.summaries
        is_mapped = prompt.point_counts.keys() <= self._get_stored_names(prompt.field).keys()
        if self.policy.usage is ClassUsage.IGNORE:
            self._store_usage(classified, ClassUsage.IGNORE)
            self._session.show_message(
                f"Ignored the classes of {self._describe_scans(classified)}, as before."
            )
        elif self.policy.usage in IMPORTING_USAGES and is_mapped:
            self._start_import(prompt, prompt.class_names, self.policy.usage)
        else:
            self.prompt_requested.emit(prompt)

    def _build_prompt(self, summaries: Mapping[int, ClassSummary], field: str) -> ClassImportPrompt:
        """Merge the `summaries` of `field` into one prompt."""
        stored_names = self._get_stored_names(field)
        return ClassImportPrompt.from_summaries(
            summaries, field, self._project.scheme, stored_names
        )

    def _get_stored_names(self, field: str) -> dict[SourceClass, str]:
        """Return the current class name of each answered code of `field` whose class exists."""
        if field != self.policy.field_name:
            return {}
        scheme, class_names = self._project.scheme, {}
        for source, stored_id in self.policy.class_ids.items():
            if stored_id == NO_CLASS:
                class_names[source] = ""
            elif class_id := int(scheme.resolve_ids(np.array(stored_id))):
                class_names[source] = scheme[class_id].name
        return class_names

    def _start_import(
        self, prompt: ClassImportPrompt, class_names: Mapping[SourceClass, str], usage: ClassUsage
    ) -> None:
        """Read the codes in background batches, and queue each batch's import as `usage`."""
        summaries = prompt.summaries
        entries = [self._project.scans[scan_id] for scan_id in self._select_editable(summaries)]
        if done_ids := summaries.keys() & self._project.scans.keys() - {
            entry.id for entry in entries
        }:
            self._store_usage(done_ids, usage)
            self._session.show_warning(
                f"The classes of {self._describe_scans(done_ids)} are not imported, as a scan "
                "that is marked as done is frozen. Reopen it, and import again."
            )
        _, class_ids = map_source_classes(self._project.scheme, class_names)
        record = partial(self._record_import, prompt, class_names, usage, class_ids)
        for batch in _split_into_batches(entries):
            read: Callable[[ScanEntry, Listener], Any] = partial(read_class_points, prompt.field)
            if usage is ClassUsage.REVIEW:
                batch_summaries = {entry.id: summaries[entry.id] for entry in batch}
                read = partial(store_class_field, self._project.paths, batch_summaries, class_ids)
            self._session.tasks.start(
                "Importing classes",
                partial(_read_in_background, read, batch),
                record,
            )

    def _record_import(
        self,
        prompt: ClassImportPrompt,
        class_names: Mapping[SourceClass, str],
        usage: ClassUsage,
        expected_ids: Mapping[SourceClass, int],
        results: Mapping[int, Any],
    ) -> None:
        """Replace what a batch of scans had imported, in one undo step. Manual labels stay."""
        project, results = self._project, self._drop_failures(results)
        results = {scan_id: results[scan_id] for scan_id in self._select_editable(results)}
        if not results:
            return
        class_ids = map_source_classes(project.scheme, class_names)[1]
        if usage is ClassUsage.REVIEW and class_ids != expected_ids:
            # The classes were edited during the reading, so the stored ids are wrong.
            summaries = {scan_id: prompt.summaries[scan_id] for scan_id in results}
            self._start_import(self._build_prompt(summaries, prompt.field), class_names, usage)
            return
        subject = f"the classes of {self._describe_scans(results)}"
        is_protected = self.policy.is_protected

        def build_edit() -> Edit | None:
            """Return the edit for the classes as they are once the earlier edits are stored."""
            for scan_id in results.keys() - self._select_editable(results):
                del results[scan_id]
            if not results:
                return None
            scheme, current_ids = map_source_classes(project.scheme, class_names)
            if usage is ClassUsage.REVIEW:
                if current_ids != expected_ids:
                    raise LabelError(
                        f"A class was edited while {subject} were read. Import them again."
                    )
                return create_review_edit(project, f"Review {subject}", results, scheme)
            class_ids.update(current_ids)
            strokes = build_label_strokes(
                project, prompt.summaries, results, class_ids, is_protected=is_protected
            )
            return create_import_edit(project, f"Import {subject}", results, strokes, scheme)

        def store_answer(edit: Edit | None) -> None:
            """Report `edit`, and store the answer for these scans."""
            if edit:
                self._session.show_message(IMPORT_MESSAGES[usage].format(subject))
            self.policy.class_ids |= class_ids
            self._store_usage(results, usage)

        self._editor.record_edit(build_edit, store_answer)

    def _remove_imported_labels(self, scan_ids: Iterable[int]) -> None:
        """Remove what the editable `scan_ids` have imported, in one undo step."""
        title, editable_ids = "Remove imported classes", self._select_editable(scan_ids)
        build_edit = partial(create_import_edit, self._project, title, editable_ids)
        self._editor.record_edit(build_edit, lambda _: self.changed.emit())

    def _store_usage(self, scan_ids: Iterable[int], usage: ClassUsage | None) -> None:
        """Store `usage` for each of `scan_ids` in the project's policy. None removes the entry."""
        for scan_id in scan_ids:
            self._unanswered.pop(scan_id, None)
            self.policy.scan_usages.pop(scan_id, None)
            if usage:
                self.policy.scan_usages[scan_id] = usage
        self._project.set_setting(CLASS_POLICY_KEY, self.policy.to_json())
        self.changed.emit()

    def _drop_failures(self, results: Mapping[int, Any]) -> dict[int, Any]:
        """Report the scans that could not be read, and return the results of the others."""
        successes = {}
        for scan_id in filter(self._project.scans.__contains__, results):
            if isinstance(results[scan_id], str):
                self._scan_list.report_error(scan_id, results[scan_id])
            else:
                successes[scan_id] = results[scan_id]
        return successes

    def _select_editable(self, scan_ids: Iterable[int]) -> list[int]:
        """Return the `scan_ids` that are in the project and are not marked as done."""
        scans = self._project.scans
        return [scan_id for scan_id in scan_ids if scan_id in scans and not scans[scan_id].is_done]

    def _has_imported_labels(self, scan_id: int) -> bool:
        """Return whether any label of the scan was imported from its file."""
        return has_imported_labels(self._project, scan_id)

    def _describe_scans(self, scan_ids: Iterable[int]) -> str:
        """Return the name of a single scan, or else the number of scans, for a message."""
        names = [self._project.scans[scan_id].name for scan_id in scan_ids]
        return names[0] if len(names) == 1 else f"{len(names):,} scans"


def _read_in_background(
    read: Callable[[ScanEntry, Listener], Any], entries: Sequence[ScanEntry], listener: Listener
) -> Any:
    """Call `read` on each of `entries`, in a subprocess if they are large. See `read_scans`."""
    point_count = sum(entry.point_count for entry in entries)
    return run_in_subprocess(
        partial(read_scans, read, entries), point_count, "Reading classes", listener
    )


def _split_into_batches(entries: Sequence[ScanEntry]) -> Iterator[list[ScanEntry]]:
    """Yield consecutive groups of scans with at most `BATCH_POINT_COUNT` points, or one scan."""
    batch: list[ScanEntry] = []
    point_count = 0
    for entry in entries:
        if batch and point_count + entry.point_count > BATCH_POINT_COUNT:
            yield batch
            batch, point_count = [], 0
        batch.append(entry)
        point_count += entry.point_count
    if batch:
        yield batch
