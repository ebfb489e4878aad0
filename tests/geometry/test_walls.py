"""Tests of wall detection on generated surfaces whose walls are known exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpg.geometry.surface_sample import SurfaceSample
from mpg.geometry.wall_consolidation import consolidate_walls
from mpg.geometry.walls import Wall, detect_walls

VOXEL_SIZE, PATCH_SIZE = 0.05, 0.2


def sample_rectangle(corner, first_side, second_side):
    """Return patches on a rectangle, with normals of random sign."""
    rng, cross = np.random.default_rng(0), np.cross(first_side, second_side)
    count = int(np.linalg.norm(cross) / PATCH_SIZE**2)
    centres = corner + rng.random((count, 2)) @ np.array([first_side, second_side])
    normals = cross / np.linalg.norm(cross) * rng.choice([-1, 1], (count, 1))
    return create_sample(centres + rng.normal(0, 0.005, centres.shape), normals)


def create_sample(centres, normals):
    areas, is_own = np.full(len(centres), PATCH_SIZE**2, np.float32), np.ones(len(centres), bool)
    return SurfaceSample(np.float32(centres), np.float32(normals), areas, is_own)


def rotate_sample(sample, angle):
    cosine, sine = np.cos(angle), np.sin(angle)
    rotation = np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])
    return create_sample(sample.centres @ rotation, sample.normals @ rotation)


FACADE = sample_rectangle((0, 0, 0), (30, 0, 0), (0, 0, 12))
SIDE_CUES = {  # each puts the street at negative y
    "ground": sample_rectangle((0, 0, 0), (30, 0, 0), (0, -6, 0)),
    "roof": sample_rectangle((0, 0, 12), (30, 0, 0), (0, 4, 3)),
    "windows": sample_rectangle((0, 0.25, 4), (30, 0, 0), (0, 0, 1.5)),
}


@pytest.mark.parametrize("cue", SIDE_CUES)
@given(angle=st.floats(0, 2 * np.pi))
def test_detect_walls_finds_a_facade_and_its_street_side_at_any_azimuth(cue, angle):
    sample = rotate_sample(SurfaceSample.concatenate([FACADE, SIDE_CUES[cue]]), angle)
    (wall,) = detect_walls([sample], VOXEL_SIZE)
    assert np.dot(wall.normal, (np.sin(angle), -np.cos(angle))) > np.cos(np.radians(0.3))
    assert wall.centre == pytest.approx((15 * np.cos(angle), 15 * np.sin(angle)), abs=0.1)
    assert (wall.width, wall.bottom, wall.top) == pytest.approx((30, 0, 12), abs=0.2)


def test_detect_walls_turns_the_walls_of_a_room_inwards():
    faces = [sample_rectangle((0, y, 0), (6, 0, 0), (0, 0, 3)) for y in (0, 4)]
    faces += [sample_rectangle((x, 0, 0), (0, 4, 0), (0, 0, 3)) for x in (0, 6)]
    faces += [sample_rectangle((0, 0, z), (6, 0, 0), (0, 4, 0)) for z in (0, 3)]
    walls = detect_walls([SurfaceSample.concatenate(faces)], VOXEL_SIZE)
    assert sorted(round(wall.width) for wall in walls) == [4, 4, 6, 6]
    assert all(np.subtract((3, 2), wall.centre) @ wall.normal > 1.9 for wall in walls)


def test_detect_walls_joins_the_parts_of_a_wall_in_several_blocks():
    sample = SurfaceSample.concatenate([FACADE, SIDE_CUES["ground"]])
    blocks = [sample[np.abs(sample.centres[:, 0] - x) < 6] for x in (5, 15, 25)]
    (wall,) = detect_walls(blocks, VOXEL_SIZE)
    assert (wall.width, *wall.normal) == pytest.approx((30, 0, -1), abs=0.1)


def test_detect_walls_separates_collinear_buildings():
    blocks = [FACADE[np.abs(FACADE.centres[:, 0] - 15) > 3]]
    assert [round(wall.width) for wall in detect_walls(blocks, VOXEL_SIZE)] == [12, 12]


def test_detect_walls_ignores_foliage_and_ground():
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(20_000, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    foliage = create_sample(rng.uniform(0, 6, (20_000, 3)), normals)
    assert detect_walls([foliage, SIDE_CUES["ground"]], VOXEL_SIZE) == []


def create_plane(left, right, y=0.0, slope=0.0, top=10.0):
    normal = np.array([slope, -1]) / np.hypot(slope, 1)
    return Wall(((left + right) / 2, y), tuple(normal), right - left, 0, top, (right - left) * top)


@pytest.mark.parametrize(
    ("planes", "expected_widths"),
    [
        ([create_plane(0, 20, slope=0.015), create_plane(15, 39, slope=-0.015)], [39]),
        ([create_plane(0, 20), create_plane(15, 30, y=1.2)], [20, 10]),
        ([create_plane(0, 20), create_plane(5, 9, y=-1.2, top=3)], [20]),
        ([create_plane(0, 20), create_plane(5, 15, y=6)], [20, 10]),
    ],
    ids=["bent front", "overlapping step", "awning", "separate wall behind"],
)
def test_consolidated_walls_count_no_surface_twice(planes, expected_widths):
    widths = [wall.width for wall in consolidate_walls(planes, [])]
    assert widths == pytest.approx(expected_widths, abs=0.05)
