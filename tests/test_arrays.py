import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpg.arrays import map_array


@pytest.fixture
def frequent_thread_switches():
    """Switch threads at every allocation, as can happen when a finaliser runs."""

    def release_gil(*_):
        time.sleep(1e-5)

    thresholds = gc.get_threshold()
    gc.set_threshold(1, 10**6, 10**6)
    gc.callbacks.append(release_gil)
    yield
    gc.callbacks.remove(release_gil)
    gc.set_threshold(*thresholds)


def test_map_array_is_thread_safe(tmp_path, frequent_thread_switches):
    np.save(tmp_path / "rows.npy", np.ones((5, 3)))

    def map_at_depth(depth):  # the parser's race needs threads of different stack depth
        if depth:
            return map_at_depth(depth - 1)
        return sum(map_array(tmp_path / "rows.npy").sum() for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(map_at_depth, range(4))) == [1500] * 4
