"""The labels held out from training, and the gate's use of them."""

from dataclasses import replace

import numpy as np
import pytest

from mpg.method import recipes, training
from mpg.method.training import Trainer
from mpg.project import Origin, Stroke
from mpg.workflows.audit.accuracy import assess_accuracy
from mpg.workflows.events import GateDecided
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import find_last_model, get_last_gate
from mpg.workflows.train import train_project
from mpg.workflows.train.holdout import HoldoutSet


@pytest.fixture
def train_with_gate(monkeypatch):
    """Return a function that trains briefly and returns the gate's event and stage 2's rules."""
    compute_objective, rules = training.compute_objective, []

    def record_rule(model, *arguments):
        if model.teacher:
            rules.append(arguments[-1] and arguments[-1].rule)
        return compute_objective(model, *arguments)

    def train_with_gate(project, steps=(2, 2), **changes):
        monkeypatch.setattr(recipes, "STANDARD", replace(recipes.STANDARD, steps=steps, **changes))
        events = []
        train_project(project, TrainingOptions(), listener=events.append)
        (gate_event,) = (event for event in events if isinstance(event, GateDecided))
        stored_description = get_last_gate(project.snapshot()).describe_decision(project.scheme)
        assert stored_description == gate_event.describe_decision(project.scheme)
        return gate_event, set(rules)

    monkeypatch.setattr(training, "compute_objective", record_rule)
    return train_with_gate


def test_gate_keeps_default_rule_without_held_out_labels(previewed, train_with_gate):
    gate_event, rules = train_with_gate(previewed)
    assert (gate_event.gate.verdict, gate_event.gate.held_out_count, rules) == (
        "undecided",
        0,
        {None},
    )


def test_gate_selects_floor_and_consumes_audit_that_contradicts_teacher(
    previewed, truth, audit_truly, train_with_gate
):
    audit_truly(previewed, np.random.default_rng(0).permutation(truth))
    gate_event, rules = train_with_gate(previewed, (60, 2), confidence_power=1, boundary=0.5)
    assert gate_event.gate.confident_count > 10
    assert (gate_event.gate.verdict, rules) == ("floor", {"floor"})
    assert "Label noise: " in gate_event.describe_decision(previewed.scheme)
    assert previewed.audit_table.audits[0].is_used_for_gate
    assert assess_accuracy(previewed.snapshot()).estimate is None


def test_undecided_gate_leaves_audit_usable_for_accuracy(previewed, audit_truly, train_with_gate):
    audit_truly(previewed, count=30)
    gate_event, rules = train_with_gate(previewed, (60, 2))
    assert gate_event.gate.reliability[1] > 0.9
    assert (gate_event.gate.verdict, rules) == ("undecided", {None})
    assert assess_accuracy(previewed.snapshot()).estimate.accuracy.sample_count == 30


def test_held_out_clicks_are_excluded_from_training_preview(previewed, truth):
    def create_holdout(afresh=True):
        snapshot = previewed.snapshot(examples_only=True)
        return HoldoutSet.from_preview(
            ProjectPreview(snapshot, prepare_scans(snapshot)), afresh=afresh
        )

    assert not len(create_holdout().clicks)
    points = np.arange(0, len(truth), 8)
    strokes = (Stroke(1, points[truth[points] == i], i, Origin.CLICK) for i in set(truth.tolist()))
    previewed.edit("Clicks", strokes)
    holdout, clicks = create_holdout(), previewed.get_labels(1).point_indices
    assert len(holdout.clicks) == pytest.approx(0.1 * len(clicks), abs=9)
    assert np.array_equal(holdout.clicks["answer"], truth[holdout.clicks["point"]])
    assert np.array_equal(holdout.gate_points, holdout.clicks)
    assert np.array_equal(
        holdout.training_preview.labels[1].point_indices,
        np.setdiff1d(clicks, holdout.clicks["point"]),
    )
    assert not len(create_holdout(afresh=False).gate_points)


def test_resumed_run_holds_out_same_clicks_after_new_click(previewed, truth, monkeypatch):
    class InterruptionError(Exception):
        pass

    def record_held_out(*args, create=HoldoutSet.from_preview, **kwargs):
        held_out = create(*args, **kwargs)
        held_out_points.append(set(held_out.clicks["point"].tolist()))
        if len(held_out_points) == 2:
            raise InterruptionError
        return held_out

    def stop_at_first_checkpoint(trainer, *args, save=Trainer.save_checkpoint):
        save(trainer, *args)
        raise InterruptionError

    held_out_points, points = [], np.arange(8, len(truth), 8)
    strokes = (Stroke(1, points[truth[points] == i], i, Origin.CLICK) for i in set(truth.tolist()))
    previewed.edit("Clicks", strokes)
    monkeypatch.setattr(HoldoutSet, "from_preview", record_held_out)
    monkeypatch.setattr(Trainer, "save_checkpoint", stop_at_first_checkpoint)
    monkeypatch.setattr("mpg.workflows.train.network.CHECKPOINT_INTERVAL", 0)
    for point in (1, 2):
        previewed.click(1, point, int(truth[point]))
        with pytest.raises(InterruptionError):
            train_project(previewed, TrainingOptions(steps=2))
    assert len(held_out_points[0]) > 110 and held_out_points[1] == held_out_points[0]


def test_warm_start_holds_out_no_label_that_the_network_has_learned(clicked, truth, monkeypatch):
    held_out_points, list_points = [], HoldoutSet.list_points

    def record_points(holdout):
        held_out_points.append(set(list_points(holdout)))
        return list_points(holdout)

    monkeypatch.setattr(HoldoutSet, "list_points", record_points)
    rng, learned_points = np.random.default_rng(0), []
    for click_count in (300, 100):
        points = rng.choice(len(truth), click_count, replace=False)
        clicked.edit("Clicks", [Stroke(1, [point], truth[point], Origin.CLICK) for point in points])
        train_project(clicked, TrainingOptions(steps=2))
        learned_points.append(ModelCard.load(find_last_model(clicked)).learned_points)
    assert len(held_out_points[1]) > len(held_out_points[0]) > 15
    assert len(learned_points[0]) > 250 and learned_points[0] < learned_points[1]
    assert learned_points[1].isdisjoint(held_out_points[1])
