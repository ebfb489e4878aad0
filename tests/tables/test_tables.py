import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.errors import TableError
from mpg.tables import ClassRow, read_classes, read_clicks, write_classes, write_csv

CLICKS = [("é.laz", 691000.25, -12.5, 3.0, "fenêtre"), ("é.laz", 691001.0, 1.125, 4.0, 7)]


@pytest.fixture
def write_table(tmp_path):
    def write(text, name="list.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def to_tuples(clicks):
    return [(click.scan_name, click.x, click.y, click.z, click.label) for click in clicks]


@pytest.mark.parametrize(
    "text",
    [
        "scan,x,y,z,class\né.laz,691000.25,-12.5,3,fenêtre\né.laz,691001,1.125,4,7",
        "\ufeffScan;X;Y;Z;CLASS\r\né.laz;691000,25;-12,5;3;fenêtre\r\né.laz;691001;1,125;4;7,0\r\n",
        "sep=;\nClicks, by floor;;\n\nFile;X (m);Y [m];Z;Label;Note\n;;;;\n"
        "é.laz;691.000,25;−12,5;3; fenêtre ;top\n\né.laz;691.001;1,125;4;07;\n",
        'class,z,y,x,scan,\rfenêtre,3,-12.5,"691,000.25",é.laz,\r7.0,4,1.125,"691,001",é.laz,\r',
        'scan,x,y,z,class\né.laz,"691 000,25","-12,5",3,fenêtre\né.laz,691001,"1,125",4,7',
        "//scan\tx\ty\tz\tclass\ne\u0301.laz\t6.9100025E+05\t-12.5\t3\tfene\u0302tre\n"
        "scan\tx\ty\tz\tclass\né.laz\t691001\t1.125\t4\t7",
        "scan x  y z class\né.laz 691000.25  -12.5 3 fenêtre \n# later\né.laz 691001 1.125 4 7",
        "é.laz,691000.25,-12.5,3,fenêtre\né.laz,691001,1.125,4,7",
    ],
)
def test_read_clicks_accepts_spreadsheet_dialects(write_table, text):
    assert to_tuples(read_clicks(write_table(text))) == CLICKS


def test_read_clicks_accepts_cloudcompare_point_list(write_table):
    clicks = read_clicks(
        write_table("wall,1.5,2,3\nshop sign,4,5,6\n7,1,1,1\n", "picking_list.txt")
    )
    assert to_tuples(clicks)[1:] == [(None, 4, 5, 6, "shop sign"), (None, 1, 1, 1, 7)]
    assert [click.line_number for click in clicks] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no clicks"),
        ("x,y,z,class\n", "holds no clicks"),
        ("x,y,z\n1,2,3", "no column called class"),
        ("0,1.5,2,3\n1,4,5,6", "no row that names its columns"),
        ("Point #12,1.5,2,3", "line 1: the click has no class"),
        ("x,y,z,class\n\n1,2,,wall", "line 3: z is missing"),
        ("x,y,z,class\n1,nan,3,wall", "line 2: y is 'nan'"),
        ("x,y,z,class\n1,2,3,256", "256 is not a class code"),
        ("x,y,z,class\n1,2,3,1.5", "1.5 is not a class code"),
        ("x,y,z,class\n1,5,2,5,3,5,wall", "7 cells for 4 columns"),
        ("x;y;z;class\n1,234;5.678;3;wall", "comma in 1,234"),
        ("x;y;z;class\n1,5;2;3;wall\n1.5;2;3;wall", "line 3: x is '1.5'"),
        ('x,y,z,class\n1,2,3,"wall\n4,5,6,door\n', "quote"),
        (b"PK\x03\x04\x81\x8d\xff", "Save it as 'CSV UTF-8'"),
    ],
)
def test_read_clicks_error_names_the_cause(write_table, text, cause):
    with pytest.raises(TableError, match=f"list.csv.*{cause}"):
        read_clicks(write_table(text))


@pytest.mark.parametrize(
    "text",
    [
        "code,name,colour\n0,wall,#FF0080\n65,shop sign,",
        "Class list\nName;Class;Color\nwall;0;ff0080\n;;\nshop sign;65,0;",
        "ID\tClass\tR\tG\tB\n0\twall\t255\t0\t128\n65\tshop sign",
        'class,name,rgb\n0,wall,"255, 0, 128"\n65,shop sign,',
        "0,wall,#ff0080\n65,shop sign",
    ],
)
def test_read_classes_accepts_spreadsheet_dialects(write_table, text):
    assert read_classes(write_table(text)) == [
        ClassRow("wall", 0, "#FF0080"),
        ClassRow("shop sign", 65),
    ]


def test_read_classes_accepts_json_and_names_only(write_table):
    assert read_classes(write_table('{"1": "wall"}', "a.json")) == [ClassRow("wall", 1)]
    assert read_classes(write_table("name\nshop sign\n")) == [ClassRow("shop sign")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("code,name\n1,wall\n2,Wall", "line 3: Wall is listed twice"),
        ("code,name\n1,wall\n1,door", "share the code 1"),
        ("code,name\nW,wall", "'W' is not a class code"),
        ("code,name\n1,", "no name"),
        ("name,colour\nwall,sandy", "'sandy' is not a colour"),
        ("name\n" + "\n".join(f"c{n}" for n in range(256)), "at most 255"),
    ],
)
def test_read_classes_error_names_the_cause(write_table, text, cause):
    with pytest.raises(TableError, match=cause):
        read_classes(write_table(text))


@given(st.text("=+-@'\",;| aé1", min_size=1).filter(lambda name: name == name.strip()))
def test_class_names_round_trip_with_formulas_escaped(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "classes.csv"
    write_classes(path, [ClassRow(name, 3, "#010203")])
    assert read_classes(path) == [ClassRow(name, 3, "#010203")]
    assert list(csv.reader(path.read_text("utf-8-sig").splitlines()))[1][1][0] not in "=+-@"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Tür", "fenêtre", "señal", "côté", "m²", "€", "œil"])
def test_excel_encodings_preserve_accents(write_table, encoding, name):
    [click] = read_clicks(write_table(f"x;y;z;class\r\n1,5;2;3;{name}\r\n".encode(encoding)))
    assert (click.x, click.label) == (1.5, name)
    assert read_classes(write_table(f"code\tname\r\n4\t{name}".encode(encoding))) == [
        ClassRow(name, 4)
    ]


def test_write_csv_does_not_escape_negative_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", ["x"], [[-1.5]])
    assert (tmp_path / "a.csv").read_text("utf-8-sig") == "x\n-1.5\n"


@given(st.text('xyzclas,;"\n\t 1.\0', max_size=40))
def test_arbitrary_text_is_parsed_or_raises_table_error(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    for read, header in ((read_clicks, "x,y,z,class\n"), (read_clicks, ""), (read_classes, "")):
        path.write_text(header + text)
        try:
            assert read(path)
        except TableError as error:
            assert str(error).startswith("any.csv")
