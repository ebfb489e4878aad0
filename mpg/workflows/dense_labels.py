"""All of a project's labels, for the network. The preview learns from only a sample of them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mpg.project import Labels, Project

MAX_LABELLED_POINTS = 20_000_000  # more than twice the voxels that `thorough` trains on
POINTS_PER_CHUNK = 250_000  # pickling one chunk holds the GIL for about a millisecond

# By scan id: consecutive chunks of the scan's labels.
DenseLabels = Mapping[int, Sequence[Labels]]


def collect_dense_labels(project: Project, max_count: int = MAX_LABELLED_POINTS) -> DenseLabels:
    """Return views of the labels of each scan that has more labels than examples.

    Nothing is copied, so the window's thread may call this. If there are more than `max_count`
    labels, those of the scans with the most are subsampled at a regular stride.
    """
    examples = project.history.examples
    labels_by_scan = {
        scan_id: labels
        for scan_id, labels in project.history.labels.items()
        if scan_id in project.scans and len(labels) > len(examples[scan_id])
    }
    scan_limit = _compute_scan_limit([len(labels) for labels in labels_by_scan.values()], max_count)
    return {
        scan_id: _split_labels(labels, stride=math.ceil(len(labels) / scan_limit))
        for scan_id, labels in labels_by_scan.items()
    }


def _compute_scan_limit(label_counts: Sequence[int], max_count: int) -> int:
    """Return the largest limit per scan at which `label_counts` sum to at most `max_count`."""
    counts = np.sort(np.array(label_counts, np.int64))
    remaining_counts = max_count - (counts.cumsum() - counts)
    return int(np.max(remaining_counts // np.arange(len(counts), 0, -1), initial=1))


def _split_labels(labels: Labels, stride: int) -> list[Labels]:
    """Return every `stride`-th label, as views of at most `POINTS_PER_CHUNK` labels each."""
    if stride == 1 and len(labels) <= POINTS_PER_CHUNK:
        return [labels]
    step = POINTS_PER_CHUNK * stride
    return [labels[start : start + step : stride] for start in range(0, len(labels), step)]
