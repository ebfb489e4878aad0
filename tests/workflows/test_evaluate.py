"""Evaluation with simulated clicks, and its metrics."""

import json

import laspy
import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import LabelError, TrainingError
from mpg.project import Scheme
from mpg.workflows.evaluate import evaluate
from mpg.workflows.evaluate.click_simulation import find_corrective_clicks, sample_random_clicks
from mpg.workflows.evaluate.metrics import Score
from mpg.workflows.requests import TrainingOptions

PREVIEW = TrainingOptions(effort="preview")


@pytest.fixture(scope="module")
def labelled_scan(small_street, tmp_path_factory):
    return small_street.write(tmp_path_factory.mktemp("truth") / "street.las", truth=True)


def test_iou_matches_equations_15_and_16():
    scheme = Scheme().adding("a", code=5).adding("b", code=0).adding("never true", code=9)
    score = Score.from_class_ids(np.array([1, 1, 1, 2, 2, 0]), np.array([1, 1, 2, 2, 3, 1]), scheme)
    assert score.iou == pytest.approx({5: 200 / 3, 0: 100 / 3})
    assert (score.miou, score.accuracy) == pytest.approx((50, 60))


@pytest.mark.parametrize(("proportional", "counts"), [(False, [6, 6]), (True, [10, 2])])
def test_random_clicks_follow_their_quotas(proportional, counts):
    truth = {4: np.repeat([1, 0], [900, 50]), 7: np.repeat([0, 2], [50, 100])}
    clicks = sample_random_clicks(truth, 12, np.random.default_rng(0), proportional=proportional)
    classes = [truth[scan_id][point] for scan_id, point in clicks]
    assert np.bincount(classes).tolist() == [0, *counts]
    assert sorted(classes[:2]) == [1, 2]


@pytest.mark.parametrize("strategy", ["even", "proportional", "suggested", "corrective"])
def test_every_strategy_improves_on_first_round(labelled_scan, strategy):
    result = evaluate([labelled_scan], "0.5%", strategy=strategy, options=PREVIEW)
    assert result.clicks == 100 and len(result.curve) == 9
    assert result.miou == result.curve[-1][1] > result.curve[0][1] + 5


def test_evaluate_scores_filters_and_test_scans_and_plots(labelled_scan, tmp_path):
    unseen = Street(points=20_000, seed=1).write(tmp_path / "unseen.las", truth=True)
    result = evaluate([labelled_scan], 90, test=[unseen], options=TrainingOptions(steps=30))
    scores = json.loads(json.dumps(result.to_json()))
    assert 10 < scores["test"]["miou"] < scores["miou"]
    for name in ("ppf", "plf"):
        assert 0 < scores["filters"][name]["retention"] < 100
    result.plot(tmp_path / "curve.svg")
    assert "<svg" in (tmp_path / "curve.svg").read_text()


@pytest.mark.parametrize(
    ("clicks", "expected_message"), [("many", "must be a count"), (3, "too few")]
)
def test_evaluate_rejects_invalid_click_budget(labelled_scan, clicks, expected_message):
    with pytest.raises(LabelError, match=expected_message):
        evaluate([labelled_scan], clicks, options=PREVIEW)


def test_evaluate_rejects_unlabelled_scans(demo):
    with pytest.raises(LabelError, match="fewer than two classes"):
        evaluate([demo.scan], 20, options=PREVIEW)


def test_real_facades_exceed_85_miou_with_95_clicks(real_data):
    assert evaluate(sorted(real_data.glob("facades/*.laz")), 95, options=PREVIEW).miou > 85


def test_withheld_points_are_neither_clicked_nor_scored(labelled_scan, tmp_path):
    las = laspy.read(labelled_scan)
    las.withheld = np.asarray(las.classification) == las.classification[0]
    las.write(tmp_path / "withheld.las")
    result = evaluate([tmp_path / "withheld.las"], 40, options=PREVIEW)
    assert len(result.iou) == 8 and las.classification[0] not in result.iou


def test_invalid_options_raise_training_error(demo):
    with pytest.raises(TrainingError, match=r"effort must be one of .*; got 'Preview'"):
        TrainingOptions(effort="Preview")
    with pytest.raises(TrainingError, match="steps must be at least 1"):
        TrainingOptions(steps=0)
    with pytest.raises(TrainingError, match=r"strategy must be one of .*; got 'random'"):
        evaluate(demo.scan, 20, strategy="random")


def test_corrective_clicks_use_a_large_budget(previewed, truth):
    clicks = find_corrective_clicks(previewed, {1: truth}, 90, np.random.default_rng(0))
    points = np.array([point for _, point in clicks])
    assert len(set(clicks)) > 60
    assert (previewed.labelling(1, points).class_id != truth[points]).all()
