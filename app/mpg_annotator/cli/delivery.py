"""The subcommands that write elevations and training sets, and pack and merge projects."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from mpg_annotator.cli import options as opt


def elevations(
    project: opt.ProjectDirectory, out: opt.OutputDirectory, overwrite: opt.Overwrite = False
) -> int:
    """Write each wall as true-to-scale images and a DXF."""
    from mpg.project import Project
    from mpg.workflows.delivery.elevation_export import export_elevations
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with Project(project, read_only=True) as open_project, ProgressReporter() as reporter:
        snapshot = open_project.snapshot()
        files = export_elevations(snapshot, out, overwrite=overwrite, listener=reporter)
    return reporter.report_outputs(files)


def dataset(
    project: opt.ProjectDirectory,
    out: opt.OutputDirectory,
    layout: Annotated[
        Literal["pointcept", "open3d-ml"], Option(help="The library that will load it.")
    ] = "pointcept",
    manual_only: Annotated[
        bool, Option("--manual-only", help="Give predicted points the ignore label.")
    ] = False,
    min_confidence: opt.MinConfidence = 0,
    all_scans: Annotated[
        bool, Option("--all-scans", help="Include the scans that are not marked as done.")
    ] = False,
    validation: Annotated[
        float,
        Option(metavar="FRACTION", callback=opt.validate_fraction, help="Of the scans."),
    ] = 0.2,
    seed: opt.Seed = 0,
    overwrite: opt.Overwrite = False,
) -> int:
    """Write a project's finished scans as a training set."""
    from mpg.project import Project
    from mpg.workflows.delivery.training_set import TrainingSetOptions, export_training_set
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    options = TrainingSetOptions(
        layout, manual_only, min_confidence, all_scans, validation, seed, overwrite
    )
    with Project(project, read_only=True) as open_project, ProgressReporter() as reporter:
        export_training_set(open_project.snapshot(), out, options, reporter)
    return reporter.report_outputs([out])


def merge(
    project: opt.ProjectDirectory,
    other: Annotated[Path, Argument(metavar="OTHER", help="A colleague's project.")],
    prefer_theirs: Annotated[
        bool, Option("--prefer-theirs", help="In a conflict, take the label of OTHER.")
    ] = False,
) -> int:
    """Merge a colleague's labels into a project.

    It is one undo step in the window. Conflicts are listed, and keep the project's own label.
    """
    from mpg.project import Project
    from mpg.workflows.teamwork import merge_project
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with Project(project) as open_project, ProgressReporter() as reporter:
        plan = merge_project(open_project, other, prefer_theirs=prefer_theirs, listener=reporter)
    print(plan.describe_changes())
    outcome = "took theirs" if prefer_theirs else "kept yours"
    for conflict in plan.conflicts:
        print(f"Conflict in {plan.describe_conflict(conflict)} ({outcome}).")
    return reporter.report_outputs([])


def pack(
    project: opt.ProjectDirectory,
    out: Annotated[Path, Option(metavar="FILE.zip", help="Extracted, it opens as a project.")],
    without_scans: Annotated[
        bool, Option("--without-scans", help="For a colleague who has the scans.")
    ] = False,
    overwrite: opt.Overwrite = False,
) -> int:
    """Pack a project and its scans for handover."""
    from mpg.project import Project
    from mpg.workflows.teamwork import pack_project
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with Project(project, read_only=True) as open_project, ProgressReporter() as reporter:
        path = pack_project(
            open_project.snapshot(),
            out,
            include_scans=not without_scans,
            overwrite=overwrite,
            listener=reporter,
        )
    return reporter.report_outputs([path])
