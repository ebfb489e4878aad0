import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from mpg.proportions import Proportion

WEIGHT_ARRAYS = st.lists(st.floats(1, 1e9), max_size=30).map(np.array)


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (1, 1), (17, 20), (180, 200), (59, 59)])
def test_equal_weights_give_clopper_pearson_interval(hits, count):
    proportion = Proportion.from_weights(np.full(hits, 7.0), np.full(count - hits, 7.0))
    assert (proportion.low, proportion.high) == pytest.approx(
        binomtest(hits, count).proportion_ci()
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(WEIGHT_ARRAYS, WEIGHT_ARRAYS)
def test_bounds_enclose_value_and_mirror_those_of_misses(hits, misses):
    proportion, mirrored = (
        Proportion.from_weights(hits, misses),
        Proportion.from_weights(misses, hits),
    )
    if len(hits) + len(misses) == 0:
        assert proportion is None
    else:
        assert 0 <= proportion.low <= proportion.value <= proportion.high <= 1
        assert proportion.low == pytest.approx(1 - mirrored.high, abs=1e-9)


def test_growth_factor_reaches_target_margin():
    proportion = Proportion.from_weights(np.ones(180), np.ones(20))
    assert proportion.target_margin == 0.03

    def compute_margin(growth):
        return Proportion.from_weights(
            np.ones(round(180 * growth)), np.ones(round(20 * growth))
        ).margin

    assert (
        compute_margin(1.02 * proportion.growth_factor)
        <= 0.03
        < compute_margin(0.9 * proportion.growth_factor)
    )


def test_str_rounds_bounds_outwards():
    assert str(Proportion(0.9, 0.8499, 0.9401, 200, None, None)) == "90.0% (84.9 to 94.1)"
