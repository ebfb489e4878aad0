from dataclasses import dataclass

import numpy as np
import pytest

from mpg.geometry.feature_table import FeatureTable, GroupedColumn
from mpg.geometry.patches import to_fixed_point
from mpg.geometry.record_file import map_record, save_record


@dataclass
class Record:
    flags: np.ndarray
    table: FeatureTable
    empty: np.ndarray


def create_table(row_count, seed=0):
    """Return a table with plain, constant and grouped columns, and the matrix that it encodes."""
    rng = np.random.default_rng(seed)
    plain = rng.uniform(-3, 3, (2, row_count)).astype(np.float32)
    groups, grouped = rng.integers(0, 7, (2, row_count)), rng.random((3, 7), np.float32)
    first_groups, second_groups = groups
    columns = {
        "plain": plain[0],
        "grouped": GroupedColumn(grouped[0], first_groups),
        "constant": np.full(row_count, 0.25),
        "other_groups": GroupedColumn(grouped[1], second_groups),
        "same_groups": GroupedColumn(grouped[2], first_groups),
        "last": plain[1],
    }
    expected = [
        column.values[column.group_of_row] if isinstance(column, GroupedColumn) else column
        for column in columns.values()
    ]
    return FeatureTable.from_columns(columns), np.column_stack(expected)


@pytest.mark.parametrize("row_count", [1, 2, 255, 256, 70_000])
def test_values_are_within_half_a_step(row_count):
    table, expected = create_table(row_count)
    assert table.shape == expected.shape and len(table.codes) <= 2 * row_count + 3 * 7
    assert (np.abs(table[:] - expected) <= np.array([6, 1, 0, 1, 1, 6]) / 510 + 1e-6).all()
    assert np.abs(table.to_fixed_point()[:] - to_fixed_point(table[:])).max() <= 1


def test_indexing_matches_an_array():
    table, _ = create_table(100)
    matrix, rng = np.asarray(table), np.random.default_rng(0)
    for rows in (
        *(slice(10, 200), slice(None, None, 7), slice(5, 5), np.array([3, 5, 4, 6])),
        *(rng.integers(0, 100, 300), rng.random(100) < 0.5, np.empty(0, int)),
    ):
        for columns in (slice(None), slice(1, 4), 3):
            assert np.array_equal(table[rows, columns], matrix[rows, columns])
    with pytest.raises(IndexError, match="100"):
        table[np.array([0, 100])]


def test_outliers_saturate_without_costing_precision():
    heights = np.r_[np.linspace(0, 2, 5000), 256, -256]
    decoded = FeatureTable.from_columns({"height": heights})[:, 0]
    assert np.abs(decoded - heights)[:-2].max() < 0.04
    assert decoded[-2] > 8 and decoded[-1] < -6


def test_fixed_point_values_do_not_wrap_around():
    table = FeatureTable.from_columns({"height": np.array([-200.0, 200.0])})
    assert table.to_fixed_point()[:, 0].tolist() == [-32767, 32767]


def test_record_round_trips_through_one_file(tmp_path):
    table, _ = create_table(33)
    save_record(Record(np.arange(3) > 0, table, np.empty((0, 3))), tmp_path / "record.npy")
    record = map_record(Record, tmp_path / "record.npy")
    assert record.flags.tolist() == [False, True, True] and record.empty.shape == (0, 3)
    assert np.array_equal(record.table[:], table[:]) and record.table.names[-1] == "last"
    assert record.table.offsets.flags.aligned and record.table.group_of_row.flags.c_contiguous
