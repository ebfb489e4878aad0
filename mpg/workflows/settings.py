"""Typed access to the settings that workflows store in a project.

Project files are untrusted, so a malformed setting is treated as absent.
"""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mpg.errors import LabelError
from mpg.project import NO_CLASS, Project, ScanEntry, Scheme, Snapshot, revisions
from mpg.workflows.events import GateDecided
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.voxel_plan import VoxelPlan

VOXEL_SIZE_KEY = "voxel_size"
VOXEL_BASIS_KEY = "voxel_basis"  # the plan and the units of its scans, unless the size is fixed
LAST_RUN_KEY = "last_run"
LAST_GATE_KEY = "last_gate"
IMAGE_FEATURES_KEY = "image_features"  # False once the user has switched them off
STARTING_MODEL_KEY = revisions.STARTING_MODEL_KEY
UNIT_CHECK_SCAN_COUNT = 8  # a unit change in one of this many first scans invalidates the plan
CARD_FILE_NAME, NETWORK_FILE_NAME = "model.json", "network.safetensors"

_RUN_NAME_PATTERN = re.compile(r"[0-9]{6}")


@dataclass(frozen=True)
class LastRun:
    """The last finished training run, as the setting `LAST_RUN_KEY` stores it."""

    name: str | None  # its directory in `runs`
    revision: int | None  # of the labels that it was trained on
    network_run_name: str | None = None  # the last run with a network, if this one has none

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        network = {"network": self.network_run_name} if self.network_run_name else {}
        return {"name": self.name, "revision": self.revision, **network}


def get_last_run(project: Project | Snapshot) -> LastRun | None:
    """Return the last finished run, if any. A stored field of the wrong type reads as None."""
    stored = project.settings.get(LAST_RUN_KEY)
    if not isinstance(stored, dict):
        return None
    name, revision, network = stored.get("name"), stored.get("revision"), stored.get("network")
    return LastRun(
        name if isinstance(name, str) else None,
        revision if isinstance(revision, int) else None,
        network if isinstance(network, str) else None,
    )


def get_voxel_size(project: Project | Snapshot) -> float | None:
    """Return the finest voxel size of the plan in metres, or None if there is no plan."""
    plan = get_voxel_plan(project)
    return plan.finest_size if plan else None


def set_voxel_size(project: Project, size: float) -> None:
    """Fix the voxel size of every scan at `size` metres, whatever its spacing and labels."""
    project.set_setting(VOXEL_SIZE_KEY, size)
    project.set_setting(VOXEL_BASIS_KEY, None)


def get_voxel_plan(project: Project | Snapshot) -> VoxelPlan | None:
    """Return the stored voxel plan, or None if there is none or its scans have changed."""
    size, basis = project.settings.get(VOXEL_SIZE_KEY), project.settings.get(VOXEL_BASIS_KEY)
    if not (isinstance(size, int | float) and 0 < size < np.inf):
        return None
    with suppress(LookupError, TypeError, AttributeError, ValueError):
        is_measured = basis is not None and basis["size"] == size
        if is_measured and STARTING_MODEL_KEY not in project.settings:
            return _parse_measured_plan(project, basis)
    return VoxelPlan((size,), is_fixed=True)


def _parse_measured_plan(project: Project | Snapshot, basis: Any) -> VoxelPlan | None:
    """Return the plan in `basis`, or None if its scans changed units or were all removed."""
    units = _get_scan_units(project)
    is_rescaled = any(basis["units"].get(key, unit) != unit for key, unit in units.items())
    first_scan_id = int(next(iter(units), 0))
    if is_rescaled or first_scan_id > basis["last_scan"]:
        return None
    if "plan" in basis:
        return VoxelPlan.from_json(basis["plan"])
    # Format 1 measured one size for all scans. Those with results keep it.
    pinned_ids = frozenset(
        scan.id for scan in _get_scans(project) if scan.prediction_name or scan.evidence_name
    )
    return VoxelPlan((basis["size"],), pinned_scan_ids=pinned_ids)


def get_trained_revision(project: Project | Snapshot) -> int | None:
    """Return the label revision that the last finished model was trained on, if there is one."""
    run = get_last_run(project)
    return run.revision if run else None


def find_last_model(project: Project | Snapshot) -> Path | None:
    """Return the directory of the last finished model, or else of the starting model, or None."""
    run = get_last_run(project)
    return find_model_directory(project, run.name if run else None) or find_starting_model(project)


def find_last_network(project: Project | Snapshot) -> Path | None:
    """Return the directory of the last model that has network weights, or None."""
    run = get_last_run(project)
    run_names = [run.name, run.network_run_name] if run else []
    for run_name in (*run_names, project.settings.get(STARTING_MODEL_KEY)):
        model = find_model_directory(project, run_name)
        if model and (model / NETWORK_FILE_NAME).is_file():
            return model
    return None


def get_last_gate(snapshot: Snapshot) -> GateDecided | None:
    """Return the gate decision of the last training run, or None if it is absent or malformed."""
    with suppress(LookupError, TypeError, ValueError):
        return GateDecided.from_json(snapshot.settings[LAST_GATE_KEY])
    return None


def find_starting_model(project: Project | Snapshot) -> Path | None:
    """Return the directory of the pretrained model that the project started from, or None."""
    return find_model_directory(project, project.settings.get(STARTING_MODEL_KEY))


def are_image_features_enabled(project: Project | Snapshot, options: TrainingOptions) -> bool:
    """Return whether image features are on, which for "auto" is the project's stored switch."""
    if options.image_features == "auto":
        return project.settings.get(IMAGE_FEATURES_KEY) is not False
    return options.image_features == "on"


def can_train(snapshot: Snapshot) -> bool:
    """Return whether at least two classes have labels or come from the starting model."""
    return len(_find_two_labelled_classes(snapshot)) >= 2


def check_trainable(snapshot: Snapshot) -> None:
    """Raise `LabelError` unless `can_train(snapshot)`."""
    check_two_classes(_find_two_labelled_classes(snapshot), snapshot.scheme)


def check_two_classes(class_ids: Collection[int], scheme: Scheme) -> None:
    """Raise `LabelError` if there are fewer than two `class_ids`."""
    if len(class_ids) < 2:
        names = [scheme[class_id].name for class_id in class_ids]
        problem = f"Only {names[0]} has clicks" if names else "Nothing is clicked yet"
        raise LabelError(f"{problem}. Click points of at least two classes.")


def _find_two_labelled_classes(snapshot: Snapshot) -> set[int]:
    """Return ids of classes that have examples, stopping as soon as there are two or more."""
    class_ids = read_inherited_class_ids(snapshot)
    for labels in snapshot.labels.values():
        if len(class_ids) >= 2:
            break
        class_ids.update(labels.class_id.tolist())
    return class_ids


def read_inherited_class_ids(snapshot: Snapshot) -> set[int]:
    """Return the ids of the classes that the starting model predicts, if it is readable.

    It parses the card directly, because importing `ModelCard` would block the window. A worker
    reports a damaged card.
    """
    if directory := find_starting_model(snapshot):
        with suppress(OSError, ValueError, LookupError, TypeError):
            class_ids = np.array(json.loads((directory / CARD_FILE_NAME).read_bytes())["class_ids"])
            return set(snapshot.scheme.resolve_ids(class_ids).tolist()) - {NO_CLASS}
    return set()


def _get_scans(project: Project | Snapshot) -> Collection[ScanEntry]:
    """Return the active scans of a project or snapshot."""
    return project.scans.values() if isinstance(project, Project) else project.scans


def _get_scan_units(project: Project | Snapshot) -> dict[str, float | None]:
    """Return the metres per unit of the first `UNIT_CHECK_SCAN_COUNT` scans, by id as text."""
    scans = islice(_get_scans(project), UNIT_CHECK_SCAN_COUNT)
    return {str(scan.id): scan.orientation.metres_per_unit for scan in scans}


def store_voxel_plan(project: Project, plan: VoxelPlan) -> None:
    """Store a measured `plan`, unless a fixed size was set while it was being computed."""
    stored = get_voxel_plan(project)
    if not project.scans or (stored and (stored.is_fixed or stored.to_json() == plan.to_json())):
        return
    basis = {
        "size": plan.finest_size,
        "units": _get_scan_units(project),
        "last_scan": max(project.scans),
        "plan": plan.to_json(),
    }
    # In this order, a crash in between cannot leave a size that appears to be fixed.
    with project.batch_notifications():
        project.set_setting(VOXEL_SIZE_KEY, None)
        project.set_setting(VOXEL_BASIS_KEY, basis)
        project.set_setting(VOXEL_SIZE_KEY, plan.finest_size)


def find_model_directory(project: Project | Snapshot, run_name: object) -> Path | None:
    """Return the model directory `run_name`, or None if that untrusted value names no model."""
    if isinstance(run_name, str) and _RUN_NAME_PATTERN.fullmatch(run_name):
        directory = project.paths.runs_directory / run_name
        return directory if (directory / CARD_FILE_NAME).is_file() else None
    return None
