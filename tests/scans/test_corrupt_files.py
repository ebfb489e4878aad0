"""An invalid file raises a ScanError that names the file and the cause."""

import struct
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpg.errors import ScanError
from mpg.scans import SUFFIXES, read_field, read_header


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".docx"])
@pytest.mark.parametrize("content", [None, b"", b"<html>Not found</html>", bytes(range(256)) * 9])
def test_read_header_rejects_missing_empty_and_wrong_format_files(tmp_path, suffix, content):
    path = tmp_path / f"street{suffix}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(ScanError, match=rf"street\{suffix} (does not|is empty|is not|has no)"):
        read_header(path)


def test_read_header_detects_truncation_at_record_boundary(make_las):
    path = make_las()
    path.write_bytes(path.read_bytes()[: 227 + 34 * 100])
    with pytest.raises(ScanError, match=r"scan.las ends after 100 of its 500 points"):
        read_header(path)


@pytest.mark.parametrize("kind", ["las", "laz", "<", "ascii"])
def test_load_scan_detects_truncation_at_any_offset(make_las, make_ply, load, kind):
    path = make_las(f"scan.{kind}", 7) if kind[0] == "l" else make_ply(encoding=kind)
    content = path.read_bytes()
    for length in np.geomspace(1, len(content) - 30, 40).astype(int):
        path.write_bytes(content[:length])
        with pytest.raises(ScanError, match=path.name):
            load(path)


@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(offset=st.integers(0, 520), value=st.sampled_from([0, 1, 127, 255]))
def test_corrupt_header_byte_loads_or_raises_scan_error(make_las, load, name, offset, value):
    path = make_las(name, 7)
    data = bytearray(path.read_bytes())
    data[offset] = value
    path.write_bytes(data)
    try:
        assert np.isfinite(load(path).xyz).all()
    except ScanError as error:
        assert name in str(error)


@pytest.mark.parametrize("point_format", [3, 7])
def test_corrupt_compression_settings_do_not_crash_decoder(make_las, capfd, point_format):
    path = make_las("scan.laz", point_format)
    content, rejected_count = path.read_bytes(), 0
    start = content.index(b"laszip encoded") + 52
    settings_and_chunk_table = [*range(start, start + 46), *range(len(content) - 14, len(content))]
    for offset, value in product(settings_and_chunk_table, (0, 1, 3, 255)):
        path.write_bytes(content[:offset] + bytes([value]) + content[offset + 1 :])
        try:
            assert len(read_field(path, "x")) == 500
        except ScanError:
            rejected_count += 1
    assert rejected_count > 40
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 3\n\n4 5 6\n7 8\n", "line 4: '7 8' is not 3 numbers"),
        ("1 2 3\n4 5 6 7\n", "line 2: '4 5 6 7' is not 3 numbers"),
        ("x,y,z,i\n1,2,3,n/a\n4,5,6,7", "line 2: '1,2,3,n/a' is not 4 numbers"),
        ("x,y,z\n1,2,3\n#REF!,2,3", "line 3: '#REF!,2,3' is not 3 numbers"),
        ("1,2,(3),4\n5,6,(7),8", "line 1: '1,2,.3.,4' is not 4 numbers"),
        ("x,y,z\nn/a,2,3\n4,5,6", "line 2: 'n/a,2,3' is not 3 numbers"),
    ],
)
def test_load_scan_reports_invalid_text_line(tmp_path, load, text, cause):
    (tmp_path / "a.xyz").write_text(text)
    with pytest.raises(ScanError, match=f"a.xyz, {cause}"):
        load(tmp_path / "a.xyz")


def test_read_header_rejects_undeclared_points(make_las):
    path = make_las()
    path.write_bytes(path.read_bytes() + path.read_bytes()[-34 * 3 :])
    with pytest.raises(ScanError, match="more than the 500 points"):
        read_header(path)


def test_read_header_rejects_truncated_pts(tmp_path):
    (tmp_path / "a.pts").write_text("3\n1 2 3\n4 5 6\n")
    with pytest.raises(ScanError, match="ends after 2 of its 3 points"):
        read_header(tmp_path / "a.pts")


def test_load_scan_rejects_scan_without_usable_points(make_las, load):
    with pytest.raises(ScanError, match="only withheld or invalid"):
        load(make_las(withheld=np.ones(500, bool)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_load_scan_rejects_inflated_point_counts_within_2_gb(make_las, make_ply, tmp_path):
    paths = []
    for declared_count in (4_000_000_000, 400_000_000):
        for suffix in ("las", "laz"):
            paths.append(make_las(f"{declared_count}.{suffix}", 6))
            data = bytearray(paths[-1].read_bytes())
            struct.pack_into("<Q", data, 247, declared_count)
            paths[-1].write_bytes(data)
        for encoding in ("<", "ascii"):
            paths.append(make_ply(f"{declared_count}-{len(encoding)}.ply", encoding=encoding))
            data = paths[-1].read_bytes()
            paths[-1].write_bytes(data.replace(b"vertex 500", b"vertex %d" % declared_count))
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
from mpg.errors import ScanError
from mpg.scans import load_scan
for path in sys.argv[2:]:
    try:
        load_scan(path, sys.argv[1])
    except ScanError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "cache", *paths]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[0] for line in lines] == [path.name for path in paths]
    assert all("00,000,000" in line for line in lines)


@pytest.mark.parametrize("value", ["300", "0.5", "nan"])
def test_read_field_rejects_ascii_ply_value_outside_declared_type(make_ply, value):
    path = make_ply(encoding="ascii", label=np.full(500, 77, np.uint8))
    path.write_text(path.read_text().replace(" 77\n", f" {value}\n", 1))
    with pytest.raises(ScanError, match=f"label is declared as uint8, but holds {value}"):
        read_field(path, "label")


def test_read_header_rejects_ascii_ply_too_short_for_point_count(make_ply):
    path = make_ply(encoding="ascii")
    path.write_text(path.read_text().replace("vertex 500", "vertex 400000000"))
    with pytest.raises(ScanError, match="too short for the 400,000,000 points"):
        read_header(path)
