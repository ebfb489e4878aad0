import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.geometry.covariance import GroupMoments, compute_neighbourhood_statistics
from mpg.geometry.graph import build_averaging_matrix, contract_graph


@given(st.integers(0, 999), st.integers(4, 40))
def test_statistics_match_numpy_eigendecomposition(seed, point_count):
    rng = np.random.default_rng(seed)
    xyz = (rng.normal(size=(point_count, 3)) * (0.1, 1, 5) @ rng.normal(size=(3, 3)) + 900).astype(
        "f4"
    )
    values = rng.random((point_count, 2), np.float32)
    statistics = compute_neighbourhood_statistics(
        xyz, values, np.arange(point_count, dtype=np.int32)[None]
    )
    variances, axes = np.linalg.eigh(np.cov(xyz.astype(float).T, bias=True))
    assert statistics.axis_deviations[0] == pytest.approx(np.sqrt(variances.clip(0)), abs=2e-3)
    assert abs(statistics.normal[0] @ axes[:, 0]) == pytest.approx(1, abs=1e-3)
    assert abs(statistics.direction[0] @ axes[:, 2]) == pytest.approx(1, abs=1e-3)
    assert statistics.deviation[0] == pytest.approx(values.std(axis=0), abs=1e-4)
    assert (statistics.min_z[0], statistics.max_z[0]) == pytest.approx(
        (xyz[:, 2].min(), xyz[:, 2].max())
    )


@pytest.mark.parametrize("seed", range(5))
def test_merged_moments_match_statistics_of_the_points(seed):
    rng = np.random.default_rng(seed)
    xyz = np.float32(rng.normal(size=(120, 3)) * (0.1, 1, 5) + 900)
    values, groups = rng.random((120, 2), np.float32), np.int32(rng.permutation(120) % 12)
    moments = GroupMoments.from_points(xyz, values, groups)
    merged = moments.merge_groups(np.arange(12, dtype=np.int32) % 3).compute_statistics()
    members = np.int32([np.flatnonzero(groups % 3 == union) for union in range(3)])
    for name, expected in vars(compute_neighbourhood_statistics(xyz, values, members)).items():
        assert np.abs(getattr(merged, name)) == pytest.approx(np.abs(expected), abs=1e-3), name


def test_statistics_are_finite_for_single_point_and_line():
    xyz = np.float32([[5, 5, 5], [0, 0, 0], [1, 0, 0], [2, 0, 0]])
    statistics = GroupMoments.from_points(xyz, xyz, np.int32([0, 1, 1, 1])).compute_statistics()
    assert all(np.isfinite(values).all() for values in vars(statistics).values())
    assert np.abs(statistics.direction[1]).tolist() == [1, 0, 0]


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7))), st.integers(0, 99))
def test_contract_graph_sums_edges_between_groups(edges, seed):
    group = np.random.default_rng(seed).integers(4, size=8).astype(np.int32)
    expected = {}
    for a, b in edges:
        if group[a] != group[b]:
            pair = (min(group[a], group[b]), max(group[a], group[b]))
            expected[pair] = expected.get(pair, 0) + 1
    pairs, sums = contract_graph(np.int32(edges).reshape(-1, 2), np.ones(len(edges), "f4"), group)
    assert len(pairs) == len(expected)
    assert dict(zip(map(tuple, pairs), sums)) == expected


def test_averaging_matrix_normalises_edge_and_self_weights():
    matrix = build_averaging_matrix(np.int32([[0, 1]]), np.float32([3]), np.float32([1, 3, 2]))
    assert matrix.toarray().tolist() == [[0.25, 0.75, 0], [0.5, 0.5, 0], [0, 0, 1]]
