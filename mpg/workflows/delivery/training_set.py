"""Exporting labelled scans as a data set for Pointcept or Open3D-ML."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.lib.format import dtype_to_descr, write_array_header_1_0

from mpg.atomic import replace_atomically
from mpg.errors import ExportError, translate_write_errors
from mpg.progress import Listener, Notice, Progress, ignore_event
from mpg.project import NO_CLASS, Origin, ScanEntry, Snapshot
from mpg.scans import Scan
from mpg.scans.formats import read_chunks
from mpg.tables import ClassRow, write_classes
from mpg.workflows.export.noise import get_preserved_codes, get_preserved_mask, read_noise_codes
from mpg.workflows.export.output_paths import (
    check_output_paths,
    check_overwrites,
    get_output_names,
)

Layout = Literal["pointcept", "open3d-ml"]
MANIFEST_FILE_NAME, CLASS_TABLE_FILE_NAME = "mpg_dataset.json", "classes.csv"
SPLITS = ("train", "val")
IGNORE_LABELS = {"pointcept": -1, "open3d-ml": 0}  # each library's own; class ids follow it
Arrays = dict[str, np.ndarray]  # by the names that Pointcept gives them


@dataclass(frozen=True)
class TrainingSetOptions:
    """Selects the layout, scans and labels of a training set."""

    layout: Layout = "pointcept"
    manual_only: bool = False  # give every predicted point the ignore label
    min_confidence: float = 0.0  # less confident predictions get the ignore label
    all_scans: bool = False  # include the scans that are not marked as done
    validation_fraction: float = 0.2  # of the scans
    seed: int = 0  # of the split
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.layout not in IGNORE_LABELS:
            raise ExportError(f"layout must be pointcept or open3d-ml; got {self.layout!r}.")
        for name in ("min_confidence", "validation_fraction"):
            if not 0 <= getattr(self, name) <= 1:
                raise ExportError(f"{name} must be from 0 to 1; got {getattr(self, name)}.")


def export_training_set(
    snapshot: Snapshot,
    out: Path | str,
    options: TrainingSetOptions | None = None,
    listener: Listener = ignore_event,
) -> list[Path]:
    """Write the finished scans as a training set in the directory `out`, and return its parts."""
    out, options = Path(out), options or TrainingSetOptions()
    entries = select_scans(snapshot, options)
    targets = [out / name for name in (*SPLITS, CLASS_TABLE_FILE_NAME, MANIFEST_FILE_NAME)]
    _check_targets(snapshot, out, targets, overwrite=options.overwrite)
    for warning in filter(None, map(snapshot.describe_stale_prediction, entries)):
        if not options.manual_only:
            listener(Notice(warning))
    attributes = {"rgb", "intensity"}  # A network needs the same inputs from every scan.
    for entry in entries:
        scan = snapshot.paths.open_scan(entry, listener)
        attributes = {name for name in attributes if getattr(scan, name) is not None}
    file_names = get_output_names([entry.path for entry in entries], "ply")
    splits = _assign_splits(len(entries), options)
    scan_records: list[dict[str, object]] = []
    with translate_write_errors(out), ExitStack() as stack:
        train, val, class_table, manifest = (
            stack.enter_context(replace_atomically(target)) for target in targets
        )
        directories = dict(zip(SPLITS, (train, val)))
        for directory in directories.values():
            directory.mkdir()
        for entry, file_name, split in zip(entries, file_names, splits):
            listener(Progress("Writing the training set", len(scan_records), len(entries)))
            scan = snapshot.paths.open_scan(entry)
            name = Path(file_name).stem.lstrip(".") or str(entry.id)  # loaders skip hidden files
            chunks = _iter_arrays(snapshot, entry, scan, attributes, options)
            _write_scan(directories[split] / name, chunks, int(scan.usable.sum()), options.layout)
            origin = scan.frame.origin.tolist()
            scan_records.append(
                {"name": name, "source": entry.name, "split": split, "origin": origin}
            )
        _write_metadata(snapshot, options, attributes, scan_records, class_table, manifest)
    listener(Progress("Writing the training set", 1, 1))
    return targets


def select_scans(snapshot: Snapshot, options: TrainingSetOptions) -> list[ScanEntry]:
    """Return the scans of the training set. Raises ExportError if there is none."""
    entries = [entry for entry in snapshot.scans if entry.is_done or options.all_scans]
    if not entries or not len(snapshot.scheme):
        raise ExportError(
            "No labelled scan is marked as done. Mark the finished ones in the window, or "
            "include every scan (--all-scans)."
        )
    return entries


def _check_targets(
    snapshot: Snapshot, out: Path, targets: Sequence[Path], *, overwrite: bool
) -> None:
    """Raise ExportError unless `targets` are absent, or an earlier set that may be replaced."""
    sources = [entry.path for entry in snapshot.scans]
    check_output_paths(out, targets[len(SPLITS) :], sources)
    check_overwrites(targets, overwrite=overwrite)
    for directory in filter(Path.exists, targets[: len(SPLITS)]):
        has_other_files = any(p.is_file() and p.suffix != ".npy" for p in directory.rglob("*"))
        if has_other_files or not (out / MANIFEST_FILE_NAME).is_file():
            raise ExportError(
                f"{directory} is not only an earlier training set, so it is not replaced. "
                "Choose another output directory."
            )


def _assign_splits(scan_count: int, options: TrainingSetOptions) -> list[str]:
    """Return each scan's split. Training gets a scan at least, and so does validation if asked."""
    requested_count = max(round(options.validation_fraction * scan_count), 1)
    validation_count = min(requested_count, scan_count - 1) if options.validation_fraction else 0
    ranks = np.random.default_rng(options.seed).permutation(scan_count)
    return ["val" if rank < validation_count else "train" for rank in ranks]


def _iter_arrays(
    snapshot: Snapshot,
    entry: ScanEntry,
    scan: Scan,
    attributes: set[str],
    options: TrainingSetOptions,
) -> Iterator[Arrays]:
    """Yield the arrays of the scan's usable points in chunks. Noise gets the ignore label."""
    scheme, header, labeller = snapshot.scheme, entry.read_header(), snapshot.create_labeller(entry)
    ignore_label = IGNORE_LABELS[options.layout]
    label_of_class = np.full(scheme.last_id + 1, ignore_label, np.int16)
    label_of_class[[label_class.id for label_class in scheme]] += np.arange(
        1, len(scheme) + 1, dtype=np.int16
    )
    noise_codes = get_preserved_codes(header, scheme, [label_class.code for label_class in scheme])
    for point_slice, chunk in read_chunks(header):
        is_usable = scan.usable[point_slice]
        points = point_slice.start + np.flatnonzero(is_usable)
        labelling = labeller(points)
        is_kept = labelling.confidence >= options.min_confidence
        if options.manual_only:
            is_kept &= labelling.origin != Origin.NONE
        if noise_codes:
            source_codes = read_noise_codes(header, chunk, noise_codes)[is_usable]
            is_kept &= ~get_preserved_mask(source_codes, labelling.origin)
        class_ids = np.where(is_kept, labelling.class_id, NO_CLASS)
        arrays = {"coord": scan.xyz[points], "segment": label_of_class[class_ids]}
        if scan.rgb is not None and "rgb" in attributes:
            arrays["color"] = scan.rgb[points]
        if scan.intensity is not None and "intensity" in attributes:
            strength = np.interp(scan.intensity[points], scan.intensity_range, (0, 1))
            arrays["strength"] = strength.astype(np.float32)[:, None]
        yield arrays


def _write_scan(stem: Path, chunks: Iterator[Arrays], point_count: int, layout: Layout) -> None:
    """Write a directory `stem` of one file per array or, for Open3D-ML, one table `stem`.npy."""
    files: dict[Path, IO[bytes]] = {}
    with ExitStack() as stack:
        for arrays in chunks:
            if layout == "pointcept":
                outputs = {stem / f"{name}.npy": array for name, array in arrays.items()}
            else:
                table = np.column_stack(list(arrays.values())).astype(np.float32)
                outputs = {stem.with_name(f"{stem.name}.npy"): table}
            for path, array in outputs.items():
                if path not in files:
                    path.parent.mkdir(exist_ok=True)
                    files[path] = stack.enter_context(path.open("wb"))
                    shape, descr = (point_count, *array.shape[1:]), dtype_to_descr(array.dtype)
                    header = {"descr": descr, "fortran_order": False, "shape": shape}
                    write_array_header_1_0(files[path], header)
                files[path].write(array.tobytes())


def _write_metadata(
    snapshot: Snapshot,
    options: TrainingSetOptions,
    attributes: set[str],
    scan_records: list[dict[str, object]],
    class_table_path: Path,
    manifest_path: Path,
) -> None:
    """Write the class table, and the manifest with what a loader's configuration needs."""
    ignore_label = IGNORE_LABELS[options.layout]
    rows = [
        ClassRow(label_class.name, label, label_class.colour)
        for label, label_class in enumerate(snapshot.scheme, ignore_label + 1)
    ]
    write_classes(class_table_path, rows)
    features = {"rgb": "color", "intensity": "strength"}
    manifest = {
        "layout": options.layout,
        "ignore_label": ignore_label,
        "label_to_names": {row.code: row.name for row in rows},
        "features": [name for attribute, name in features.items() if attribute in attributes],
        "manual_only": options.manual_only,
        "min_confidence": options.min_confidence,
        "scans": scan_records,
    }
    manifest_path.write_text(json.dumps(manifest, indent=1))
