"""The overlays, which colour points by their labels, predictions or pseudo-label evidence."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mpg.method.filters import compute_plf_mask, compute_ppf_mask
from mpg.project import NO_CLASS, Origin, Scheme
from mpg.project.pins import get_previous_name
from mpg_annotator.model.view.colour_maps import (
    HEAT_MAP,
    ColourMap,
    Legend,
    build_lookup_table,
    compute_lookup_indices,
    parse_hex_colours,
)
from mpg_annotator.model.view.display_settings import DisplaySettings, PointAttributes

AGREEMENT_COLOUR, DISAGREEMENT_COLOUR = "#3F7FBF", "#FFB02E"
CHANGES_OVERLAY, DISAGREEMENTS_OVERLAY = "Changed by the latest model", "Where the model disagrees"
ORIGIN_NAMES = {
    Origin.CLICK: "clicked",
    Origin.STROKE: "painted",
    Origin.ACCEPTED: "accepted",
    Origin.IMPORTED: "imported",
    Origin.PROTECTED: "protected",
}


@dataclass(frozen=True)
class Overlay:
    """A colouring of the points that is blended over their base colours.

    `compute_rows` gives each point a row of the colour table; row 0 keeps the base colour. With
    neither `colour_map` nor `swatches`, the rows are class ids.
    """

    name: str
    description: str  # one sentence
    compute_rows: Callable[[PointAttributes, DisplaySettings], np.ndarray]
    colour_map: ColourMap = ()
    ticks: tuple[str, ...] = ()
    swatches: tuple[tuple[str, str], ...] = ()
    is_available: Callable[[PointAttributes], bool] = lambda attributes: True
    unavailable_note: str = "Appears once MPG has trained"
    fraction_label: str = ""  # the legend's text after the percentage of coloured points
    dims_other_points: bool = True  # so that base colours are not mistaken for overlay colours

    def build_colour_table(self, scheme: Scheme) -> np.ndarray:
        """Return the (R, 3) uint8 RGB table that the rows of `compute_rows` index."""
        if self.colour_map:
            return np.vstack([np.zeros((1, 3), np.uint8), build_lookup_table(self.colour_map)])
        if self.swatches:
            return parse_hex_colours(["#000000", *(colour for _, colour in self.swatches)])
        table = np.zeros((scheme.last_id + 1, 3), np.uint8)
        for label_class in scheme:
            table[label_class.id] = label_class.rgb
        return table

    def build_legend(self, scheme: Scheme, counts: np.ndarray | None) -> Legend | None:
        """Return the legend, given the point count of each row, or None if no point is coloured.

        `counts` is None if the overlay is unavailable, which the legend then says.
        """
        if counts is None:
            return Legend(self.name, note=self.unavailable_note)
        legend = Legend(self.name, self.swatches, self.colour_map, self.ticks)
        if not (self.colour_map or self.swatches):
            swatches = tuple(
                (label_class.name, label_class.colour)
                for label_class in scheme
                if counts[label_class.id]
            )
            legend = replace(legend, swatches=swatches)
        if self.fraction_label:
            coloured_fraction = counts[1:].sum() / (counts.sum() or 1)
            return replace(legend, note=f"{coloured_fraction:.0%} {self.fraction_label}")
        return legend if counts[1:].any() else None


def get_ppf_pseudo_labels(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return the (N,) PPF class ids, with `NO_CLASS` where the displayed threshold rejects them."""
    is_kept = compute_ppf_mask(attributes.get_evidence("ppf_confidence"), display.ppf_threshold)
    return attributes.get_evidence("ppf_class") * is_kept


def get_plf_pseudo_labels(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return the (N,) PLF class ids, with `NO_CLASS` where the displayed filter rejects them."""
    agreement = attributes.get_evidence("plf_agreement")
    entropy = attributes.get_evidence("plf_entropy")
    is_kept = compute_plf_mask(agreement, entropy, display.plf_entropy_limit)
    return attributes.get_evidence("plf_class") * is_kept


def _compute_colour_map_rows(values: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """Map (N,) `values` in [0, 1] to colour table rows, or to row 0 for points without a class."""
    return (compute_lookup_indices(values.astype(np.float32), 0, 1) + 1) * (class_ids != NO_CLASS)


def _compute_disagreement(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return 1 where PPF and PLF keep the same class, 2 where they keep different ones, else 0."""
    ppf = get_ppf_pseudo_labels(attributes, display)
    plf = get_plf_pseudo_labels(attributes, display)
    return ((ppf != NO_CLASS) & (plf != NO_CLASS)) * (1 + (ppf != plf))


def _compute_review_rows(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return the colour table row of each predicted point's review score, and 0 for the others."""
    from mpg.method.review_score import compute_review_score  # slow to import

    labelling = attributes.labelling
    scores = compute_review_score(labelling.class_id, labelling.confidence, attributes.get_evidence)
    return _compute_colour_map_rows(
        2 * scores, labelling.class_id * (labelling.origin == Origin.NONE)
    )


def _compute_class_changes(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return the class id of the points that the last relabelling changed, and 0 for the others."""
    snapshot, labelling = attributes.snapshot, attributes.labelling
    previous = snapshot.load_previous_prediction(snapshot.get_scan(attributes.scan_id))
    assert previous is not None
    previous_ids = previous.look_up(attributes.point_indices, "class_id")
    is_changed = labelling.class_id != snapshot.scheme.resolve_ids(previous_ids)
    return labelling.class_id * (is_changed & (labelling.origin == Origin.NONE))


def _has_class_changes(attributes: PointAttributes) -> bool:
    """Return whether the scan shows the latest prediction, and has had an earlier one."""
    snapshot, scan_id = attributes.snapshot, attributes.scan_id
    return bool(get_previous_name(snapshot.settings, scan_id)) and not snapshot.get_pin(scan_id)


def _compute_disputed_classes(attributes: PointAttributes, display: DisplaySettings) -> np.ndarray:
    """Return the model's class id where it differs from the pinned one, and 0 elsewhere."""
    return attributes.snapshot.look_up_disputed(attributes.scan_id, attributes.point_indices)[0]


def _can_dispute(attributes: PointAttributes) -> bool:
    """Return whether the scan has a pinned prediction, and the model's to compare it with."""
    snapshot, scan_id = attributes.snapshot, attributes.scan_id
    return bool(snapshot.get_pin(scan_id) and snapshot.get_scan(scan_id).prediction_name)


def _has_evidence(attributes: PointAttributes) -> bool:
    """Return whether training has stored PPF and PLF evidence for the scan."""
    return attributes.has_evidence


_PERCENT_TICKS = ("0%", "50%", "100%")
OVERLAYS = {
    overlay.name: overlay
    for overlay in (
        Overlay(
            "Classes",
            "The class that each point would be exported with.",
            lambda attributes, _: attributes.labelling.class_id,
            dims_other_points=False,
        ),
        Overlay(
            "Your labels only",
            "Only the points that you have clicked, painted, accepted or imported.",
            lambda attributes, _: (
                attributes.labelling.class_id * (attributes.labelling.origin != Origin.NONE)
            ),
        ),
        Overlay(
            "Confidence",
            "How likely each point's class is to be correct.",
            lambda attributes, _: _compute_colour_map_rows(
                attributes.labelling.confidence, attributes.labelling.class_id
            ),
            HEAT_MAP[::-1],
            _PERCENT_TICKS,
        ),
        Overlay(
            "Needs review",
            "Where errors are likeliest, judging by the confidence, PPF and PLF together.",
            _compute_review_rows,
            HEAT_MAP,
            ("likely correct", "check"),
            is_available=_has_evidence,
        ),
        Overlay(
            CHANGES_OVERLAY,
            "The points whose class changed at the last relabelling.",
            _compute_class_changes,
            is_available=_has_class_changes,
            unavailable_note="Appears after a relabelling, outside Finish mode",
            fraction_label="changed class",
        ),
        Overlay(
            DISAGREEMENTS_OVERLAY,
            "The points that the model would give another class, in that class's colour.",
            _compute_disputed_classes,
            is_available=_can_dispute,
            unavailable_note="Appears in Finish mode, once the model has predicted",
            fraction_label="would get these classes",
        ),
        Overlay(
            "PPF pseudo-labels",
            "The class whose labelled points each point clearly resembles most.",
            get_ppf_pseudo_labels,
            is_available=_has_evidence,
            fraction_label="kept",
        ),
        Overlay(
            "PPF confidence",
            "How clearly each point resembles the labelled points of one class.",
            lambda attributes, _: _compute_colour_map_rows(
                attributes.get_evidence("ppf_confidence"), attributes.get_evidence("ppf_class")
            ),
            HEAT_MAP[::-1],
            _PERCENT_TICKS,
            is_available=_has_evidence,
        ),
        Overlay(
            "PLF pseudo-labels",
            "The first-stage network's class, where it is sure enough to teach the second.",
            get_plf_pseudo_labels,
            is_available=_has_evidence,
            fraction_label="kept",
        ),
        Overlay(
            "PLF view agreement",
            "Whether the first-stage network keeps its answer when the scan is rotated.",
            lambda attributes, _: (
                (attributes.get_evidence("plf_class") != NO_CLASS)
                * (2 - attributes.get_evidence("plf_agreement"))
            ),
            swatches=(
                ("both views agree", AGREEMENT_COLOUR),
                ("the views differ", DISAGREEMENT_COLOUR),
            ),
            is_available=_has_evidence,
        ),
        Overlay(
            "PLF entropy",
            "How undecided the first-stage network is among the classes.",
            lambda attributes, _: _compute_colour_map_rows(
                attributes.get_evidence("plf_entropy"), attributes.get_evidence("plf_class")
            ),
            HEAT_MAP,
            ("0, certain", "1, uncertain"),
            is_available=_has_evidence,
        ),
        Overlay(
            "PPF against PLF",
            "Whether MPG's two sources of pseudo-labels choose the same class.",
            _compute_disagreement,
            swatches=(("they agree", AGREEMENT_COLOUR), ("they disagree", DISAGREEMENT_COLOUR)),
            is_available=_has_evidence,
            fraction_label="kept by both",
        ),
    )
}


def describe_point(attributes: PointAttributes, display: DisplaySettings) -> list[tuple[str, str]]:
    """Return (heading, text) lines on the class and evidence of one point; none during an audit."""
    if attributes.snapshot.open_audit:
        return []
    lines = []
    if attributes.labelling.class_id[0]:
        lines.append(("Class", _describe_class(attributes)))
    if attributes.has_evidence:
        lines.append(("PPF", _describe_ppf(attributes, display)))
        lines.append(("PLF", _describe_plf(attributes, display)))
    return lines


def _describe_class(attributes: PointAttributes) -> str:
    """Describe one point's class, with the origin of its label or else its confidence."""
    labelling, snapshot = attributes.labelling, attributes.snapshot
    confidence_text = f"{labelling.confidence[0]:.0%} confident"
    if not snapshot.calibration.answer_count:
        confidence_text += " (an estimate)"
    class_name = snapshot.scheme[labelling.class_id[0]].name
    return f"{class_name}, {ORIGIN_NAMES.get(labelling.origin[0], confidence_text)}"


def _describe_ppf(attributes: PointAttributes, display: DisplaySettings) -> str:
    """Describe one point's PPF class and confidence, and whether the filter keeps it."""
    class_name = _get_evidence_class_name(attributes, "ppf_class")
    confidence = attributes.get_evidence("ppf_confidence")[0]
    outcome = "kept" if get_ppf_pseudo_labels(attributes, display)[0] else "rejected"
    return f"{class_name}, {confidence:.0%}: {outcome}"


def _describe_plf(attributes: PointAttributes, display: DisplaySettings) -> str:
    """Describe one point's PLF class, agreement and entropy, and whether the filter keeps it."""
    class_name = _get_evidence_class_name(attributes, "plf_class")
    agreement = "views agree" if attributes.get_evidence("plf_agreement")[0] else "views differ"
    entropy = attributes.get_evidence("plf_entropy")[0]
    outcome = "kept" if get_plf_pseudo_labels(attributes, display)[0] else "rejected"
    return f"{class_name}, {agreement}, entropy {entropy:.2f}: {outcome}"


def _get_evidence_class_name(attributes: PointAttributes, field_name: str) -> str:
    """Return the name of one point's class in the evidence field `field_name`, or "none"."""
    class_id = attributes.get_evidence(field_name)[0]
    return attributes.snapshot.scheme[class_id].name if class_id else "none"
