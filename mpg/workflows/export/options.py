"""The options of an export."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from mpg.workflows.export.output_paths import (
    OBJECTS_FILE_NAME,
    Format,
)


@dataclass(frozen=True)
class ExportOptions:
    """Selects the format, fields and files of an export."""

    format: Format | None = None  # None: the scan's own, or else LAZ
    evidence: bool = False  # add PPF's and PLF's fields
    label_origin: bool = False  # add each point's label origin
    per_class: bool = False  # one file for each class
    native_codes: bool = False  # keep a facade preset's own codes in LAS
    overwrite: bool = False  # replace earlier outputs, but never a source scan
    min_confidence: float = 0.0  # points with a lower confidence are left unclassified
    instances: bool = False  # add each point's object id, and write the table of objects

    def merge_overwrite(self, overwrite: bool) -> Self:
        """Return options that permit overwriting if these do or a workflow's keyword does."""
        return replace(self, overwrite=overwrite or self.overwrite)

    def to_json(self) -> dict[str, Any]:
        """Return the options under the keys that stored job hashes were computed with."""
        return {
            "format": self.format,
            "evidence": self.evidence,
            "label_origin": self.label_origin,
            "per_class": self.per_class,
            "native_codes": self.native_codes,
            "overwrite": self.overwrite,
            "min_confidence": float(self.min_confidence),
        } | ({"instances": True} if self.instances else {})


DEFAULT_EXPORT_OPTIONS = ExportOptions()


def list_table_paths(output_directory: Path, options: ExportOptions) -> list[Path]:
    """Return the tables that `options` add to an export, besides the legend."""
    return [output_directory / OBJECTS_FILE_NAME] if options.instances else []
