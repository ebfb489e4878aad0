"""Counting a scan's points by class, label origin and confidence."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpg.project import NO_CLASS, Origin, ScanEntry, Snapshot
from mpg.workflows.audit import range_to_array, split_point_ranges
from mpg.workflows.export.noise_points import NoisePoints

CONFIDENCE_BIN_COUNT = 20


@dataclass(frozen=True, eq=False)
class LabelHistograms:
    """Holds the point counts of one scan's final labelling."""

    class_counts: np.ndarray  # by class id
    origin_counts: np.ndarray  # by `Origin`, of the points that have a class
    confidence_counts: np.ndarray  # in equal bins from 0 to 1, of the predicted points

    @classmethod
    def from_scan(
        cls, snapshot: Snapshot, entry: ScanEntry, stride: int = 1, noise: NoisePoints | None = None
    ) -> Self:
        """Count every `stride`-th point of the scan `entry`, but none that stays `noise`."""
        bin_counts = (snapshot.scheme.last_id + 1, len(Origin), CONFIDENCE_BIN_COUNT)
        histograms = [np.zeros(bin_count, np.int64) for bin_count in bin_counts]
        labeller = snapshot.create_labeller(entry)
        for chunk in split_point_ranges(entry, stride):
            labelling = labeller(points := range_to_array(chunk))
            if noise:
                is_noise = noise.compute_mask(
                    entry.read_header(), snapshot.scheme, points, labelling
                )
                labelling = labeller(points[~is_noise])
            has_class = labelling.class_id != NO_CLASS
            confidence = labelling.confidence[has_class & (labelling.origin == Origin.NONE)]
            confidence_bins = (confidence * CONFIDENCE_BIN_COUNT).astype(np.intp)
            confidence_bins = confidence_bins.clip(0, CONFIDENCE_BIN_COUNT - 1)
            columns = (labelling.class_id, labelling.origin[has_class], confidence_bins)
            for histogram, values in zip(histograms, columns):
                histogram += np.bincount(values, minlength=len(histogram))
        return cls(*histograms)
