"""The subcommands that train, change, export, audit and report on a saved project."""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from mpg_annotator.cli import options as opt


def train(
    project: opt.ProjectDirectory,
    effort: opt.Effort = "standard",
    afresh: Annotated[
        bool, Option("--afresh", help="Do not continue from the last model.")
    ] = False,
    seed: opt.Seed = 0,
    steps: opt.Steps = None,
    device: opt.Device = "auto",
    engine: opt.Engine = "auto",
    image_features: opt.ImageFeatures = "auto",
) -> int:
    """Train a saved project, as on a GPU server.

    For several GPUs: torchrun --standalone --nproc-per-node gpu --no-python mpg train PROJECT
    """
    from mpg.workflows.requests import TrainingOptions
    from mpg.workflows.train import train_saved_project
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with ProgressReporter() as reporter:
        options = TrainingOptions(
            effort, seed, device, engine, steps, image_features=image_features
        )
        if model := train_saved_project(project, options, afresh=afresh, listener=reporter):
            reporter.print_message(f"The model is {model}. Open the project, or export it.")
    return reporter.report_outputs([])


def remove(
    project: opt.ProjectDirectory,
    scans: Annotated[
        list[Path], Argument(metavar="SCAN", help="Paths or file names of the project's scans.")
    ],
) -> int:
    """Remove scans from a project.

    Their files stay, and their labels return if the same files are added again.
    """
    from mpg.project import Project
    from mpg.workflows.scan_removal import remove_scans

    with Project(project) as open_project:
        for entry in remove_scans(open_project, scans):
            print(f"Removed {entry.path} from {project}.")
    return 0


def export(
    project: opt.ProjectDirectory,
    out: opt.OutputDirectory,
    file_format: opt.Format = None,
    min_confidence: opt.MinConfidence = 0,
    per_class: opt.PerClass = False,
    evidence: opt.Evidence = False,
    label_origin: opt.LabelOrigin = False,
    instances: opt.Instances = False,
    native_codes: Annotated[
        bool, Option("--native-codes", help="Keep a facade preset's own codes in LAS.")
    ] = False,
    merged: Annotated[bool, Option("--merged", help="Write all scans as one file.")] = False,
    overwrite: opt.Overwrite = False,
) -> int:
    """Write a project's scans with their classes."""
    from mpg.project import Project
    from mpg.workflows.export import ExportOptions, export_project
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    options = ExportOptions(
        format=file_format,
        evidence=evidence,
        label_origin=label_origin,
        per_class=per_class,
        instances=instances,
        native_codes=native_codes,
        overwrite=overwrite,
        min_confidence=min_confidence,
    )
    with Project(project, read_only=True) as open_project, ProgressReporter() as reporter:
        if merged:
            from mpg.workflows.delivery.merged_cloud import export_merged_cloud  # loads numba

            files = export_merged_cloud(open_project.snapshot(), out, options, listener=reporter)
        else:
            files = export_project(open_project, out, options, listener=reporter)
    return reporter.report_outputs(files)


def audit(
    project: opt.ProjectDirectory,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE.csv",
            callback=opt.create_suffix_validator(".csv"),
            help="Write the open audit's questions, or else a new one's.",
        ),
    ] = None,
    count: Annotated[int, Option(metavar="N", help="Questions in a new audit.")] = 200,
    seed: opt.Seed = 0,
    answers: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Read the questions back, with classes.")
    ] = None,
    end: Annotated[bool, Option("--end", help="End the open audit, answered or not.")] = False,
    overwrite: opt.Overwrite = False,
) -> int:
    """Measure a project's accuracy on random points."""
    from mpg_annotator.cli.audit import export_audit_questions, import_answers, print_assessment

    if out and (answers or end):
        raise BadParameter("it cannot be combined with --answers or --end.", param_hint="--out")
    if out:
        return export_audit_questions(project, out, count, seed, overwrite=overwrite)
    if answers or end:
        return import_answers(project, answers, end=end)
    return print_assessment(project)


def report(
    project: opt.ProjectDirectory,
    out: Annotated[Path, Option(metavar="FILE.html", help="Its JSON is written beside it.")],
    exported: Annotated[
        Path | None, Option(metavar="DIR", help="Also check the copies that were exported there.")
    ] = None,
    overwrite: opt.Overwrite = False,
) -> int:
    """Write a report to deliver with the scans."""
    from mpg.project import Project
    from mpg.workflows.report import report_project
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with Project(project, read_only=True) as open_project, ProgressReporter() as reporter:
        files = report_project(
            open_project, out, export_directory=exported, overwrite=overwrite, listener=reporter
        )
    return reporter.report_outputs(files)
