"""Audit mode, in which the user classifies randomly drawn points while the labels are hidden."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mpg.errors import LabelError
from mpg.progress import Listener
from mpg.project import NO_CLASS, UNANSWERED, Audit, LabelClass
from mpg.project.audits import DEFAULT_QUESTION_COUNT
from mpg_annotator.model.controllers.editor import Editor, defer_until_edits_are_stored
from mpg_annotator.model.controllers.review import Question, ReviewController
from mpg_annotator.model.session import Session


@dataclass(frozen=True)
class AuditMistake:
    """An audited point whose class differs from the auditor's answer."""

    scan_id: int
    point_index: int
    answered_class: LabelClass
    labelled_class: LabelClass


class AuditController:
    """Runs audits. It imports their workflows on a task thread, as they are slow to load."""

    def __init__(self, session: Session, editor: Editor, review: ReviewController) -> None:
        self._session, self._project = session, session.project
        self._editor, self._review = editor, review
        self.question_count = DEFAULT_QUESTION_COUNT  # of the next audit

    @property
    def question_index(self) -> int | None:
        """The zero-based index of the displayed audit question, or None if there is none."""
        return self._review.question.audit_index if self._review.question else None

    def set_question_count(self, question_count: int) -> None:
        """Set the number of questions that the next audit draws."""
        self.question_count = question_count

    @defer_until_edits_are_stored
    def show_next_question(self) -> None:
        """Show the next question of the open audit, first drawing an audit if none is open."""
        if audit := self._project.open_audit:
            self._show_question(audit, audit.pending_indices[0])
            return
        snapshot, question_count = self._session.snapshot, self.question_count

        def draw_questions(listener: Listener) -> Audit:
            """Draw a new audit from the snapshot, on the task thread."""
            from mpg.workflows.audit import draw_audit

            return draw_audit(snapshot, question_count, listener=listener)

        self._session.tasks.start(
            "Drawing an audit",
            draw_questions,
            lambda audit: self._editor.queue_edit(partial(self._begin_audit, audit)),
        )

    def answer_question(self, class_id: int) -> None:
        """Answer the displayed audit question. `NO_CLASS` means that the user cannot tell."""
        if self.question_index is not None and (self._review.hit or class_id == NO_CLASS):
            self._record_answers({self.question_index: class_id})

    def undo_answer(self) -> None:
        """Clear the answer before the first pending question, and ask that question again."""
        if audit := self._project.open_audit:
            if (question_index := audit.pending_indices[0] - 1) >= 0:
                self._record_answers({question_index: UNANSWERED})
            self.show_next_question()

    def end_audit(self) -> None:
        """End the open audit, leaving its pending questions unanswered."""
        self._record_answers({}, end=True)

    def show_mistake(self, mistake: AuditMistake) -> None:
        """Go to the point of `mistake` and offer its two classes, unless either is deleted."""
        self._project.check_no_open_audit()
        scheme = self._project.scheme
        class_ids = (scheme[mistake.answered_class.id].id, scheme[mistake.labelled_class.id].id)
        self._review.show_question(
            Question(mistake.scan_id, mistake.point_index, class_ids, is_standalone=True)
        )

    def export_questions(self, path: Path) -> None:
        """Write the questions of the open audit to the CSV file `path`, in the background."""
        snapshot, audit = self._session.snapshot, self._require_open_audit()

        def write_file(listener: Listener) -> None:
            """Write the questions, on the task thread."""
            from mpg.workflows.audit.csv_io import write_questions

            write_questions(snapshot, audit, path)

        message = f"Wrote the questions to {path}. Give each a class, or ? if in doubt."
        self._session.tasks.start(
            f"Writing {path.name}", write_file, lambda _: self._session.show_message(message)
        )

    def import_answers(self, path: Path) -> None:
        """Read answers to the open audit from the CSV file `path`, and store them."""
        scheme, audit = self._project.scheme, self._require_open_audit()

        def read_file(listener: Listener) -> dict[int, int]:
            """Return the file's class ids by question index, on the task thread."""
            from mpg.workflows.audit.csv_io import read_answers

            return read_answers(path, audit, scheme)

        def record_answers(answers: dict[int, int]) -> None:
            """Store `answers`. Raises `LabelError` if their audit is no longer open."""
            if self._require_open_audit().id != audit.id:
                raise LabelError(f"The audit of {path.name} has ended while the file was read.")
            self._session.show_message(f"Read {len(answers):,} answers")
            self._record_answers(answers)

        self._session.tasks.start(f"Reading {path.name}", read_file, record_answers)

    def _require_open_audit(self) -> Audit:
        """Return the open audit. Raises `LabelError` if there is none."""
        if (audit := self._project.open_audit) is None:
            raise LabelError("No audit is open. Start one first.")
        return audit

    def _begin_audit(self, audit: Audit) -> None:
        """Store a newly drawn `audit` and show its first question, unless one is open."""
        if self._project.open_audit is None:  # the key may have been pressed twice
            self._project.begin_audit(audit)
            self.show_next_question()

    def _record_answers(self, answers: dict[int, int], *, end: bool = False) -> None:
        """Store class ids by question index, then show the next question or end audit mode."""
        self._project.record_answers(answers, end=end)
        if self._project.open_audit is None:
            self._review.close_question()
            self._session.show_message("The audit has ended. The Quality tab has its result.")
        elif self.question_index is not None:
            self.show_next_question()

    def _show_question(self, audit: Audit, question_index: int) -> None:
        """Show the point of one question of `audit`, without any candidate class."""
        scan_id, point_index = audit.questions[["scan_id", "point"]][question_index].tolist()
        self._review.show_question(
            Question(scan_id, point_index, candidate_class_ids=(), audit_index=question_index)
        )
