"""The stored answer to the question of what to do with the classes that scan files hold."""

from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

from mpg.project import NO_CLASS
from mpg.project.classes import MAX_CLASS_ID
from mpg.scans.header import CLASS_FIELD
from mpg_annotator.model.scan_import.source_classes import SourceClass

CLASS_POLICY_KEY = "existing_classes"  # the name of the project setting


class ClassUsage(Enum):
    """What becomes of a file's classes. The values are stored in projects."""

    LABELS = "labels"
    REVIEW = "review"  # They are the initial prediction, which clicks correct.
    IGNORE = "ignore"
    ABSENT = "absent"  # The file has none, so there was nothing to ask.


@dataclass
class ClassPolicy:
    """The user's latest answer, and what has been done with each scan."""

    usage: ClassUsage | None = None  # None until the user answers
    is_protected: bool = False
    class_ids: dict[SourceClass, int] = field(default_factory=dict)  # `NO_CLASS`: left out
    scan_usages: dict[int, ClassUsage] = field(default_factory=dict)  # by scan id
    field_name: str = CLASS_FIELD  # that the codes of `class_ids` are read from

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored in the project setting `CLASS_POLICY_KEY`."""
        return {
            "usage": self.usage.value if self.usage else None,
            "protected": self.is_protected,
            "classes": [
                {"code": source.code, "name": source.name, "class_id": class_id}
                for source, class_id in self.class_ids.items()
            ],
            "scans": {str(scan_id): usage.value for scan_id, usage in self.scan_usages.items()},
            **({} if self.field_name == CLASS_FIELD else {"field": self.field_name}),
        }

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """Parse the setting. A malformed one counts as no answer, so the user is asked again."""
        with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
            policy = cls(
                None if stored["usage"] is None else ClassUsage(stored["usage"]),
                bool(stored["protected"]),
                {
                    SourceClass(int(row["code"]), str(row["name"])): int(row["class_id"])
                    for row in stored["classes"]
                },
                {int(scan_id): ClassUsage(usage) for scan_id, usage in stored["scans"].items()},
                str(stored.get("field", CLASS_FIELD)),
            )
            if all(NO_CLASS <= class_id <= MAX_CLASS_ID for class_id in policy.class_ids.values()):
                return policy
        return cls()
