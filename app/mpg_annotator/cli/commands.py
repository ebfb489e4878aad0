"""The list of `mpg` subcommands, and those that need no project. Each returns an exit status.

Typer takes a command's name, options and help from its function's name, parameters and docstring.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Exit, Option, Typer

from mpg.errors import ScanError
from mpg_annotator.cli import options as opt
from mpg_annotator.cli.delivery import dataset, elevations, merge, pack
from mpg_annotator.cli.project_commands import audit, export, remove, report, train

if TYPE_CHECKING:
    from mpg.scans import ReadOptions

app = Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    subcommand_metavar="[SCAN... | PROJECT | COMMAND ...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if --version was given."""
    if is_requested:
        from importlib.metadata import version

        print(f"mpg-annotator {version('mpg-annotator')}")
        raise Exit


@app.callback()
def mpg(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Label building scans from a few clicks.

    With scans, a project or nothing at all, mpg opens its window. The commands work without one.
    """


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Segment it into this folder, with no window.")
    ] = None,
    points: Annotated[int, Option(metavar="N", min=2000, max=500_000_000)] = 600_000,
    effort: opt.Effort = "standard",
    seed: opt.Seed = 0,
    overwrite: opt.Overwrite = False,
) -> int:
    """Open a generated street, with starter clicks."""
    from mpg.demo import Street
    from mpg.workflows.requests import TrainingOptions
    from mpg_annotator.cli.demo import open_demo, segment_demo

    if out is None:
        return open_demo(Street(points, seed))
    return segment_demo(Street(points, seed), out, TrainingOptions(effort, seed), overwrite)


def info(scans: opt.Scans, columns: opt.Columns = None, as_json: opt.Json = False) -> int:
    """Show the format, point count, CRS and fields of scans."""
    from mpg_annotator.cli.info import print_scan_info

    return 0 if print_scan_info(scans, as_json=as_json, columns=_parse_columns(columns)) else 1


def segment(
    scans: opt.Scans,
    out: opt.OutputDirectory,
    clicks: Annotated[Path | None, Option(metavar="FILE", help="CSV of scan,x,y,z,class.")] = None,
    labels: Annotated[
        list[Path] | None,
        Option(metavar="SCAN", help="Learn from this scan's non-zero classes. Repeat it for more."),
    ] = None,
    label_field: Annotated[
        str, Option(metavar="NAME", help="The field with the classes of --labels.")
    ] = "classification",
    classes: Annotated[Path | None, Option(metavar="FILE", help="CSV of code,name,colour.")] = None,
    effort: opt.Effort = "standard",
    suggest: Annotated[
        int, Option(metavar="N", min=0, help="List the most useful next clicks in suggestions.csv.")
    ] = 0,
    project: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the work as a project, for the window.")
    ] = None,
    replace_scans: Annotated[
        bool,
        Option("--replace-scans", help="Accept a changed scan of the project, without its labels."),
    ] = False,
    seed: opt.Seed = 0,
    voxel: opt.Voxel = None,
    steps: opt.Steps = None,
    device: opt.Device = "auto",
    engine: opt.Engine = "auto",
    image_features: opt.ImageFeatures = "auto",
    up_axis: opt.UpAxis = None,
    unit: opt.Unit = None,
    columns: opt.Columns = None,
    file_format: opt.Format = None,
    min_confidence: opt.MinConfidence = 0,
    per_class: opt.PerClass = False,
    evidence: opt.Evidence = False,
    label_origin: opt.LabelOrigin = False,
    instances: opt.Instances = False,
    overwrite: opt.Overwrite = False,
) -> int:
    """Classify scans from clicks or labelled scans."""
    _check_label_sources(clicks, labels)
    from mpg.workflows.export import ExportOptions
    from mpg.workflows.requests import TrainingOptions
    from mpg.workflows.segment import segment
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with ProgressReporter() as reporter:
        files = segment(
            scans,
            clicks,
            out,
            labels=labels or (),
            label_field=label_field,
            options=TrainingOptions(
                effort, seed, device, engine, steps, image_features=image_features
            ),
            export=ExportOptions(
                format=file_format,
                evidence=evidence,
                label_origin=label_origin,
                instances=instances,
                per_class=per_class,
                min_confidence=min_confidence,
            ),
            classes=classes,
            orientation=_build_orientation(up_axis, unit, columns),
            voxel_size=voxel,
            suggest=suggest,
            project=project,
            replace_scans=replace_scans,
            overwrite=overwrite,
            listener=reporter,
        )
    return reporter.report_outputs(files)


def apply(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="A result of mpg segment, or a project.")
    ],
    scans: opt.Scans,
    out: opt.OutputDirectory,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Label on a Dask cluster: tcp://HOST:8786.")
    ] = None,
    device: opt.Device = "auto",
    engine: opt.Engine = "auto",
    image_features: opt.ImageFeatures = "auto",
    up_axis: opt.UpAxis = None,
    unit: opt.Unit = None,
    columns: opt.Columns = None,
    file_format: opt.Format = None,
    min_confidence: opt.MinConfidence = 0,
    per_class: opt.PerClass = False,
    evidence: opt.Evidence = False,
    instances: opt.Instances = False,
    overwrite: opt.Overwrite = False,
) -> int:
    """Classify new scans with a trained model.

    Run it again to resume after an interruption.
    """
    from mpg.workflows.apply import apply_model
    from mpg.workflows.export import ExportOptions
    from mpg.workflows.requests import TrainingOptions
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    with ProgressReporter() as reporter:
        files = apply_model(
            model,
            scans,
            out,
            options=TrainingOptions(device=device, engine=engine, image_features=image_features),
            export=ExportOptions(
                format=file_format,
                evidence=evidence,
                per_class=per_class,
                min_confidence=min_confidence,
                instances=instances,
            ),
            orientation=_build_orientation(up_axis, unit, columns),
            scheduler=scheduler,
            overwrite=overwrite,
            listener=reporter,
        )
    return reporter.report_outputs(files)


def evaluate(
    truth: Annotated[list[Path], Argument(metavar="TRUTH", help="Scans with their true classes.")],
    clicks: Annotated[
        str | None, Option(metavar="N|P%", help="A total, or a percentage of points.")
    ] = None,
    labels: Annotated[
        list[Path] | None,
        Option(metavar="SCAN", help="A finished scan: learnt in full, not scored. Repeatable."),
    ] = None,
    strategy: Annotated[
        Literal["even", "proportional", "suggested", "corrective"],
        Option(help="How the simulated annotator chooses points."),
    ] = "even",
    test: Annotated[
        list[Path] | None, Option(metavar="SCAN...", help="Also score these, without clicks.")
    ] = None,
    label_field: Annotated[
        str, Option(metavar="NAME", help="The field with the true classes.")
    ] = "classification",
    unlabelled: Annotated[
        str, Option(metavar="CODE|none", help="The code that means no true class.")
    ] = "0",
    wrong: Annotated[
        float,
        Option(
            metavar="FRACTION",
            min=0,
            max=1,
            help="Label noise: the fraction of clicks with a wrong class.",
        ),
    ] = 0,
    effort: opt.Effort = "standard",
    seed: opt.Seed = 0,
    voxel: opt.Voxel = None,
    steps: opt.Steps = None,
    device: opt.Device = "auto",
    engine: opt.Engine = "auto",
    image_features: opt.ImageFeatures = "auto",
    up_axis: opt.UpAxis = None,
    unit: opt.Unit = None,
    columns: opt.Columns = None,
    plot: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            callback=opt.create_suffix_validator(".png", ".svg", ".pdf"),
            help="Draw mIoU against clicks.",
        ),
    ] = None,
    overwrite: opt.Overwrite = False,
    as_json: opt.Json = False,
) -> int:
    """Score the result of simulated clicks on labelled scans."""
    _check_label_sources(clicks, labels)
    from mpg.workflows.evaluate import evaluate
    from mpg.workflows.export.output_paths import check_overwrites
    from mpg.workflows.requests import TrainingOptions
    from mpg_annotator.cli.evaluation_table import format_evaluation
    from mpg_annotator.cli.progress_reporter import ProgressReporter

    if unlabelled.lower() != "none" and not unlabelled.isdecimal():
        raise BadParameter("give a class's code, or none.", param_hint="--unlabelled")
    check_overwrites([plot] if plot else [], overwrite=overwrite)
    with ProgressReporter(reserve_stdout=as_json) as reporter:
        result = evaluate(
            truth,
            0 if clicks is None else clicks,
            labels=labels or (),
            strategy=strategy,
            test=test or (),
            label_field=label_field,
            unlabelled=int(unlabelled) if unlabelled.isdecimal() else None,
            wrong=wrong,
            options=TrainingOptions(
                effort, seed, device, engine, steps, image_features=image_features
            ),
            voxel_size=voxel,
            orientation=_build_orientation(up_axis, unit, columns),
            listener=reporter,
        )
    print(json.dumps(result.to_json(), indent=2) if as_json else format_evaluation(result))
    if plot:
        result.plot(plot)
    return reporter.report_outputs([plot] if plot else [])


def doctor() -> int:
    """Check the GPU, OpenGL and system libraries."""
    from mpg_annotator.cli.doctor import run_checks

    return 0 if run_checks() else 1


def _check_label_sources(clicks: Path | str | None, labels: list[Path] | None) -> None:
    """Raise BadParameter if neither --clicks nor --labels is given."""
    if clicks is None and not labels:
        raise BadParameter("give --clicks, --labels or both.", param_hint="--clicks")


def _build_orientation(
    up_axis: opt.UpAxis, unit: float | None, columns: str | None
) -> "ReadOptions | None":
    """Combine --up-axis, --unit and --columns into read options, or None if none is given."""
    from mpg.scans import ReadOptions

    roles = _parse_columns(columns)
    return ReadOptions(up_axis or "z", unit, roles) if up_axis or unit or roles else None


def _parse_columns(text: str | None) -> tuple[str, ...] | None:
    """Parse the value of --columns into one role per column. Raises BadParameter if invalid."""
    from mpg.scans.columns import parse_columns

    try:
        return None if text is None else parse_columns(text)
    except ScanError as error:
        raise BadParameter(str(error), param_hint="--columns") from error


COMMANDS: list[Callable[..., int]] = [
    *(demo, info, segment, train, remove, apply, export, audit, report),
    *(elevations, dataset, pack, merge, evaluate, doctor),
]
COMMAND_NAMES = [command.__name__ for command in COMMANDS]
for command in COMMANDS:
    app.command()(command)
