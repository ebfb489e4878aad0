"""Import and export of clicks, classes, models, reports and classified scans."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from mpg.errors import LabelError
from mpg.progress import Event, Listener, Notice
from mpg.project import Scheme, Stroke
from mpg.tables import write_classes
from mpg.workflows.export import ExportOptions, check_not_source_path, plan_export, run_export
from mpg_annotator.model.controllers.editor import Editor, defer_until_edits_are_stored
from mpg_annotator.model.session import Session
from mpg_annotator.tasks.subprocess_call import run_in_subprocess

# The project setting that holds the last export's directory, relative to the project.
EXPORT_DIRECTORY_KEY = "export_folder"


class ImportExportController:
    """Runs imports and exports as tasks. It imports slow-loading workflows on first use."""

    def __init__(self, session: Session, editor: Editor) -> None:
        self._session, self._project, self._editor = session, session.project, editor

    @defer_until_edits_are_stored
    def export_scans(
        self, output_directory: Path, options: ExportOptions, scan_ids: Collection[int] | None
    ) -> None:
        """Export `scan_ids`, or all scans, from the current snapshot, ignoring later edits."""
        snapshot = self._session.snapshot

        def write_output(listener: Listener) -> list[Path]:
            """Plan and run the export, and return the paths of the written files."""
            plan = plan_export(snapshot, output_directory, options, scan_ids)
            point_count = sum(scan.entry.point_count for scan in plan.scans)
            return run_in_subprocess(partial(run_export, plan), point_count, "The export", listener)

        def report_files(files: list[Path]) -> None:
            """Show a message that names the exported `files`."""
            description = files[0].name if len(files) == 1 else f"{len(files)} files"
            self._session.show_message(f"Exported {description} to {output_directory}")

        self._session.tasks.start("Exporting", write_output, report_files)

    @property
    def default_report_path(self) -> str:
        """The report's path in the last export's directory if that exists, or else a bare name."""
        last_directory = self._project.settings.get(EXPORT_DIRECTORY_KEY)
        directory = (self._project.paths.root / str(last_directory)).resolve()
        return (
            str(directory / "report.html")
            if last_directory and directory.is_dir()
            else "report.html"
        )

    @defer_until_edits_are_stored
    def write_report(self, path: Path) -> None:
        """Write the report to `path`. It verifies the last export's files, if they still exist."""
        snapshot = self._session.snapshot
        edit_times = [edit.time for edit in self._project.history.undo_stack]
        last_directory = self._project.settings.get(EXPORT_DIRECTORY_KEY)

        def write_output(listener: Listener) -> object:
            """Write the report, in a subprocess if the scans are large."""
            from mpg.workflows.report import write_report
            from mpg.workflows.report.export_check import find_exported_files

            directory = snapshot.paths.root / str(last_directory)
            export_directory = (
                directory if last_directory and find_exported_files(snapshot, directory) else None
            )
            job = partial(write_report, snapshot, edit_times, path, export_directory)
            point_count = sum(entry.point_count for entry in snapshot.scans)
            return run_in_subprocess(job, point_count, "The report", listener)

        message = f"Wrote the report to {path}, and its JSON beside it"
        self._session.tasks.start(
            "Writing the report", write_output, lambda _: self._session.show_message(message)
        )

    def import_clicks(self, path: Path) -> None:
        """Read the clicks in the table at `path`, and store the new ones as one undo step."""
        snapshot = self._session.snapshot

        def read_file(listener: Listener) -> tuple[list[Stroke], Scheme]:
            """Return the file's clicks as strokes, and the scheme that they need."""
            from mpg.workflows.click_io import read_strokes

            def forward_event(event: Event) -> None:
                """Show a notice as a warning, and pass any other event to `listener`."""
                if isinstance(event, Notice):
                    self._session.show_warning(event.text)
                else:
                    listener(event)

            return read_strokes(snapshot, path, listener=forward_event)

        def record_clicks(strokes: list[Stroke], scheme: Scheme) -> None:
            """Store the clicks. Raises `LabelError` if the classes have changed since reading."""
            if self._project.scheme != snapshot.scheme:
                raise LabelError(
                    f"The classes changed while {path.name} was read. Import it again."
                )
            if strokes:
                self._project.edit(f"Import {path.name}", strokes, scheme)
            click_count = sum(len(stroke.point_indices) for stroke in strokes)
            self._session.show_message(f"Imported {click_count:,} new clicks")

        self._session.tasks.start(
            f"Reading {path.name}",
            read_file,
            lambda result: self._editor.queue_edit(partial(record_clicks, *result)),
        )

    def export_clicks(self, path: Path) -> None:
        """Write the project's clicks to the table at `path`, in the background."""
        snapshot = self._session.snapshot
        check_not_source_path(path, snapshot)

        def write_output(listener: Listener) -> int:
            """Write the clicks, and return their number."""
            from mpg.workflows.click_io import export_clicks

            return export_clicks(snapshot, path)

        self._session.tasks.start(
            f"Writing {path.name}",
            write_output,
            lambda count: self._session.show_message(f"Wrote {count:,} clicks to {path}"),
        )

    def export_classes(self, path: Path) -> None:
        """Write the class scheme to the table at `path`."""
        check_not_source_path(path, self._session.snapshot)
        write_classes(path, self._project.scheme)
        self._session.show_message(f"Wrote the classes to {path}")

    def import_model(self, model_path: Path) -> None:
        """Start the project from the model directory, or the trained project, at `model_path`."""

        def locate_model(listener: Listener) -> Callable[[], None]:
            """Find the model, and return the callback that starts the project from it."""
            from mpg.workflows.train.pretrained import find_model, start_from_model

            return partial(start_from_model, self._project, *find_model(model_path))

        def apply_model(start_project: Callable[[], None]) -> None:
            """Call `start_project`, and report the import."""
            start_project()
            self._session.show_message(
                "Imported the model and its classes. Correct its prediction with clicks."
            )

        self._session.tasks.start(
            "Reading the model",
            locate_model,
            lambda callback: self._editor.queue_edit(partial(apply_model, callback)),
        )
