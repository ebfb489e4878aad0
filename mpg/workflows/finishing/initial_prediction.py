"""Reviewing a file's classes: they are pinned point by point, and the model learns from a sample.

Untouched points therefore keep the file's classes, and the model shows where it disagrees.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mpg.progress import Listener, ignore_event
from mpg.project import NO_CLASS, Edit, Origin, Project, ProjectPaths, ScanEntry, Scheme, Stroke
from mpg.project.labels import EXAMPLES_PER_STROKE
from mpg.project.pins import Pin
from mpg.scans.header import CLASS_FIELD
from mpg.workflows.finishing import check_no_locked_class, create_pin_edit
from mpg.workflows.label_import import (
    add_classes_for_codes,
    build_import_erasures,
    exclude_manual_points,
    iter_field_chunks,
    read_class_codes,
)

EXAMPLES_PER_CLASS = 10 * EXAMPLES_PER_STROKE  # shared among the scans, but a stroke for each
MAX_SAMPLED_FRACTION = 0.01  # of a class; from a denser sample the model would learn the errors


@dataclass(frozen=True)
class StoredField:
    """The classes of one scan's field, as a result that is stored but not yet pinned."""

    pin: Pin
    samples: Mapping[int, np.ndarray]  # by class id: random point indices, in random order


def load_initial_prediction(
    project: Project, scan_id: int, field: str = CLASS_FIELD, *, unlabelled: int | None = 0
) -> Edit:
    """Show the scan's codes in `field`, other than `unlabelled`, as its prediction, in one edit.

    A code that no class has gets a new class. Raises `LabelError` if no point has a class.
    """
    entry, codes = project.scans[scan_id], read_class_codes(project, scan_id, field)
    scheme, class_ids = add_classes_for_codes(project.scheme, codes, unlabelled, entry, field)
    stored = store_field(project.paths, field, class_ids, entry)
    edit = create_review_edit(project, f"Review {entry.name}", {scan_id: stored}, scheme)
    return project.record_edit(edit)


def store_field(
    paths: ProjectPaths,
    field: str,
    class_ids: Mapping[int, int],
    entry: ScanEntry,
    listener: Listener = ignore_event,
) -> StoredField:
    """Store the class id that `class_ids` gives each point's code. Any process may call this."""
    entry.verify_file()
    rng = np.random.default_rng(0)
    priorities = {class_id: np.empty(0) for class_id in {*class_ids.values()} - {NO_CLASS}}
    samples = {class_id: np.empty(0, np.int64) for class_id in priorities}
    point_counts = Counter[int]()

    def generate_class_ids() -> Iterator[np.ndarray]:
        """Yield the class ids of each chunk, keeping each class's lowest random priorities."""
        for start, codes, _ in iter_field_chunks(entry.read_header(), field, listener):
            chunk_ids = np.zeros(len(codes), np.int32)
            for code, class_id in class_ids.items():
                chunk_ids[codes == code] = class_id
            for class_id in priorities:
                points = start + np.flatnonzero(chunk_ids == class_id)
                point_counts[class_id] += len(points)
                merged = np.append(priorities[class_id], rng.random(len(points)))
                kept = merged.argsort()[:EXAMPLES_PER_CLASS]
                priorities[class_id] = merged[kept]
                samples[class_id] = np.append(samples[class_id], points)[kept]
            yield chunk_ids

    name = paths.result_store.add_point_classes(generate_class_ids(), entry.point_count)
    for class_id, point_count in point_counts.items():
        sample_count = max(EXAMPLES_PER_STROKE, int(MAX_SAMPLED_FRACTION * point_count))
        samples[class_id] = samples[class_id][:sample_count]
    return StoredField(Pin(name, field), samples)


def create_review_edit(
    project: Project, title: str, fields: Mapping[int, StoredField], scheme: Scheme
) -> Edit:
    """Return the edit that pins `fields`, by scan id, and replaces the scans' imported labels."""
    check_no_locked_class(project, "load a file's classes")
    strokes = build_import_erasures(project, fields)
    stroke_count = math.ceil(EXAMPLES_PER_CLASS / EXAMPLES_PER_STROKE / len(project.scans))
    for scan_id, stored in fields.items():
        for class_id, sample in stored.samples.items():
            points = exclude_manual_points(project, scan_id, sample)
            # The preview learns from every point of a stroke only if the stroke is this small.
            strokes += [
                Stroke(
                    scan_id, points[start : start + EXAMPLES_PER_STROKE], class_id, Origin.IMPORTED
                )
                for start in range(0, len(points), EXAMPLES_PER_STROKE)[:stroke_count]
            ]
    pins = {scan_id: stored.pin for scan_id, stored in fields.items()}
    return create_pin_edit(project, title, pins, strokes, scheme)
