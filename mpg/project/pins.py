"""The settings that keep a labelling stable: pinned predictions, previous ones and class locks.

A scan with a pin shows and exports the pinned prediction. Models still update the scan's own
prediction, which then only shows where they disagree. Project files are untrusted, so a malformed
setting is treated as absent.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mpg.project.classes import NO_CLASS, Scheme
from mpg.project.results import Prediction, Result

# Each prefix and a scan id name a setting, so that an edit stores only the scans that it changes.
PIN_KEY_PREFIX, PREVIOUS_KEY_PREFIX = "pinned_prediction:", "previous_prediction:"
LOCKED_CLASSES_KEY = "locked_classes"
UNVERIFIED_CONFIDENCE = 0.5  # of an imported class that no model has predicted yet

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Pin:
    """Names the stored prediction that a scan shows, whatever the models predict."""

    result_name: str
    field: str | None = None  # of the scan's file, if the prediction was imported from it

    def to_json(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"name": self.result_name, "field": self.field}

    @classmethod
    def from_json(cls, stored: Any) -> Self | None:
        """Parse the stored form, or return None if it is absent or malformed."""
        match stored:
            case {"name": str(result_name), "field": str() | None as field}:
                return cls(result_name, field)
        return None


@dataclass(frozen=True, eq=False)
class ImportedPrediction:
    """A file's classes, whose confidence is the model's support for them."""

    imported: Result[Prediction]
    predicted: Result[Prediction] | None
    scheme: Scheme

    def look_up(self, points: np.ndarray | slice, name: str) -> np.ndarray:
        """Return the `Prediction` field `name` at the point indices `points`."""
        class_ids = self.imported.look_up(points, "class_id")
        if name == "class_id":
            return class_ids
        if self.predicted is None:
            return np.full(class_ids.shape, UNVERIFIED_CONFIDENCE, np.float16)
        predicted_ids = self.scheme.resolve_ids(self.predicted.look_up(points, "class_id"))
        confidence = self.predicted.look_up(points, "confidence")
        # Another class with a low confidence says little, so it cannot raise the file's.
        support = np.where(
            predicted_ids == self.scheme.resolve_ids(class_ids),
            confidence,
            np.minimum(1 - confidence, UNVERIFIED_CONFIDENCE),
        )
        support[predicted_ids == NO_CLASS] = UNVERIFIED_CONFIDENCE
        return support


FinalPrediction = Result[Prediction] | ImportedPrediction


def get_pin_key(scan_id: int) -> str:
    """Return the name of the setting that holds the scan's `Pin`."""
    return f"{PIN_KEY_PREFIX}{scan_id}"


def get_pin(settings: Settings, scan_id: int) -> Pin | None:
    """Return the scan's pin, or None if it shows the latest prediction."""
    return Pin.from_json(settings.get(get_pin_key(scan_id)))


def get_previous_key(scan_id: int) -> str:
    """Return the name of the setting that names the scan's previous prediction."""
    return f"{PREVIOUS_KEY_PREFIX}{scan_id}"


def get_previous_name(settings: Settings, scan_id: int) -> str | None:
    """Return the name of the prediction that the scan had before its last relabelling."""
    name = settings.get(get_previous_key(scan_id))
    return name if isinstance(name, str) else None


def get_locked_ids(settings: Settings, scheme: Scheme) -> list[int]:
    """Return the ids of the locked classes of `scheme`."""
    stored = settings.get(LOCKED_CLASSES_KEY)
    locked_ids = stored if isinstance(stored, list) else []
    return [label_class.id for label_class in scheme if label_class.id in locked_ids]


def is_pin_or_lock_key(key: str) -> bool:
    """Return whether the setting `key` holds a pin or the class locks."""
    return key == LOCKED_CLASSES_KEY or key.startswith(PIN_KEY_PREFIX)


def list_pinned_names(stored_pins: Iterable[Any]) -> list[str]:
    """Return the result names of the well-formed pins among the setting values `stored_pins`."""
    return [pin.result_name for pin in map(Pin.from_json, stored_pins) if pin]


def list_released_pins(
    changes: Mapping[str, tuple[Any, Any]], scan_ids: Iterable[int]
) -> list[tuple[int, Pin]]:
    """Return the (scan id, pin) pairs whose Finish mode the (old, new) setting `changes` end."""
    removed = {key: old for key, (old, new) in changes.items() if new is None}
    pins = ((scan_id, get_pin(removed, scan_id)) for scan_id in scan_ids if removed)
    return [(scan_id, pin) for scan_id, pin in pins if pin and pin.field is None]
