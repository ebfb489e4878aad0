"""The memory-mapped scan cache: reuse, invalidation and recovery."""

import errno
import shutil
from concurrent.futures import ThreadPoolExecutor

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import ProjectError
from mpg.scans import ReadOptions, compute_fingerprint, load_scan


def test_load_scan_decodes_once_for_concurrent_callers(make_las, load):
    path, events = make_las(), []
    with ThreadPoolExecutor(4) as pool:
        scans = list(pool.map(lambda _: load(path, listener=events.append), range(4)))
    assert [event.done for event in events].count(0) == 1
    assert events[-1].done == events[-1].total
    assert all(np.array_equal(scan.xyz, scans[0].xyz) for scan in scans)


@pytest.mark.parametrize("name", ["xyz", "rgb", "scan.json"])
@pytest.mark.parametrize("corruption", ["delete", "truncate", "zero"])
def test_load_scan_rebuilds_corrupt_cache(make_las, load, tmp_path, name, corruption):
    path = make_las()
    xyz, rgb = load(path).xyz.copy(), load(path).rgb.copy()
    (file,) = tmp_path.glob(f"cache/*/{name}")
    size = file.stat().st_size
    file.unlink()
    if corruption != "delete":
        file.write_bytes(bytes(size if corruption == "zero" else 12))
    np.testing.assert_array_equal(load(path).xyz, xyz)
    np.testing.assert_array_equal(load(path).rgb, rgb)


def test_cancelled_load_leaves_no_cache_files(make_las, load, tmp_path):
    def cancel_load(event):
        if event.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(make_las(), listener=cancel_load)
    assert not [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"]


def test_load_scan_reports_unwritable_cache(make_las):
    path = make_las()
    with pytest.raises(ProjectError, match="cannot be cached"):
        load_scan(path, path / "cache")


def test_fingerprint_depends_only_on_content(make_las, load, cloud, tmp_path):
    path = make_las()
    fingerprint, first = compute_fingerprint(path), load(path).xyz.copy()
    assert compute_fingerprint(shutil.copy(path, tmp_path / "moved.las")) == fingerprint
    make_las(xyz=cloud[::-1])
    assert compute_fingerprint(path) != fingerprint
    np.testing.assert_allclose(load(path).xyz[::-1], first, atol=1e-5)


def test_load_and_export_preserve_order_across_chunks(tmp_path, load, export):
    path = Street(520_000).write(tmp_path / "street.las")
    source, scan = laspy.read(path), load(path)
    assert np.abs(scan.frame.to_file(scan.xyz) - source.xyz).max() < 1e-5
    copy, classes = export(path)
    np.testing.assert_array_equal(laspy.read(copy).classification, classes)


def test_load_scan_keeps_valid_cache_after_mmap_failure(make_las, load, monkeypatch):
    def fail_to_map(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    path, events = make_las(), []
    load(path)
    with monkeypatch.context() as patch:
        patch.setattr(np, "memmap", fail_to_map)
        with pytest.raises(ProjectError, match="cannot be opened: Too many open files"):
            load(path, listener=events.append)
    load(path, listener=events.append)
    assert not events


def test_load_scan_caches_each_column_assignment_separately(tmp_path, load, cloud):
    np.savetxt(path := tmp_path / "scan.xyz", cloud)
    first, second = (
        load(path, orientation=ReadOptions(columns=tuple(roles))) for roles in ("xyz", "yxz")
    )
    np.testing.assert_array_equal(first.xyz, second.xyz[:, [1, 0, 2]])
