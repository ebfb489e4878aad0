import laspy
import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from mpg.scans import load_scan, read_header
from mpg.scans.write import Annotation, write_scan

UTM_ORIGIN = np.array([691_000.0, 5_336_000.0, 520.0])


@pytest.fixture
def cloud():
    """Return 500 UTM points rounded to 1 mm, at a magnitude where float32 steps are 0.5 m."""
    return (UTM_ORIGIN + np.random.default_rng(0).uniform(0, 20, (500, 3))).round(3)


@pytest.fixture
def make_las(tmp_path, cloud):
    """Return a function that writes a LAS file whose unspecified fields hold random bits."""

    def write_las(name="scan.las", point_format=3, version=None, xyz=cloud, prepare=None, **fields):
        header = laspy.LasHeader(point_format=point_format, version=version)
        header.scales, header.offsets = fields.pop("scales", [0.001] * 3), xyz[0].round()
        if prepare:
            prepare(header)
        dtype = header.point_format.dtype()
        random_bytes = bytearray(np.random.default_rng(1).bytes(len(xyz) * dtype.itemsize))
        points = laspy.PackedPointRecord.from_buffer(random_bytes, header.point_format)
        las = laspy.LasData(header, points)
        for field in dtype.names:
            if dtype[field].base.kind == "f":
                las.points.array[field] = np.random.default_rng(2).random(points.array[field].shape)
        las.xyz, las.withheld = xyz, np.zeros(len(xyz), bool)
        for field, values in fields.items():
            las[field] = values
        needs_laszip = name.lower().endswith("z") and point_format >= 9
        las.write(tmp_path / name, laz_backend=laspy.LazBackend.Laszip if needs_laszip else None)
        return tmp_path / name

    return write_las


@pytest.fixture
def make_ply(tmp_path, cloud):
    """Return a function that writes a PLY file, with other elements `before` or `after`."""

    def write_ply(name="scan.ply", xyz=cloud, encoding="<", before=(), after=(), **fields):
        columns = dict(zip("xyz", np.transpose(xyz))) | fields
        vertices = np.empty(len(xyz), [(name, column.dtype) for name, column in columns.items()])
        for field, column in columns.items():
            vertices[field] = column
        elements = [*before, PlyElement.describe(vertices, "vertex"), *after]
        is_ascii = encoding == "ascii"
        ply = PlyData(elements, is_ascii, "=" if is_ascii else encoding, comments=["from a survey"])
        ply.write(tmp_path / name)
        return tmp_path / name

    return write_ply


@pytest.fixture
def faces():
    """Return a PLY element with a triangle and a quadrilateral."""
    table = np.empty(2, [("vertex_indices", object)])
    table["vertex_indices"] = [np.array([0, 1, 2]), np.array([2, 3, 4, 5])]
    return PlyElement.describe(table, "face")


@pytest.fixture
def load(tmp_path):
    """Return `load_scan` bound to a temporary cache directory."""
    return lambda path, **options: load_scan(path, tmp_path / "cache", **options)


@pytest.fixture
def export(tmp_path):
    """Return a function that exports a scan, and returns the output and its expected classes.

    The points' classes cycle through `codes`.
    """

    def export_scan(source, name=None, codes=(1, 5, 31), per_class=False, **options):
        header = read_header(source)
        classes = np.resize(codes, header.point_count)
        confidence = np.linspace(0, 1, header.point_count, dtype=np.float32)
        values = {"classification": classes, "confidence": confidence}
        annotation = Annotation(
            codes,
            lambda point_slice: {name: column[point_slice] for name, column in values.items()},
        )
        path = tmp_path / "out" / (name or source.name)
        if per_class:
            paths_by_code = {code: path.with_stem(f"{path.stem}_{code}") for code in codes}
            return write_scan(header, paths_by_code, annotation, **options), classes
        return write_scan(header, path, annotation, **options)[0], classes

    return export_scan
