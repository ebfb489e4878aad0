"""Project storage: scans, classes, labels, audits and the results of models."""

from mpg.project.audits import UNANSWERED, Audit
from mpg.project.calibration import Calibration
from mpg.project.changes import ChangeKind, ProjectChange
from mpg.project.classes import NO_CLASS, LabelClass, Scheme
from mpg.project.database import is_project
from mpg.project.edits import Edit
from mpg.project.history import Step
from mpg.project.labels import Labels, Origin, Stroke
from mpg.project.project import Project
from mpg.project.results import Evidence, Prediction, Result
from mpg.project.snapshot import Labelling, ProjectPaths, ScanEntry, Snapshot, final_labelling

__all__ = [
    "NO_CLASS",
    "UNANSWERED",
    "Audit",
    "Calibration",
    "ChangeKind",
    "Edit",
    "Evidence",
    "LabelClass",
    "Labelling",
    "Labels",
    "Origin",
    "Prediction",
    "Project",
    "ProjectChange",
    "ProjectPaths",
    "Result",
    "ScanEntry",
    "Scheme",
    "Snapshot",
    "Step",
    "Stroke",
    "final_labelling",
    "is_project",
]
