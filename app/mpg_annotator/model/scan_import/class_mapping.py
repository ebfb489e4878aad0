"""The question about existing classes, and the mapping of their codes to a project's classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.project import NO_CLASS, Scheme
from mpg.project.classes import VALID_CODES
from mpg_annotator.model.scan_import.source_classes import ClassSummary, SourceClass


@dataclass(frozen=True)
class ClassImportPrompt:
    """The classified scans that need an answer, and the proposed class for each of their codes."""

    checked: Mapping[int, ClassSummary]  # by scan id, whether or not `field` holds classes
    field: str  # a field name, or `CLASS_FIELD` for each scan's own class field
    summaries: Mapping[int, ClassSummary]  # the classified ones of `checked`
    point_counts: Mapping[SourceClass, int]
    class_names: Mapping[SourceClass, str]  # An empty name leaves the code out.

    @classmethod
    def from_summaries(
        cls,
        checked: Mapping[int, ClassSummary],
        field: str,
        scheme: Scheme,
        stored_names: Mapping[SourceClass, str],
    ) -> Self:
        """Merge the summaries of `field`. `stored_names` override the suggested class names."""
        summaries = {
            scan_id: summary
            for scan_id, summary in checked.items()
            if summary.is_classified and summary.field == field
        }
        point_counts, class_names = Counter[SourceClass](), dict[SourceClass, str]()
        for summary in summaries.values():
            point_counts.update(summary.point_counts)
            class_names = summary.suggest_class_names(scheme) | class_names
        class_names = {
            source: stored_names.get(source, name) for source, name in class_names.items()
        }
        return cls(checked, field, summaries, dict(sorted(point_counts.items())), class_names)

    def list_other_fields(self) -> list[str]:
        """Return the fields that could hold classes, besides the scans' class fields."""
        names = (name for summary in self.checked.values() for name in summary.other_fields)
        return list(dict.fromkeys(names))

    def get_preview(self, source: SourceClass) -> np.ndarray | None:
        """Return the thumbnail of `source` in the first scan that has one."""
        previews = (summary.previews.get(source) for summary in self.summaries.values())
        return next((preview for preview in previews if preview is not None), None)


def map_source_classes(
    scheme: Scheme, class_names: Mapping[SourceClass, str]
) -> tuple[Scheme, dict[SourceClass, int]]:
    """Return `scheme` with a class for each new name, and the class id of each source class.

    A new class has the file's code where that is free.
    """
    source_codes, class_ids = {source.code for source in class_names}, {}
    for source, name in sorted(class_names.items()):
        if name and not scheme.find(name):
            is_free = source.code in VALID_CODES and not scheme.find(source.code)
            code = source.code if is_free else scheme.find_free_code(name, source_codes)
            scheme = scheme.adding(name, code=code, colour=source.colour)
        label_class = scheme.find(name)
        class_ids[source] = label_class.id if label_class else NO_CLASS
    return scheme, class_ids
