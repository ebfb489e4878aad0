"""Review questions: suggested points to click, and suspect clicks to confirm or correct."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from PySide6.QtCore import QObject, Signal

from mpg.progress import Event
from mpg.workflows.events import Suggested, Suggestion, SuspectClick
from mpg_annotator.model.controllers.disagreements import DisagreementFinder
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.rendering.camera_placement import compute_viewpoint
from mpg_annotator.model.rendering.picking import Hit
from mpg_annotator.model.session import Session

# The project setting that lists [scan id, point index] of suspect clicks that the user confirmed.
KEPT_CLICKS_KEY = "kept_clicks"
SKIP_SPACINGS = 25  # Skipping a suggestion also skips those within this many point spacings.


@dataclass(frozen=True)
class Question:
    """A point whose class the user is asked for."""

    scan_id: int
    point_index: int
    candidate_class_ids: tuple[int, ...]  # Enter selects the first.
    normal: tuple[float, float, float] | None = None
    is_suspect_click: bool = False  # The first candidate is then the clicked class.
    is_disagreement: bool = False  # The candidates are then the model's class and the shown one.
    is_standalone: bool = False  # Its answer leads to no other question.
    audit_index: int | None = None  # in the open audit, if it is one of its questions


class ReviewController(QObject):
    """Shows one question at a time. An answer leads to the next, until the user closes it."""

    changed = Signal()

    def __init__(
        self, session: Session, open_scans: OpenScans, scene: Scene, editor: Editor
    ) -> None:
        super().__init__(session)
        self._session, self._open_scans = session, open_scans
        self._scene, self._editor = scene, editor
        self.question: Question | None = None
        self._latest_event = Suggested(0, (), (), {})
        self.disagreements = DisagreementFinder(session, open_scans)
        self.disagreements.changed.connect(self._on_suggestions_changed)
        self._unstored_answers: list[Question] = []  # their clicks are in the editor's queue
        self._skipped_hits: list[Hit] = []
        self._is_camera_placed = False
        self._is_awaiting_suggestion = False
        self._was_overlay_shown = True
        session.event_received.connect(self._handle_event)
        session.edited.connect(self.changed)
        session.scheme_changed.connect(self.close_question)
        open_scans.changed.connect(self._on_open_scans_changed)

    @property
    def hit(self) -> Hit | None:
        """The point of the current question, or None if there is none or its scan is not loaded."""
        cloud = self._open_scans.clouds.get(self.question.scan_id) if self.question else None
        return Hit(cloud, self.question.point_index) if cloud and self.question else None

    @property
    def suggestions(self) -> list[Suggestion]:
        """The suggestions that are neither labelled nor skipped, the most useful first.

        In Finish mode, those where the model contradicts what is shown come before the others.
        """
        return [
            suggestion
            for suggestion in (*self.disagreements.suggestions, *self._latest_event.suggestions)
            if self._is_reviewable(suggestion)
            and not self._get_label(suggestion)
            and not self._was_skipped(suggestion)
        ]

    @property
    def suspect_clicks(self) -> list[SuspectClick]:
        """The suspect clicks that the user has neither confirmed nor changed."""
        scheme = self._session.project.scheme
        return [
            click
            for click in self._latest_event.suspect_clicks
            if self._is_reviewable(click)
            and self._get_label(click) == click.class_id
            and click.predicted_class_id in scheme
        ]

    @property
    def _kept_clicks(self) -> list[list[int]]:
        return self._session.project.settings.get(KEPT_CLICKS_KEY, [])

    def show_next_suggestion(self) -> None:
        """Skip the current suggestion, and show the most useful remaining one."""
        self._session.project.check_no_open_audit()
        if self.question and not self.question.is_suspect_click and (hit := self.hit):
            self._skipped_hits.append(hit)
        if not self._show_next_question():
            self._session.show_message(
                "No suggestions now. They follow clicks of two or more classes."
            )

    def show_suspect_click(self, click: SuspectClick) -> None:
        """Ask whether `click` has its clicked class or its predicted one."""
        self._session.project.check_no_open_audit()
        candidate_ids = (click.class_id, click.predicted_class_id)
        self.show_question(
            Question(click.scan_id, click.point_index, candidate_ids, is_suspect_click=True)
        )

    def show_question(self, question: Question) -> None:
        """Make `question` current, load its scan if necessary, and move the camera to its point."""
        if self.question is None:
            self._was_overlay_shown = self._scene.display.overlay_shown
        # The overlay obscures the queried surface, but it shows the extent of a disagreement.
        if self.question is None or self.question.is_disagreement != question.is_disagreement:
            is_shown = question.is_disagreement and self._was_overlay_shown
            self._scene.update_display(overlay_shown=is_shown)
        self.question, self._is_camera_placed, self._is_awaiting_suggestion = question, False, False
        if question.scan_id not in self._open_scans.clouds:
            self._open_scans.select_scans([question.scan_id])
        self._on_open_scans_changed()

    def answer_question(self, class_id: int) -> None:
        """Label the current question's point, or confirm its click, and show the next question."""
        question, hit = self.question, self.hit
        if question is None or hit is None:
            return
        if not question.is_suspect_click:
            self._editor.label_point(hit, class_id)
            self._unstored_answers.append(question)
            self._editor.queue_edit(partial(self._unstored_answers.pop, 0))
            if question.is_disagreement:  # What remains of it is not asked about again.
                self._skipped_hits.append(hit)
            if question.is_standalone:
                self.close_question()
            else:
                self._is_awaiting_suggestion = not self._show_next_question(answered=question)
            return
        if class_id == question.candidate_class_ids[0]:
            kept_clicks = [*self._kept_clicks, [question.scan_id, question.point_index]]
            self._session.project.set_setting(KEPT_CLICKS_KEY, kept_clicks)
        else:
            self._editor.label_point(hit, class_id)
        remaining_clicks = [
            click for click in self.suspect_clicks if not _is_same_point(click, question)
        ]
        if remaining_clicks:
            self.show_suspect_click(remaining_clicks[0])
        else:
            self.close_question()

    def close_question(self) -> None:
        """Close the current question, and restore the display settings that it changed."""
        if self.question:
            self._scene.update_display(cutaway=None, overlay_shown=self._was_overlay_shown)
        self.question, self._is_awaiting_suggestion = None, False
        self.changed.emit()

    def _show_next_question(self, answered: Question | None = None) -> bool:
        """Show the first suggestion other than `answered`, and return whether there was one."""
        excluded = [*self._unstored_answers, *filter(None, [answered])]
        remaining = (
            suggestion
            for suggestion in self.suggestions
            if not any(_is_same_point(suggestion, question) for question in excluded)
        )
        suggestion = next(remaining, None)
        if suggestion is None:
            self.close_question()
            return False
        scheme = self._session.project.scheme
        unique_ids = dict.fromkeys(suggestion.candidate_class_ids)
        candidate_ids = tuple(class_id for class_id in unique_ids if class_id in scheme)
        question = Question(
            suggestion.scan_id, suggestion.point_index, candidate_ids, suggestion.normal
        )
        is_disagreement = suggestion in self.disagreements.suggestions
        self.show_question(replace(question, is_disagreement=is_disagreement))
        return True

    def _on_open_scans_changed(self) -> None:
        """Move to the question once its scan is loaded, or close it if the scan is deselected."""
        question, hit = self.question, self.hit
        if question and hit and not self._is_camera_placed:
            self._is_camera_placed = True
            self._move_camera_to(hit, question.normal)
        elif question and not hit and question.scan_id not in self._open_scans.selected_ids:
            self.close_question()
        self.changed.emit()

    def _move_camera_to(self, hit: Hit, normal: tuple[float, float, float] | None) -> None:
        """Animate the camera to face `hit`, and remove any clipping or filter that hides it."""
        scene, cloud = self._scene, hit.cloud
        camera, cutaway = compute_viewpoint(
            hit, normal, scene.camera, scene.walls.find_nearest_wall(hit)
        )
        xyz = cloud.get_local_xyz(np.array([hit.point_index]))
        display, attributes = replace(scene.display, cutaway=None), scene.get_point_attributes(hit)
        if not display.compute_visibility(attributes, xyz, cloud.origin)[0]:
            scene.show_all_points()
        scene.update_display(cutaway=cutaway)
        scene.camera_controller.animate_camera(camera)

    def _handle_event(self, event: Event) -> None:
        """Store the suggestions of `event`, if it has any."""
        if isinstance(event, Suggested):
            self._latest_event = event
            self._on_suggestions_changed()

    def _on_suggestions_changed(self) -> None:
        """Show the first suggestion if the user is waiting for one, and emit `changed`."""
        if self._is_awaiting_suggestion:
            self._show_next_question()
        self.changed.emit()

    def _is_reviewable(self, candidate: Suggestion | SuspectClick) -> bool:
        """Return whether `candidate` is in an editable scan, and is not a confirmed click."""
        scan = self._session.project.scans.get(candidate.scan_id)
        return (
            scan is not None
            and not scan.is_done
            and [scan.id, candidate.point_index] not in self._kept_clicks
        )

    def _get_label(self, candidate: Suggestion | SuspectClick) -> int:
        """Return the class id with which the point of `candidate` is labelled, or `NO_CLASS`."""
        labels = self._session.project.get_labels(candidate.scan_id)
        class_ids, _ = labels.look_up(np.array([candidate.point_index]))
        return int(class_ids[0])

    def _was_skipped(self, suggestion: Suggestion) -> bool:
        """Return whether `suggestion` is within `SKIP_SPACINGS` of a skipped point."""
        return any(
            np.linalg.norm(hit.cloud.get_positions(suggestion.point_index) - hit.position)
            <= SKIP_SPACINGS * hit.cloud.spacing
            for hit in self._skipped_hits
            if hit.cloud.id == suggestion.scan_id
        )


def _is_same_point(candidate: Suggestion | SuspectClick, question: Question) -> bool:
    """Return whether `candidate` and `question` refer to the same point of the same scan."""
    return (candidate.scan_id, candidate.point_index) == (question.scan_id, question.point_index)
