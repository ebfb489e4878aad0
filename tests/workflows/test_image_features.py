"""Tests of the workflows with the real image encoder, and without its weights."""

import shutil
import time
from contextlib import closing
from functools import partial

import laspy
import numpy as np
import pytest

from mpg.errors import WeightsError
from mpg.imaging.feature_store import DIRECTORY_NAME
from mpg.imaging.weights import DIRECTORY_VARIABLE, FILE_NAMES
from mpg.project import Project
from mpg.workflows.apply import apply_model
from mpg.workflows.assistant import Assistant
from mpg.workflows.events import Failed, ImageFeaturesReady, Notice, ResultReady
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.project_setup import populate_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.settings import IMAGE_FEATURES_KEY, find_last_model
from mpg.workflows.train import train_project

ON, AUTO, OFF = (TrainingOptions("preview", image_features=mode) for mode in ("on", "auto", "off"))


def compute_confidence(project, options, listener=lambda _: None):
    train_project(project, options, listener=listener)
    return project.labelling(1).confidence


def poll_until_idle(assistant):
    events, deadline = assistant.poll(), time.monotonic() + 180
    while not assistant.is_idle:
        assert time.monotonic() < deadline, events
        time.sleep(0.02)
        events += assistant.poll()
    assert not [event for event in events if isinstance(event, Failed)]
    return events


@pytest.fixture(params=["absent", "truncated"])
def without_weights(request, monkeypatch, tmp_path):
    (tmp_path / "truncated").mkdir()
    for file_name in FILE_NAMES:
        (tmp_path / "truncated" / file_name).write_text("{}")
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / request.param))
    return tmp_path / request.param


def test_train_project_uses_image_features_reproducibly_and_only_when_on(clicked, truth):
    plain = compute_confidence(clicked, OFF)
    with_images = compute_confidence(clicked, AUTO)
    assert not np.array_equal(with_images, plain)
    assert np.mean(clicked.labelling(1).class_id == truth) > 0.8

    events = []
    assert np.array_equal(compute_confidence(clicked, ON, events.append), with_images)
    assert not [event for event in events if isinstance(event, ImageFeaturesReady)]
    cache_directory = clicked.paths.get_cache_directory(clicked.scans[1])
    next(cache_directory.glob("voxels-*/0/patches.npy")).write_bytes(b"damaged")
    assert np.array_equal(compute_confidence(clicked, ON), with_images)
    shutil.rmtree(cache_directory)
    assert np.array_equal(compute_confidence(clicked, ON), with_images)

    assert np.array_equal(compute_confidence(clicked, OFF), plain)
    clicked.set_setting(IMAGE_FEATURES_KEY, False)
    assert np.array_equal(compute_confidence(clicked, AUTO), plain)


def test_train_project_without_weights_reports_it_and_gives_the_plain_result(
    clicked, without_weights
):
    events = []
    plain = compute_confidence(clicked, OFF)
    assert np.array_equal(compute_confidence(clicked, AUTO, events.append), plain)
    (notice,) = (event for event in events if isinstance(event, Notice))
    assert str(without_weights) in notice.text
    with pytest.raises(WeightsError):
        train_project(clicked, ON)


def test_project_preview_sharpens_borders_only_to_classes_of_the_block(clicked):
    snapshot = clicked.snapshot(examples_only=True)
    preview = ProjectPreview(snapshot, prepare_scans(snapshot))
    (block,) = preview.predict_blocks(1)
    voxels, probabilities = preview.sharpen_borders(1, block)
    before = block.probabilities.argmax(axis=1)[block.owned_patch_indices]
    assert 0 < len(voxels) < len(before)
    assert 0 < np.mean(probabilities.argmax(axis=1) != before[voxels]) < 0.2


def test_compute_image_features_can_be_cancelled_and_resumed(clicked):
    def cancel_at_first_view(event):
        if getattr(event, "total", 0) > 1:
            raise KeyboardInterrupt

    snapshot, events = clicked.snapshot(examples_only=True), []
    scans = prepare_scans(snapshot)
    with pytest.raises(KeyboardInterrupt):
        compute_image_features(scans, snapshot, ON, cancel_at_first_view)
    assert not scans.uses_images
    compute_image_features(scans, snapshot, ON, events.append)
    assert scans.uses_images and ImageFeaturesReady(1) in events


def test_apply_model_needs_no_weights_for_a_model_without_image_features(
    previewed, demo, tmp_path, without_weights
):
    (applied,) = apply_model(find_last_model(previewed), demo.scan, tmp_path / "out", options=ON)
    assert len(laspy.read(applied)) == previewed.scans[1].point_count


def test_assistant_shows_the_geometric_preview_first_and_follows_the_switch(demo, tmp_path):
    with Project.create(tmp_path / "project") as project:
        populate_project(project, [demo.scan], demo.clicks, demo.classes)
        with closing(Assistant(project, auto_train=False, options=AUTO)) as assistant:
            events = poll_until_idle(assistant)
            kinds = [type(e) for e in events if isinstance(e, ResultReady | ImageFeaturesReady)]
            assert kinds == [ResultReady, ImageFeaturesReady, ResultReady]
            with_images = project.labelling(1).confidence
            project.set_setting(IMAGE_FEATURES_KEY, False)
            poll_until_idle(assistant)
            plain = project.labelling(1).confidence
        assert np.array_equal(compute_confidence(project, ON), with_images)
        assert np.array_equal(compute_confidence(project, OFF), plain)


def test_assistant_keeps_the_predictions_of_a_reopened_project_until_an_edit(previewed):
    plain = previewed.labelling(1).confidence
    with closing(Assistant(previewed, auto_train=False, options=AUTO)) as assistant:
        assistant.set_visible_scans([1])
        assert ImageFeaturesReady(1) in poll_until_idle(assistant)
        assert np.array_equal(previewed.labelling(1).confidence, plain)
        clicks = previewed.get_labels(1).clicks
        repeat_click = partial(
            previewed.click, 1, int(clicks.point_indices[0]), int(clicks.class_id[0])
        )
        repeat_click()
        poll_until_idle(assistant)
        with_images = previewed.labelling(1).confidence
        assert not np.array_equal(with_images, plain)

        cache_directory = previewed.paths.get_cache_directory(previewed.scans[1])
        shutil.rmtree(cache_directory / DIRECTORY_NAME)
        repeat_click()
        assert ImageFeaturesReady(1) in poll_until_idle(assistant)
        assert np.array_equal(previewed.labelling(1).confidence, with_images)
