"""The composition root of the model: one project's session and all its controllers."""

from contextlib import ExitStack, suppress
from functools import partial

from PySide6.QtCore import QTimer

from mpg.errors import MpgError
from mpg.project import NO_CLASS, Project, ScanEntry
from mpg_annotator.model.controllers.audit import AuditController
from mpg_annotator.model.controllers.camera_controller import CameraController
from mpg_annotator.model.controllers.classes import ClassController
from mpg_annotator.model.controllers.clean_up import CleanUpController
from mpg_annotator.model.controllers.delivery import DeliveryController
from mpg_annotator.model.controllers.editor import Editor
from mpg_annotator.model.controllers.existing_classes import ExistingClassesController
from mpg_annotator.model.controllers.finish import FinishController
from mpg_annotator.model.controllers.import_export import ImportExportController
from mpg_annotator.model.controllers.markers import MarkerController
from mpg_annotator.model.controllers.object_selection import ObjectSelectionController
from mpg_annotator.model.controllers.objects import ObjectController
from mpg_annotator.model.controllers.open_scans import OpenScans
from mpg_annotator.model.controllers.preview_priority import PreviewPrioritiser
from mpg_annotator.model.controllers.repeats import RepeatController
from mpg_annotator.model.controllers.review import ReviewController
from mpg_annotator.model.controllers.scan_list import ScanListModel
from mpg_annotator.model.controllers.scene import Scene
from mpg_annotator.model.controllers.training import TrainingController
from mpg_annotator.model.controllers.viewpoints import ViewpointController
from mpg_annotator.model.session import Session
from mpg_annotator.model.view.serialisation import ViewState, parse_view, serialise_view

VIEW_KEY = "view"  # the project setting that holds the camera and the display
VIEW_SAVE_INTERVAL_MILLISECONDS = 10_000


class Workspace:
    """Builds the controllers of an open project. It owns `project`, which `close` closes."""

    def __init__(self, project: Project, *, auto_train: bool = True) -> None:
        self.project = project
        view = parse_view(project.settings.get(VIEW_KEY))
        session = Session(project, auto_train=auto_train, ignored_settings=[VIEW_KEY])
        self.session = session
        self.scan_list = ScanListModel(session)
        self.open_scans = OpenScans(
            session, self.scan_list, view.scan_ids, shows_neighbours=view.shows_neighbours
        )
        self.camera_controller = CameraController(session, view.camera)
        self.scene = Scene(session, self.open_scans, self.camera_controller, view.display)
        self.viewpoints = ViewpointController(session, self.open_scans, self.scene, view.scan_ids)
        self._preview_prioritiser = PreviewPrioritiser(session, self.scene)
        self.markers = MarkerController(session, self.scene)
        self.editor = Editor(session, self.scene)
        self.object_selection = ObjectSelectionController(session, self.scene, self.editor)
        self.repeats = RepeatController(session, self.scene, self.editor)
        self.objects = ObjectController(session, self.scene, self.editor)
        self.classes = ClassController(session, self.editor)
        self.finish = FinishController(session, self.open_scans, self.scene, self.editor)
        self.existing_classes = ExistingClassesController(session, self.scan_list, self.editor)
        self.review = ReviewController(session, self.open_scans, self.scene, self.editor)
        self.audit = AuditController(session, self.editor, self.review)
        self.training = TrainingController(session, self.scene)
        self.import_export = ImportExportController(session, self.editor)
        self.clean_up = CleanUpController(session, self.scene, self.editor)
        self.delivery = DeliveryController(session, self.scene, self.editor, self.review)
        self._timer = QTimer(session, interval=VIEW_SAVE_INTERVAL_MILLISECONDS)
        self._timer.timeout.connect(self._save_view)
        self._timer.start()

    @property
    def is_idle(self) -> bool:
        """Whether every edit is stored and rendered. The preview may still be running."""
        is_busy = self.editor.is_busy or self.scan_list.is_busy or self.existing_classes.is_checking
        is_busy = is_busy or self.object_selection.is_busy or self.objects.is_busy
        return self.scene.is_idle and not (is_busy or self.review.disagreements.is_busy)

    def handle_class_key(self, key: str) -> None:
        """Select the class whose shortcut is `key`, if there is one."""
        for label_class in self.project.scheme:
            if label_class.key == key:
                self.select_class(label_class.id)

    def select_class(self, class_id: int) -> None:
        """Make a class the active one, and answer the open question, if any, with it."""
        self.editor.select_class(class_id)
        if self.audit.question_index is None:
            self.review.answer_question(class_id)
        else:
            self.audit.answer_question(class_id)

    def skip_question(self) -> None:
        """Answer an audit question as "cannot tell", or else show the next suggestion."""
        if self.audit.question_index is None:
            self.review.show_next_suggestion()
        else:
            self.audit.answer_question(NO_CLASS)

    def undo(self) -> None:
        """Undo the last answer if an audit is open, or else the last edit."""
        if self.project.open_audit:
            self.audit.undo_answer()
        else:
            self.editor.undo()

    def set_scan_done(self, done: bool) -> None:
        """Freeze the current scan and select the next one or, with `done` false, unfreeze it."""

        def mark_scan(entry: ScanEntry) -> None:
            """Set whether `entry` is done and, if it is, select the next unfinished scan."""
            self.scan_list.set_done(entry.id, done)
            if done:
                self.session.show_message(
                    f"{entry.name} is done: its labels and prediction are frozen."
                )
                self.open_scans.select_adjacent_scan(1, skip_done=True)

        if self.open_scans.current_entry:
            self.editor.queue_edit(partial(mark_scan, self.open_scans.current_entry))

    def close(self) -> None:
        """Save the view, finish pending edits, stop all background work and close the project."""
        self._timer.stop()
        with ExitStack() as stack:
            for component in (
                self.scan_list,
                self.session,
                self.scene,
                self.camera_controller,
                self.review.disagreements,
                self.existing_classes,
                self.object_selection,
                self.objects,
                self.editor,
            ):
                stack.callback(component.close)  # They run in reverse order.
            self._save_view()

    def _save_view(self) -> None:
        """Store the view in the project's settings if it has changed."""
        view = ViewState(
            self.viewpoints.framed_scan_ids,
            self.open_scans.shows_neighbours,
            self.scene.camera,
            self.scene.display,
        )
        stored = serialise_view(view)
        if view.scan_ids and stored != self.project.settings.get(VIEW_KEY):
            with suppress(MpgError):  # A full disk is reported when an edit cannot be stored.
                self.project.set_setting(VIEW_KEY, stored)
