"""Connected components and outlines, against scipy's labelling of a dense grid."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mpg.geometry.components import find_components
from mpg.geometry.outlines import trace_outlines
from mpg.scans import Scan
from mpg.scans.frame import Frame


@given(st.integers(0, 2**32 - 1), st.floats(0.02, 0.4))
def test_components_match_a_dense_labelling(seed, density):
    rng = np.random.default_rng(seed)
    grid = rng.integers(1, 4, (7, 6, 5), np.uint16) * (rng.random((7, 6, 5)) < density)
    cells = np.argwhere(np.ones_like(grid))
    xyz, class_ids = (cells + 0.5).astype(np.float32), grid.ravel()
    bounds = np.array([(0, 0, 0), grid.shape], float)
    scan = Scan(Frame(np.zeros(3)), bounds, (0, 1), xyz, np.ones(len(xyz), bool))
    components = find_components(scan, class_ids.take, 1.0)
    found = components.look_up(xyz, class_ids)
    assert np.array_equal(found < 0, class_ids == 0)
    for class_id in (1, 2, 3):
        expected, count = ndimage.label(grid == class_id, np.ones((3, 3, 3)))
        pairs = set(zip(expected.ravel()[class_ids == class_id], found[class_ids == class_id]))
        assert len(pairs) == count == np.count_nonzero(components.class_ids == class_id)
    is_near = np.abs(cells[:, None] - cells).max(axis=2) <= 1
    touching = {(a, b) for a, b in found[np.argwhere(is_near)] if a != b and min(a, b) >= 0}
    contacts = components.list_contacts(np.ones(len(components.areas), bool))
    assert set(map(tuple, contacts)) == touching


def test_outline_of_an_l_shape_has_its_six_corners():
    mask = np.zeros((40, 60), bool)
    mask[5:35, 10:25] = mask[25:35, 10:50] = True
    mask[28:30, 15:20] = False
    (outline,) = trace_outlines(mask, 1.5)
    corners = np.array([(10, 5), (25, 5), (25, 25), (50, 25), (50, 35), (10, 35)])
    assert len(outline) == 6
    assert np.abs(outline[:, None] - corners).max(axis=2).min(axis=0).max() <= 0.5
