"""Manifests, by which `apply` distinguishes its finished outputs from other files.

A manifest is written just before its output files get their final names, so every output has one,
wherever a job is interrupted.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpg.atomic import write_atomically
from mpg.project import Scheme
from mpg.scans import ReadOptions
from mpg.scans.formats import compute_sha256
from mpg.workflows.export import ExportOptions, ExportTarget
from mpg.workflows.model_store import EXAMPLES_FILE_NAME, ModelCard
from mpg.workflows.settings import CARD_FILE_NAME, NETWORK_FILE_NAME

MANIFEST_DIRECTORY_NAME = ".mpg-receipts"


@dataclass(frozen=True)
class TileManifest:
    """Records which job and scan produced the output files of one tile."""

    job_hash: str  # from `compute_job_hash`
    scan_hash: str  # SHA-256 of the source file
    output_hashes: dict[str, str]  # SHA-256 by file name
    objects: dict[str, Any] = field(default_factory=dict)  # from `describe_tile_objects`

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Return the manifest in the file `path`, or None if it is missing or malformed."""
        try:
            stored = json.loads(path.read_bytes())
            objects = dict(stored.get("objects", {}))
            return cls(stored["job"], stored["scan"], dict(stored["copies"]), objects)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None

    def save(self, target: ExportTarget) -> None:
        """Write the manifest of `target` atomically."""
        with write_atomically(_get_manifest_path(target)) as temporary_path:
            stored = {"job": self.job_hash, "scan": self.scan_hash, "copies": self.output_hashes}
            objects = {"objects": self.objects} if self.objects else {}
            temporary_path.write_text(json.dumps(stored | objects, indent=1))


def list_manifests(output_directory: Path, job_hash: str) -> Iterator[TileManifest]:
    """Yield the manifests of one job in `output_directory`, in the order of their names."""
    for path in sorted((output_directory / MANIFEST_DIRECTORY_NAME).glob("*.json")):
        if (manifest := TileManifest.load(path)) and manifest.job_hash == job_hash:
            yield manifest


def compute_job_hash(
    model_directory: Path,
    options: ExportOptions,
    orientation: ReadOptions | None,
    scheme: Scheme | None = None,
    *,
    uses_images: bool = False,
    class_choices: dict[int, bool] | None = None,
) -> str:
    """Return a SHA-256 of everything but the scan that determines an output file.

    It covers the model's contents and not its path. `scheme` is included only if it produces other
    outputs than the model's own classes would.
    """
    file_hashes = [
        compute_sha256(model_directory / name)
        for name in (CARD_FILE_NAME, EXAMPLES_FILE_NAME, NETWORK_FILE_NAME)
        if (model_directory / name).exists()
    ]
    settings = options.to_json() | {"min_confidence": float(options.min_confidence)}
    del settings["overwrite"], settings["format"]  # The format is in the output's name.
    hash_inputs = [file_hashes, settings, (orientation or ReadOptions()).to_json()]
    if uses_images:
        hash_inputs.append({"image_features": True})
    if class_choices:
        hash_inputs.append({"object_classes": class_choices})
    if scheme is not None:
        card = ModelCard.load(model_directory)
        classes = _describe_classes(scheme, card.class_ids)
        if classes != _describe_classes(card.scheme, card.class_ids):
            hash_inputs.append(classes)
    return hashlib.sha256(json.dumps(hash_inputs, sort_keys=True).encode()).hexdigest()


def _describe_classes(scheme: Scheme, class_ids: list[int]) -> dict[str, object]:
    """Return the parts of `scheme` that affect the copies of a model with these `class_ids`."""
    return {
        "classes": [[label_class.id, label_class.name, label_class.code] for label_class in scheme],
        "outputs": scheme.resolve_ids(np.array(class_ids)).tolist(),
        "facade_codes": scheme.needs_las_offset,
    }


def find_conflicting_files(target: ExportTarget, job_hash: str) -> list[Path]:
    """Return the existing files of `target` that no manifest of this job lists.

    Unlike `verify_outputs`, this reads neither the scan nor the output files.
    """
    manifest = TileManifest.load(_get_manifest_path(target))
    listed_names = manifest.output_hashes if manifest and manifest.job_hash == job_hash else {}
    return [
        path for path in target.files if os.path.lexists(path) and path.name not in listed_names
    ]


def verify_outputs(
    target: ExportTarget, job_hash: str, scan_hash: str
) -> tuple[list[Path], list[Path]]:
    """Check the files of `target` against its manifest, and return (finished, conflicting).

    Conflicting files are those that this job did not produce from this scan. The finished list is
    empty unless every file in the manifest is intact and none conflicts.
    """
    manifest = TileManifest.load(_get_manifest_path(target))
    expected_hashes = {}
    if manifest and (manifest.job_hash, manifest.scan_hash) == (job_hash, scan_hash):
        expected_hashes = manifest.output_hashes
    existing = [path for path in target.files if os.path.lexists(path)]
    conflicting = [
        path
        for path in existing
        if path.name not in expected_hashes
        or not path.is_file()
        or compute_sha256(path) != expected_hashes[path.name]
    ]
    is_finished = len(existing) == len(expected_hashes) and not conflicting
    return existing if is_finished else [], conflicting


def _get_manifest_path(target: ExportTarget) -> Path:
    """Return the path of the manifest for `target`."""
    return target.path.parent / MANIFEST_DIRECTORY_NAME / f"{target.path.name}.json"
