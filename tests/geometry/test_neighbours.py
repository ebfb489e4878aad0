import numpy as np
import pytest
from scipy.spatial import cKDTree

from mpg.geometry.neighbours import find_nearest_neighbours
from mpg.geometry.voxels import Lattice

CLOUDS = {
    "wall": lambda rng: rng.random((9000, 3)) * (80, 0.3, 60),
    "solid grid, all ties": lambda rng: np.argwhere(np.ones((12, 12, 12))) + 0.5,
    "line": lambda rng: rng.random((500, 1)) * (900, 300, 10),
    "dense with outliers": lambda rng: rng.random((6000, 3)) ** 12 * 2000,
    "five points": lambda rng: rng.random((5, 3)) * 1e5,
    "one point": lambda rng: np.ones((1, 3)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cloud", CLOUDS)
def test_nearest_neighbours_match_kd_tree(cloud, seed):
    xyz = CLOUDS[cloud](np.random.default_rng(seed)).astype(np.float32)
    keys, first = np.unique(Lattice((0.0, 0.0, 0.0), 1.0).compute_keys(xyz), return_index=True)
    xyz, count = xyz[first], min(14, len(first))
    nearest = find_nearest_neighbours(keys, xyz, count)
    distances = np.linalg.norm(xyz[nearest] - xyz[:, None], axis=2)
    assert distances == pytest.approx(cKDTree(xyz).query(xyz, range(1, count + 1))[0], rel=1e-5)
    assert np.all(np.diff(np.sort(nearest), axis=1) > 0)
