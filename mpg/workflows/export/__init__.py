"""Exporting copies of a project's scans with their final labels."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mpg.errors import ExportError, MpgError
from mpg.progress import Listener, Notice, ignore_event
from mpg.project import Project, Snapshot
from mpg.scans.write import VerifiedCallback, write_scan
from mpg.tables import write_classes
from mpg.threads import map_in_threads
from mpg.workflows.export.codes import (
    build_code_table,
    find_conflicting_legend,
    get_export_codes,
    read_legend,
)
from mpg.workflows.export.fields import build_annotation
from mpg.workflows.export.options import DEFAULT_EXPORT_OPTIONS, ExportOptions, list_table_paths
from mpg.workflows.export.output_paths import (
    LEGEND_FILE_NAME,
    OBJECTS_FILE_NAME,
    check_output_paths,
    check_overwrites,
    get_file_identity,
    get_output_names,
)
from mpg.workflows.export.plan import ExportPlan, ExportTarget, ScanExport, build_legend

if TYPE_CHECKING:
    from mpg.workflows.objects import ObjectSet

__all__ = [
    "DEFAULT_EXPORT_OPTIONS",
    "ExportOptions",
    "ExportPlan",
    "ExportTarget",
    "ScanExport",
    "build_code_table",
    "build_legend",
    "check_destination",
    "check_not_source_path",
    "export_project",
    "export_scan",
    "find_conflicting_legend",
    "get_export_codes",
    "plan_export",
    "read_legend",
    "run_export",
]

NO_OBJECTS_NOTICE = (
    "No objects were found. Name a class such as window or door, or choose the classes to split "
    "in the window's Objects panel."
)
UNCALIBRATED_THRESHOLD_NOTICE = (
    "No audit has calibrated the confidence, so the threshold applies to an estimate."
)
# Only scans up to this size are written in parallel, because Ctrl-C cannot stop other threads.
MAX_PARALLEL_SCAN_POINTS = 500_000


def export_project(
    project: Project,
    out: Path,
    options: ExportOptions = DEFAULT_EXPORT_OPTIONS,
    *,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Export every scan of `project` to the directory `out`, and return the written files."""
    return run_export(plan_export(project.snapshot(), out, options), listener)


def check_destination(
    scans: Sequence[Path], output_directory: Path, options: ExportOptions = DEFAULT_EXPORT_OPTIONS
) -> None:
    """Raise ExportError now for output paths that the export would reject after training."""
    output_directory = Path(output_directory)
    names = get_output_names(scans, options.format, per_class=options.per_class)
    targets = [output_directory / name for name in names]
    tables = list_table_paths(output_directory, options)
    check_output_paths(output_directory, tables if options.per_class else targets + tables, scans)
    if options.per_class:
        prefixes = tuple(f"{target.stem}_class" for target in targets)
        targets = [path for path in output_directory.glob("*") if path.name.startswith(prefixes)]
    check_overwrites(targets + tables, overwrite=options.overwrite)


def check_not_source_path(table_path: Path, snapshot: Snapshot) -> None:
    """Raise ExportError if `table_path` is one of the project's scans, which can be CSV too."""
    if get_file_identity(table_path) in {get_file_identity(entry.path) for entry in snapshot.scans}:
        raise ExportError(f"{table_path.name} is one of the project's scans. Choose another name.")


def plan_export(
    snapshot: Snapshot,
    out: Path,
    options: ExportOptions = DEFAULT_EXPORT_OPTIONS,
    scan_ids: Collection[int] | None = None,
) -> ExportPlan:
    """Plan the export of `scan_ids`, or of all scans, to the directory `out`.

    Only headers are read, and nothing is written. Raises ExportError if there is nothing to export
    or a source scan would be replaced.
    """
    plan = ExportPlan(snapshot, Path(out), options)
    sources = [entry.path for entry in snapshot.scans]
    names = get_output_names(sources, options.format, per_class=options.per_class)
    for entry, name in zip(snapshot.scans, names):
        if scan_ids is None or entry.id in scan_ids:
            plan.add_scan(entry, plan.output_directory / name)
    if not plan.scans or not len(snapshot.scheme):
        raise ExportError("There is nothing to export yet. Add a scan and label some points.")
    _check_plan_paths(plan)
    if options.min_confidence and not snapshot.calibration.answer_count:
        plan.notes.append(UNCALIBRATED_THRESHOLD_NOTICE)
    return plan


def run_export(plan: ExportPlan, listener: Listener = ignore_event) -> list[Path]:
    """Write the files of `plan` and its legend, and return the scan files.

    Any thread may call this. If a scan fails, the others are written before ExportError is raised.
    """
    _check_plan_paths(plan)
    check_overwrites(plan.overwrites, overwrite=plan.options.overwrite)
    for message in (*plan.upgrades, *plan.notes):
        listener(Notice(message))
    object_set = _find_plan_objects(plan, listener) if plan.options.instances else None
    codes_by_scan = {}  # of the scans that were written
    written, failures, outdated = [], [], plan.find_outdated_files()
    are_small = all(scan.entry.point_count <= MAX_PARALLEL_SCAN_POINTS for scan in plan.scans)

    def try_export_scan(scan: ScanExport) -> list[Path] | MpgError:
        """Export one scan and return its files, or the error if it fails."""
        try:
            files = export_scan(plan, scan, listener, object_set=object_set)
        except MpgError as error:
            return error
        codes_by_scan[scan.entry.id] = scan.target.codes
        for path in outdated.get(scan.entry.id, ()):  # or their points would be there twice
            path.unlink(missing_ok=True)
        return files

    for outcome in (
        map_in_threads(try_export_scan, plan.scans)
        if are_small
        else map(try_export_scan, plan.scans)
    ):
        if isinstance(outcome, MpgError):
            failures.append(str(outcome))
        else:
            written += outcome
    if written:
        write_classes(plan.output_directory / LEGEND_FILE_NAME, plan.legend)
    if written and object_set:
        from mpg.workflows.objects.table import list_object_rows, write_object_rows

        rows = list_object_rows(object_set, plan.snapshot, codes_by_scan)
        write_object_rows(plan.output_directory / OBJECTS_FILE_NAME, rows)
    if failures:
        raise ExportError("\n".join(failures))
    return written


def export_scan(
    plan: ExportPlan,
    scan: ScanExport,
    listener: Listener,
    on_verified: VerifiedCallback | None = None,
    *,
    object_set: "ObjectSet | None" = None,
) -> list[Path]:
    """Write one scan of `plan`, replacing any existing output, and return its files.

    With `object_set`, each point also gets the id of its object.
    """
    scan.entry.verify_file()
    header, target = scan.entry.read_header(), scan.target
    annotation = build_annotation(plan, scan, header, object_set)
    files = write_scan(
        header,
        target.class_paths or target.path,
        annotation,
        listener,
        on_verified,
        scan.entry.orientation,
    )
    for unwritten_path in set(target.files) - set(files):  # An earlier export's file would mislead.
        unwritten_path.unlink(missing_ok=True)
    return files


def _check_plan_paths(plan: ExportPlan) -> None:
    """Raise ExportError if the files of `plan` cannot be written, or would replace a scan."""
    paths = plan.files + list_table_paths(plan.output_directory, plan.options)
    check_output_paths(plan.output_directory, paths, [entry.path for entry in plan.snapshot.scans])


def _find_plan_objects(plan: ExportPlan, listener: Listener) -> "ObjectSet":
    """Return the objects of the scans of `plan`, whole across any tiles that it leaves out."""
    from mpg.workflows.objects import find_objects  # It is slow to import.

    scan_ids = [scan.entry.id for scan in plan.scans]
    object_set = find_objects(plan.snapshot, scan_ids, include_adjacent=True, listener=listener)
    if not object_set.objects:
        listener(Notice(NO_OBJECTS_NOTICE))
    return object_set
