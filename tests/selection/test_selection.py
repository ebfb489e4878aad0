"""Candidates and repeats on a generated wall with recessed windows, without the model."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpg.errors import LabelError
from mpg.geometry.walls import Wall
from mpg.imaging.cameras import Camera
from mpg.selection.candidates import list_candidates
from mpg.selection.elevations import WallPoints
from mpg.selection.prompts import Prompt, ScoredMask
from mpg.selection.repeats import find_repeats
from mpg.selection.view_image import render_view

SPACING = 0.05
WINDOW_CENTRES = ((-4, 2), (-1, 2), (2, 2), (-4, 4.5), (2, 4.5))  # metres along the wall, and up
WALL = Wall(centre=(0, 0), normal=(0, -1), width=12, bottom=0, top=6, area=72)


@dataclass
class Facade:
    """A grey wall with recessed windows and a door, a room behind it and a sign in front."""

    xyz: np.ndarray
    parts: np.ndarray  # 1 to 5 for the windows, or one of the constants below

    DOOR, ROOM, SIGN = 6, 7, 8

    @property
    def colours(self):
        return np.full((len(self.xyz), 3), 0.5, np.float32)

    def render_view(self, yaw=0.0):
        forward = np.array([np.sin(yaw), np.cos(yaw), 0])
        camera = Camera((0, 0, 3) - 20 * forward, forward, (12, 20), 400, 1, 100, True)
        return render_view(camera, self.xyz, self.colours, SPACING, [WALL])

    def compute_iou(self, region, part):
        is_selected, is_expected = region.contains_points(self.xyz), self.parts == part
        return (is_selected & is_expected).sum() / (is_selected | is_expected).sum()


@pytest.fixture(scope="module")
def facade():
    x, z = np.mgrid[-6:6:SPACING, 0:6:SPACING].reshape(2, -1) + SPACING / 2
    parts = np.zeros(len(x), int)
    for number, (along, height) in enumerate(WINDOW_CENTRES, 1):
        parts[(abs(x - along) < 0.6) & (abs(z - height) < 0.8)] = number
    parts[(abs(x - 4.7) < 1) & (z < 3.5)] = Facade.DOOR
    wall = np.column_stack([x, 0.2 * (parts > 0), z])
    room = wall[(abs(x + 1) < 2) & (z < 4)] * (1, 0, 1) + (0, 2, 0)
    sign = wall[(abs(x + 1) < 0.5) & (abs(z - 4.5) < 0.5)] - (0, 1.5, 0)
    has_return = (parts != 2) | (x > -1.1)  # The room shows through the rest of that window.
    xyz = np.vstack([wall[has_return], room, sign]).astype(np.float32)
    return Facade(
        xyz, np.r_[parts[has_return], [Facade.ROOM] * len(room), [Facade.SIGN] * len(sign)]
    )


def create_prompt(view, position, is_included=True):
    return Prompt(tuple(view.camera.project_points(np.float32([position]))[1][0]), is_included)


@settings(max_examples=5)
@given(yaw=st.floats(-0.5, 0.5))
def test_first_candidate_is_the_recessed_window_from_any_direction(facade, yaw):
    view = facade.render_view(yaw)
    candidates = list_candidates(view, [create_prompt(view, (2, 0.2, 2))], [], [WALL])
    assert facade.compute_iou(candidates[0].region, 3) > 0.7


@pytest.mark.parametrize(
    ("position", "part"), [((-0.8, 0.2, 2), 2), ((-1, -1.5, 4.5), Facade.SIGN)]
)
def test_candidates_omit_what_lies_behind_the_object(facade, position, part):
    view = facade.render_view()
    prompt = create_prompt(view, position)
    row, column = prompt.pixel_index
    mask = np.zeros_like(view.depths, bool)
    mask[row - 12 : row + 12, column - 14 : column + 6] = True  # with some of the background
    candidates = list_candidates(view, [prompt], [ScoredMask(mask, 0.9)], [WALL])
    assert len(candidates) > 1
    for candidate in candidates:
        selected_parts = facade.parts[candidate.region.contains_points(facade.xyz)]
        assert (selected_parts == part).mean() > (0.99 if part == Facade.SIGN else 0.6)
        assert Facade.ROOM not in selected_parts


def test_empty_view_has_no_candidates(facade):
    camera = Camera(np.array([0, -20, 3]), np.array([0, -1, 0]), (6, 6), 400, 1, 100, True)
    view = render_view(camera, facade.xyz, facade.colours, SPACING, [WALL])
    assert list_candidates(view, [Prompt((5, 5))], [], [WALL]) == []


def test_repeats_are_the_other_windows_and_not_the_door(facade):
    points = WallPoints(facade.xyz, facade.colours, SPACING)
    repeats = find_repeats(facade.xyz[facade.parts == 1], points, [WALL])
    regions = [repeat.region for repeat in repeats if repeat.is_likely]
    ious = np.array([[facade.compute_iou(row, part) for part in (2, 3, 4, 5)] for row in regions])
    assert ious.max(axis=0).min() > 0.7
    assert len(regions) == 4, [repeat.score for repeat in repeats]


def test_image_features_rank_windows_of_equal_shape(facade):
    features = np.random.default_rng(0).normal(size=(9, 16))[[0, 1, 2, 2, 1, 2, 2, 0, 0]]
    points = WallPoints(facade.xyz, facade.colours, SPACING, features[facade.parts].__getitem__)
    best, second, *_ = find_repeats(facade.xyz[facade.parts == 1], points, [WALL])
    assert facade.compute_iou(best.region, 4) > 0.7
    assert best.score > second.score + 0.1


def test_find_repeats_rejects_an_example_that_is_no_object(facade):
    points = WallPoints(facade.xyz, facade.colours, SPACING)
    with pytest.raises(LabelError, match="Label one whole object"):
        find_repeats(facade.xyz[:1], points, [WALL])
