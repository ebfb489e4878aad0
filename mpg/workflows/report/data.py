"""Collecting the contents of a delivery report as JSON-serialisable data."""

from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mpg.errors import ExportError, MpgError
from mpg.progress import Listener, Progress
from mpg.project import NO_CLASS, Origin, ScanEntry, Snapshot
from mpg.scans.formats import compute_sha256
from mpg.workflows.audit.accuracy import Assessment
from mpg.workflows.audit.histograms import LabelHistograms
from mpg.workflows.export import get_export_codes
from mpg.workflows.export.noise_points import load_noise_points
from mpg.workflows.model_store import ModelCard
from mpg.workflows.report.export_check import check_exported_file, find_exported_files
from mpg.workflows.settings import (
    find_last_model,
    get_last_gate,
    get_trained_revision,
    get_voxel_size,
)

REPORT_FORMAT = 1
MAX_ACTIVE_GAP_SECONDS = 120  # a longer gap between two actions does not count as working time
ORIGIN_GROUPS = {
    "clicked": (Origin.CLICK,),
    "painted": (Origin.STROKE,),
    "accepted": (Origin.ACCEPTED,),
    "imported": (Origin.IMPORTED, Origin.PROTECTED),
    "predicted": (Origin.NONE,),
}
ReportData = dict[str, Any]


def collect_report_data(
    snapshot: Snapshot,
    assessment: Assessment,
    edit_times: list[float],
    export_directory: Path | None,
    listener: Listener,
) -> ReportData:
    """Return the data of the report's JSON file. It has no directory names, as clients read it.

    Raises ExportError if the project is empty or `export_directory` holds none of its scans.
    """
    if not (snapshot.scans and len(snapshot.scheme)):
        raise ExportError("There is nothing to report yet. Add a scan and label some points.")
    for entry in snapshot.scans:
        entry.verify_file()
    exported_files = find_exported_files(snapshot, export_directory) if export_directory else {}
    if export_directory and not exported_files:
        raise ExportError(
            f"{export_directory} holds no copy of these scans. Export them there first."
        )
    scans, confidence_histograms = [], []
    for done_count, entry in enumerate(snapshot.scans):
        listener(Progress("Checking the scans", done_count, len(snapshot.scans)))
        (noise,) = load_noise_points(snapshot, [entry.id], listener)
        scan_histograms = LabelHistograms.from_scan(snapshot, entry, noise=noise)
        scans.append(
            _summarise_scan(snapshot, entry, scan_histograms, exported_files.get(entry.id))
        )
        confidence_histograms.append(scan_histograms.confidence_counts)
    listener(Progress("Checking the scans", 1, 1))
    data = {
        "report_format": REPORT_FORMAT,
        "version": version("mpg-annotator"),
        "made": datetime.now(UTC).isoformat(timespec="seconds"),
        "project": snapshot.paths.root.name.removesuffix(".mpg-project"),
        "points": sum(scan["points"] for scan in scans),
        "noise_points": sum(scan["noise_points"] for scan in scans),
        "origins": {
            name: sum(scan["origins"][name] for scan in scans) for name in scans[0]["origins"]
        },
        "classes": _summarise_classes(snapshot, scans),
        "scans": scans,
        "copies_checked": export_directory is not None,
        "accuracy": assessment.estimate and assessment.estimate.to_json(),
        "audits": [audit.to_json() for audit in assessment.audits],
        "confidence": snapshot.calibration.to_json()
        | {"histogram": np.sum(confidence_histograms, axis=0).tolist()},
        "work": _summarise_work(snapshot, edit_times),
        "settings": _summarise_settings(snapshot),
    }
    stale_warnings = filter(None, map(snapshot.describe_stale_prediction, snapshot.scans))
    return data | {"open_points": [*stale_warnings, *_list_caveats(data, assessment)]}


def _summarise_scan(
    snapshot: Snapshot, entry: ScanEntry, histograms: LabelHistograms, exported_path: Path | None
) -> ReportData:
    """Return a scan's metadata and label counts, and the check of its exported file if given."""
    header = entry.read_header()
    origins = {
        name: int(histograms.origin_counts[list(group)].sum())
        for name, group in ORIGIN_GROUPS.items()
    }
    return {
        "name": entry.name,
        "format": f"{header.format} {header.variant}".strip(),
        "points": entry.point_count,
        "noise_points": entry.point_count - int(histograms.class_counts.sum()),
        "crs": header.crs_name,
        "unit": header.unit and header.unit.name,
        "orientation": entry.orientation.to_json(),
        "sha256": compute_sha256(entry.path),
        "done": entry.is_done,
        "class_points": [
            int(histograms.class_counts[label_class.id]) for label_class in snapshot.scheme
        ],
        "origins": origins | {"unclassified": int(histograms.class_counts[NO_CLASS])},
        "copy": exported_path and check_exported_file(snapshot, entry, exported_path).to_json(),
    }


def _summarise_classes(snapshot: Snapshot, scans: list[ReportData]) -> list[ReportData]:
    """Return each class's codes, point count and click count, given the scans' summaries."""
    click_counts = Counter[int]()
    for labels in snapshot.labels.values():
        click_counts.update(labels.clicks.class_id.tolist())
    point_counts = np.sum([scan["class_points"] for scan in scans], axis=0).tolist()
    las_codes = get_export_codes(snapshot.scheme, ".las", native=False)
    return [
        {
            "id": label_class.id,
            "name": label_class.name,
            "colour": label_class.colour,
            "code": label_class.code,
            "las_code": las_codes[label_class.id],
            "points": point_count,
            "clicks": click_counts[label_class.id],
        }
        for label_class, point_count in zip(snapshot.scheme, point_counts)
    ]


def _summarise_work(snapshot: Snapshot, edit_times: list[float]) -> ReportData:
    """Return the counts of clicks, edits and audit answers, and the active time in seconds."""
    answer_times = [
        time for audit in snapshot.audits for time in audit.questions["time"].tolist() if time
    ]
    gaps = np.diff(np.sort(edit_times + answer_times))
    return {
        "clicks": sum(len(labels.clicks) for labels in snapshot.labels.values()),
        "edits": len(edit_times),
        "audit_answers": len(answer_times),
        "active_seconds": round(float(gaps[gaps <= MAX_ACTIVE_GAP_SECONDS].sum())),
    }


def _summarise_settings(snapshot: Snapshot) -> ReportData:
    """Return the voxel size, the last model's options and its gate decision, where they exist."""
    settings: ReportData = {"voxel_size": get_voxel_size(snapshot), "model": None, "gate": None}
    settings["uses_network"] = any(entry.evidence_name for entry in snapshot.scans)
    if model_directory := find_last_model(snapshot):
        is_current = get_trained_revision(snapshot) == snapshot.revision
        try:
            card = ModelCard.load(model_directory)
        except MpgError:  # The predictions remain valid if the model is damaged.
            return settings
        settings["model"] = {"effort": card.effort, "seed": card.seed, "is_current": is_current}
        if (decision := get_last_gate(snapshot)) and decision.run_name == model_directory.name:
            settings["gate"] = decision.gate.to_json() | {
                "words": decision.describe_decision(snapshot.scheme)
            }
    return settings


def _list_caveats(data: ReportData, assessment: Assessment) -> list[str]:
    """Return a sentence for each limitation of the report `data` that its reader should know."""
    scans, estimate = data["scans"], assessment.estimate
    caveats = []
    for scan in scans:
        if (export_check := scan["copy"]) and export_check["other_class"]:
            caveats.append(
                f"{export_check['name']} differs from the project at "
                f"{export_check['other_class']:,} points, so this report does not describe it. "
                "Export it again."
            )
        elif data["copies_checked"] and not export_check:
            caveats.append(f"No copy of {scan['name']} was found.")
    if any(scan["copy"] and scan["copy"]["left_unclassified"] for scan in scans):
        caveats.append(
            "The exported files leave low-confidence points unclassified, but the statistics "
            "include their predicted classes."
        )
    if estimate and estimate.skipped_fraction:
        worst_accuracy = estimate.accuracy.value * (1 - estimate.skipped_fraction)
        caveats.append(
            f"The auditor could not tell the class of about {estimate.skipped_fraction:.1%} of "
            f"the points. If all of those were wrong, the accuracy would be {worst_accuracy:.1%}."
        )
    if estimate and estimate.changed_count:
        caveats.append(
            f"The class of {estimate.changed_count:,} audited points has changed since they were "
            "sampled. Corrections aimed at those points would bias the accuracy upwards."
        )
    for audit in assessment.audits:
        unanswered_count = audit.question_count - audit.answered_count - audit.skipped_count
        if audit.exclusion_reason is None and unanswered_count:
            caveats.append(f"Audit {audit.id} was ended with {unanswered_count:,} questions left.")
    if unclassified_count := data["origins"]["unclassified"]:
        caveats.append(f"{unclassified_count:,} points have no class.")
    if noise_count := data["noise_points"]:
        caveats.append(
            f"{noise_count:,} points are noise in the source scans. They keep their noise code, "
            "and count towards no class."
        )
    if unused_names := [row["name"] for row in data["classes"] if not row["points"]]:
        caveats.append(f"No point is labelled {', '.join(unused_names)}.")
    if len({scan["crs"] for scan in scans}) > 1:
        caveats.append("The scans do not all name the same coordinate reference system.")
    return caveats
