"""`mpg audit`: exporting questions, importing answers and printing the accuracy."""

from pathlib import Path

from mpg.errors import LabelError
from mpg.project import Project
from mpg.project.calibration import CALIBRATION_KEY
from mpg.workflows.audit import draw_audit, fit_calibration
from mpg.workflows.audit.accuracy import assess_accuracy
from mpg.workflows.audit.csv_io import UNKNOWN_ANSWER, read_answers, write_questions
from mpg.workflows.export.output_paths import check_overwrites
from mpg_annotator.cli.progress_reporter import ProgressReporter


def export_audit_questions(
    project_directory: Path, output_path: Path, count: int, seed: int, *, overwrite: bool
) -> int:
    """Write the open audit's questions as CSV, first drawing `count` if no audit is open."""
    check_overwrites([output_path], overwrite=overwrite)
    with Project(project_directory) as project, ProgressReporter() as reporter:
        snapshot = project.snapshot()
        audit = project.open_audit or draw_audit(snapshot, count, seed, reporter)
        write_questions(snapshot, audit, output_path)
        if project.open_audit is None:
            project.begin_audit(audit)
    print(
        f"Wrote {len(audit.questions):,} questions to {output_path}. Give each its class, or "
        f"{UNKNOWN_ANSWER} if in doubt,\nand read them back with --answers. Until then the "
        "labelling is frozen."
    )
    return 0


def import_answers(project_directory: Path, answers_path: Path | None, *, end: bool) -> int:
    """Record any answers in the open audit, end it if `end`, recalibrate and print the accuracy."""
    with Project(project_directory) as project, project.commit_atomically():
        if (audit := project.open_audit) is None:
            raise LabelError(f"{project_directory} has no open audit. Start one with --out.")
        project.record_answers(
            read_answers(answers_path, audit, project.scheme) if answers_path else {}, end=end
        )
        project.set_setting(CALIBRATION_KEY, fit_calibration(project.snapshot()).to_json())
    return print_assessment(project_directory)


def print_assessment(project_directory: Path) -> int:
    """Print the audited accuracy, and each class's precision and recall. Return exit status 0."""
    with Project(project_directory, read_only=True) as project:
        assessment = assess_accuracy(project.snapshot())
    print(assessment)
    if estimate := assessment.estimate:
        print(f"{'Precision (95% interval)':26}{'Recall':26}Class")
        for class_accuracy in estimate.classes:
            cells = (
                f"{proportion or 'no answers'!s:26}"
                for proportion in (class_accuracy.precision, class_accuracy.recall)
            )
            print(*cells, class_accuracy.label_class.name, sep="")
    return 0
