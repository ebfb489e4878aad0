"""The fields that an export adds to each point."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mpg.project import NO_CLASS, Origin
from mpg.scans.header import CLASS_FIELD, Chunk, FieldArrays, ScanHeader
from mpg.scans.write import Annotation
from mpg.workflows.export.codes import (
    build_code_table,
)
from mpg.workflows.export.noise import (
    get_preserved_codes,
    get_preserved_mask,
    read_noise_codes,
)
from mpg.workflows.export.plan import ExportPlan, ScanExport

if TYPE_CHECKING:
    from mpg.workflows.objects import ObjectSet

INSTANCE_FIELD = "instance_id"


def build_annotation(
    plan: ExportPlan, scan: ScanExport, header: ScanHeader, object_set: "ObjectSet | None"
) -> Annotation:
    """Create the callbacks that give `write_scan` the added fields of each chunk of a scan."""
    snapshot, entry = plan.snapshot, scan.entry
    labeller = snapshot.create_labeller(entry)
    evidence = snapshot.paths.load_evidence(entry) if plan.options.evidence else None
    decoded_scan = snapshot.paths.open_scan(entry) if object_set else None
    code_table = build_code_table(scan.target.codes)

    def compute_fields(point_slice: slice) -> FieldArrays:
        """Return the class code, confidence and optional fields of the points in the slice."""
        points = np.arange(point_slice.start, point_slice.stop)
        labelling = labeller(points)
        is_confident = labelling.confidence >= plan.options.min_confidence
        class_id = np.where(is_confident, labelling.class_id, NO_CLASS)
        fields = {CLASS_FIELD: code_table.take(class_id), "confidence": labelling.confidence}
        if plan.options.label_origin:
            fields["label_origin"] = labelling.origin
        if object_set and decoded_scan:
            fields[INSTANCE_FIELD] = object_set.get_instance_ids(
                entry.id, decoded_scan, points, labelling.class_id
            )
        if evidence is not None:
            look_up = partial(evidence.look_up, point_slice)
            fields |= {
                "ppf_class": code_table.take(snapshot.scheme.resolve_ids(look_up("ppf_class"))),
                "ppf_confidence": look_up("ppf_confidence").astype(np.float32),
                "plf_class": code_table.take(snapshot.scheme.resolve_ids(look_up("plf_class"))),
                "plf_agreement": look_up("plf_agreement").astype(np.uint8),
                "plf_entropy": look_up("plf_entropy").astype(np.float32),
            }
        return fields

    def preserve_noise(point_slice: slice, chunk: Chunk, fields: FieldArrays) -> FieldArrays:
        """Restore the source's noise codes in `fields`, in place, and return `fields`."""
        noise_codes = read_noise_codes(header, chunk, preserved_codes)
        indices = np.flatnonzero(noise_codes)
        origin = labeller(point_slice.start + indices).origin
        indices = indices[get_preserved_mask(noise_codes[indices], origin)]
        fields[CLASS_FIELD][indices] = noise_codes[indices]
        fields["confidence"][indices] = 1
        if plan.options.label_origin:
            fields["label_origin"][indices] = Origin.IMPORTED
        if object_set:
            fields[INSTANCE_FIELD][indices] = 0
        return fields

    codes = list(scan.target.codes.values())
    preserved_codes = get_preserved_codes(header, snapshot.scheme, codes)
    return Annotation(
        codes + preserved_codes, compute_fields, preserve_noise if preserved_codes else None
    )
