"""Writing the delivery report: a self-contained HTML file, and the same data as JSON."""

import json
import math
import os
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from mpg.atomic import write_atomically
from mpg.errors import ExportError, translate_write_errors
from mpg.progress import Listener, Progress, ignore_event
from mpg.project import Project, Snapshot
from mpg.project.calibration import HIGH_CONFIDENCE
from mpg.workflows.audit.accuracy import assess_accuracy
from mpg.workflows.export.output_paths import check_overwrites
from mpg.workflows.report.data import MAX_ACTIVE_GAP_SECONDS, collect_report_data
from mpg.workflows.report.images import render_scan_images
from mpg.workflows.report.walls import compute_wall_totals, list_wall_caveats, summarise_walls

MAX_RENDERED_SCANS = 24  # evenly spaced in the project's scan list
MAX_HEADLINE_MARGIN = 0.075  # half the width of the widest 95% interval that is headlined


def report_project(
    project: Project,
    out: Path | str,
    *,
    export_directory: Path | None = None,
    overwrite: bool = False,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Write the HTML report `out` and its JSON file, and return both paths.

    With `export_directory`, the exported files in it are checked against the project.
    """
    check_overwrites([Path(out)], overwrite=overwrite)
    edit_times = [edit.time for edit in project.history.undo_stack]
    return write_report(project.snapshot(), edit_times, Path(out), export_directory, listener)


def write_report(
    snapshot: Snapshot,
    edit_times: list[float],
    html_path: Path,
    export_directory: Path | None = None,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Write the report of `snapshot` to `html_path` and a JSON file, and return both paths.

    `edit_times` are the Unix times of the project's edits. An existing `html_path` is replaced, but
    a JSON file only if it is a report. Any thread may call this.
    """
    json_path = _get_json_path(html_path)
    assessment = assess_accuracy(snapshot)
    data = collect_report_data(snapshot, assessment, edit_times, export_directory, listener)
    data["walls"], wall_images = summarise_walls(snapshot, listener)
    data["wall_totals"] = compute_wall_totals(data["walls"])
    data["open_points"] += list_wall_caveats(data["walls"])
    stride = math.ceil(len(snapshot.scans) / MAX_RENDERED_SCANS)
    rendered_scans = snapshot.scans[::stride]
    scan_images = []
    for done_count, entry in enumerate(rendered_scans, 1):
        scan_images.append((entry.name, render_scan_images(snapshot, entry)))
        listener(Progress("Drawing the scans", done_count, len(rendered_scans)))
    template = _create_template_environment().from_string(
        (files("mpg_resources") / "report.html").read_text("utf-8")
    )
    page = template.render(
        data,
        assessment=assessment,
        scan_images=scan_images,
        wall_images=wall_images,
        max_headline_margin=MAX_HEADLINE_MARGIN,
        high_confidence=HIGH_CONFIDENCE,
        max_gap_seconds=MAX_ACTIVE_GAP_SECONDS,
    )
    with (
        translate_write_errors(html_path),
        write_atomically(html_path) as temporary_html,
        write_atomically(json_path) as temporary_json,
    ):
        temporary_html.write_text(page, "utf-8", errors="replace")
        temporary_json.write_text(json.dumps(data, indent=1))
    return [html_path, json_path]


def _get_json_path(html_path: Path) -> Path:
    """Return the path of the JSON file beside `html_path`.

    Raises ExportError if `html_path` is not an HTML file name, or another JSON file is there.
    """
    if html_path.suffix.lower() not in (".html", ".htm") or html_path.is_dir():
        raise ExportError(
            f"{html_path} is not a valid report name. Choose a file that ends in .html."
        )
    if os.path.lexists(json_path := html_path.with_suffix(".json")):
        with suppress(OSError), json_path.open("rb") as file:
            if b'"report_format"' in file.read(32):
                return json_path
        raise ExportError(f"{json_path} exists and is not a report. Choose another name.")
    return json_path


def _create_template_environment() -> Environment:
    """Create a Jinja environment that escapes all values and raises on undefined names."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "count": "{:,}".format,
        "area": "{:,.1f}".format,
        "percent": "{:.1%}".format,
        "base64": lambda data: b64encode(data).decode(),
        "date": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC",
    }
    return environment
