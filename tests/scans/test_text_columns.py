"""Column roles of text scans: from titles, from values, from the user and from version 1."""

import json

import laspy
import numpy as np
import pytest

from mpg.errors import AmbiguousColumnsError, ScanError
from mpg.scans import ReadOptions, load_scan, preview_columns, read_field, read_header
from mpg.scans.columns import VERSION_1_COLUMNS, parse_columns
from mpg.scans.write import Annotation, write_scan
from mpg_annotator.cli.info import print_scan_info

POINT_COUNT = 6000


@pytest.fixture(scope="module")
def values():
    """Return columns by name. The rows are sorted by class, and the first class is dark red."""
    random = np.random.default_rng(5)
    x, y, z = (random.random((3, POINT_COUNT)) * [[30], [20], [8]]).round(3)
    x.sort()
    label = (x // 10).astype(int)
    colours = np.array([[150, 40, 30], [200, 190, 160], [60, 130, 70]])[label].T
    colours += random.integers(-25, 26, colours.shape)
    normals = np.abs(random.normal(size=(3, POINT_COUNT)))
    index = np.arange(POINT_COUNT)
    return {
        **dict(zip("xyz", (x, y, z))),
        **dict(zip("rgb", colours)),
        **dict(zip(("rf", "gf", "bf"), colours / 255)),
        **dict(zip(("r16", "g16", "b16"), colours * 257)),
        **dict(zip(("xmm", "ymm", "zmm"), np.rint([x * 1000, y * 1000, z * 1000]))),
        **dict(zip(("nx", "ny", "nz"), normals / np.linalg.norm(normals, axis=0))),
        "lon": 11.5 + x / 74_000,
        "lat": 48.1 + y / 111_000,
        "class": label + 1,
        "instance": x // 2 * 10 + y // 2,
        "i8": random.integers(0, 256, POINT_COUNT),
        "i16": random.integers(0, 40_000, POINT_COUNT),
        "if": random.random(POINT_COUNT),
        "index": index,
        "shuffled": random.permutation(index),
        "row": index % 100,
        "col": index // 100,
        "time": 5000 + index / 1000,
        "alpha": np.full(POINT_COUNT, 255),
    }


@pytest.fixture
def write_text_scan(tmp_path, values):
    def write(layout, header="", name="scan.txt", delimiter=" ", encoding="utf-8"):
        table = np.column_stack([values[column] for column in layout.split()])
        path = tmp_path / name
        np.savetxt(path, table, "%.12g", delimiter, header=header, comments="", encoding=encoding)
        return path

    return write


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("x y z", "x,y,z"),
        ("x y z r g b", "x,y,z,r,g,b"),
        ("x y z rf gf bf", "x,y,z,r,g,b"),
        ("x y z r16 g16 b16", "x,y,z,r,g,b"),
        ("xmm ymm zmm r g b", "x,y,z,r,g,b"),
        ("x y z r g b class", "x,y,z,r,g,b,keep"),
        ("x y z r g b alpha", "x,y,z,r,g,b,keep"),
        ("x y z class r g b", "x,y,z,keep,r,g,b"),
        ("x y z i16 r g b class", "x,y,z,intensity,r,g,b,keep"),
        ("y x z if r g b", "x,y,z,intensity,r,g,b"),
        ("x y z nx ny nz", "x,y,z,keep,keep,keep"),
        ("x y z nx ny nz r g b", "x,y,z,keep,keep,keep,r,g,b"),
        ("x y z i8", "x,y,z,intensity"),
        ("x y z i8 class", "x,y,z,intensity,keep"),
        ("x y z class", "x,y,z,keep"),
        ("x y z instance", "x,y,z,keep"),
        ("x y z index", "x,y,z,keep"),
        ("x y z row", "x,y,z,keep"),
        ("index x y z r g b", "keep,x,y,z,r,g,b"),
        ("row col z", "x,y,z"),
    ],
)
def test_unambiguous_layouts_are_inferred(write_text_scan, layout, expected):
    assert read_header(write_text_scan(layout)).column_roles == parse_columns(expected)


@pytest.mark.parametrize(
    "layout",
    [
        "row col x y z r g b",
        "row col x y z",
        "class x y z",
        "shuffled x y z",
        "time x y z",
        "if x y z",
        "index x y",
        "index xmm ymm zmm",
        "row col xmm ymm zmm r g b",
        "x y z i8 r g b",
        "x y z i8 row col",
        "x y z i8 instance class",
        "x y z shuffled",
        "lon lat z",
        "lat lon z r g b",
    ],
)
def test_ambiguous_layouts_are_rejected(write_text_scan, layout):
    with pytest.raises(AmbiguousColumnsError, match=r"scan\.txt .* --columns"):
        read_header(write_text_scan(layout))


def test_pts_has_intensity_before_colour(write_text_scan):
    path = write_text_scan("x y z i8 r g b", str(POINT_COUNT), "scan.pts")
    assert read_header(path).column_roles == parse_columns("x,y,z,intensity,r,g,b")


def test_error_and_preview_cover_the_whole_file(write_text_scan, values):
    path = write_text_scan("row col x y z")
    with pytest.raises(AmbiguousColumnsError, match=r"column 2: 0 to 59;.*keep,keep,x,y,z"):
        read_header(path)
    preview = preview_columns(path)
    assert preview.ranges[1] == (0, 59)
    assert preview.rows[1] == ("1", "0", *(f"{values[axis][1]:.12g}" for axis in "xyz"))


@pytest.mark.parametrize(
    ("header", "layout", "expected"),
    [
        ("Time,Latitude,Longitude,Elevation", "time lat lon z", "keep,lat,lon,z"),
        ("lat,lon,Easting,Northing,Alt", "lat lon x y z", "keep,keep,x,y,z"),
        ("i,j,Point X,Point Y,Point Z", "row col x y z", "keep,keep,x,y,z"),
        ("r,c,x,y,z,label", "row col x y z class", "keep,keep,x,y,z,class"),
        (",x,y,z", "index x y z", "keep,x,y,z"),
    ],
)
def test_titles_assign_roles(write_text_scan, header, layout, expected):
    path = write_text_scan(layout, header, delimiter=",")
    assert read_header(path).column_roles == parse_columns(expected)


@pytest.mark.parametrize(
    "header", ["Hochwert Rechtswert Höhe", "# northing easting height in metres"]
)
def test_unusable_header_is_not_ignored(write_text_scan, header):
    with pytest.raises(AmbiguousColumnsError, match="header line"):
        read_header(write_text_scan("y x z", header))


@pytest.mark.parametrize(
    ("header", "layout"), [("Lat Lon Height", "lat lon z"), ("X [mm] Y [mm] Z [m]", "xmm ymm z")]
)
def test_titles_give_the_unit(write_text_scan, tmp_path, header, layout):
    scan = load_scan(write_text_scan(layout, header), tmp_path / "cache")
    np.testing.assert_allclose(np.ptp(scan.bounds, axis=0), [30, 20, 8], rtol=0.06)


def test_given_roles_override_titles_and_the_cache(write_text_scan, tmp_path, values):
    path = write_text_scan("y x z class i8", "x y z intensity class")
    load_scan(path, tmp_path / "cache")
    columns = parse_columns("y,x,z,keep,skip")
    scan = load_scan(path, tmp_path / "cache", orientation=ReadOptions(columns=columns))
    np.testing.assert_allclose(scan.frame.to_file(scan.xyz)[:, 0], values["x"], atol=1e-5)
    assert scan.intensity is None
    assert not read_header(path, columns).has_roles("classification")


def test_export_uses_the_given_roles(write_text_scan, tmp_path, values):
    path = write_text_scan("row col x y z r g b class")
    columns = parse_columns("skip,keep,x,y,z,r,g,b,class")
    annotation = Annotation([7], lambda rows: {"classification": np.full(POINT_COUNT, 7)[rows]})
    write_scan(read_header(path, columns), tmp_path / "out.las", annotation)
    exported = laspy.read(tmp_path / "out.las")
    np.testing.assert_allclose(exported.x, values["x"], atol=1e-4)
    np.testing.assert_array_equal(exported.blue, values["b16"])
    np.testing.assert_array_equal(exported.column_2, values["col"])
    np.testing.assert_array_equal(exported.original_classification, values["class"])
    np.testing.assert_array_equal(read_field(path, "classification", columns), values["class"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,w", "unknown role 'w'"),
        ("x,x,y,z", "repeat 'x'"),
        ("x,lat,z", "either x, y and z"),
        ("x,y,z,r", "all of r, g and b"),
        ("x,y,z,class", "4 roles were given for 3 columns"),
        ("lon,lat,z", "'lon' column exceeds 360 degrees"),
    ],
)
def test_invalid_roles_name_the_cause(write_text_scan, text, cause):
    with pytest.raises(ScanError, match=cause):
        read_header(write_text_scan("xmm ymm z"), parse_columns(text))


@pytest.mark.parametrize(
    ("header", "layout", "expected"),
    [
        ("", "row col x y z", "x,y,z,keep,keep"),
        ("", "index x y z i8", "keep,x,y,z,intensity"),
        ("", "x y z r g b class", "x,y,z,intensity,r,g,b"),
        ("Time Lat Lon Z", "time lat lon z", "x,y,z,intensity"),
        ("Y (ft) X (ft) Z (ft)", "y x z", "y,x,z"),
    ],
)
def test_version_1_scans_keep_their_roles(write_text_scan, header, layout, expected):
    scan_header = read_header(write_text_scan(layout, header), VERSION_1_COLUMNS)
    assert (scan_header.column_roles, scan_header.unit) == (parse_columns(expected), None)


def test_raster_grid_is_rejected(tmp_path):
    header = "NCOLS 3\nNROWS 2\nXLLCORNER 0\nYLLCORNER 0\nCELLSIZE 1\n"
    (tmp_path / "dem.asc").write_text(header + "1.5 2.5 3.5\n4.5 5.5 6.5\n")
    with pytest.raises(ScanError, match=r"dem\.asc is an ASCII raster grid"):
        read_header(tmp_path / "dem.asc")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_excel_encodings_are_decoded(write_text_scan, values, encoding):
    path = write_text_scan("x y z i8", "x\ty\tz\tGüte", delimiter="\t", encoding=encoding)
    np.testing.assert_array_equal(read_field(path, "Güte"), values["i8"])


def test_comment_in_another_code_page_is_skipped(write_text_scan):
    path = write_text_scan("x y z", "# 点群データ、単位", encoding="shift_jis")
    assert read_header(path).point_count == POINT_COUNT


def test_info_shows_roles(write_text_scan, capsys):
    path, columns = write_text_scan("row x y z i8"), parse_columns("skip,x,y,z,class")
    assert print_scan_info([path], as_json=True, columns=columns)
    [metadata] = json.loads(capsys.readouterr().out)
    assert metadata["columns"] == ["skip", "x", "y", "z", "class"]
    assert metadata["roles"] == {"x": "x", "y": "y", "z": "z", "class": "classification"}
    assert print_scan_info([path], as_json=False, columns=columns)
    assert "columns skip,x,y,z,class" in capsys.readouterr().out
