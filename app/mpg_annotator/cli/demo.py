"""`mpg demo`: opening the generated street in the window, or segmenting it."""

from pathlib import Path

from mpg.demo import Street, write_demo
from mpg.workflows.export.output_paths import check_overwrites
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.segment import segment
from mpg_annotator.cli.gui_launcher import check_desktop, open_window
from mpg_annotator.cli.progress_reporter import ProgressReporter


def open_demo(street: Street) -> int:
    """Open the demo project in the window. It persists, so clicks are kept between runs."""
    check_desktop()

    from mpg_annotator.project_locations import ensure_demo_project  # It loads Qt.

    with ProgressReporter() as reporter:
        project_directory = ensure_demo_project(street, reporter)
    print(f"The demo is kept in {project_directory.parent}. Delete that folder to start it again.")
    return open_window([project_directory])


def segment_demo(
    street: Street, output_directory: Path, options: TrainingOptions, overwrite: bool
) -> int:
    """Write the demo's files to `output_directory`/input, and segment them without a window."""
    input_directory = output_directory / "input"
    check_overwrites([input_directory], overwrite=overwrite)
    with ProgressReporter() as reporter:
        demo = write_demo(input_directory, street, reporter)
        files = segment(
            [demo.scan],
            demo.clicks,
            output_directory,
            options=options,
            classes=demo.classes,
            overwrite=overwrite,
            listener=reporter,
        )
    return reporter.report_outputs(files)
