"""Training runs: their committed results, saved networks and file descriptors."""

import subprocess
import sys

import numpy as np
import pytest

from mpg.demo import Street
from mpg.workflows.events import Progress, TrainingFinished
from mpg.workflows.model_store import ModelCard
from mpg.workflows.requests import TrainingOptions, TrainingRequest
from mpg.workflows.result_commit import STORED_EVENTS
from mpg.workflows.settings import (
    NETWORK_FILE_NAME,
    find_last_model,
    find_last_network,
    get_trained_revision,
)
from mpg.workflows.train import train_model, train_project
from mpg.workflows.train.callbacks import RunCallbacks

PREVIEW = TrainingOptions(effort="preview")
PREVIEW_LOOP = """
import gc, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import psutil
from mpg.project import Project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project

gc.disable()
with Project(sys.argv[1]) as project:
    for point in range(4):
        project.click(1, point, 1)
        train_project(project, TrainingOptions(effort="preview"), suggest=2)
        print(sum("/cache/" in entry.path for entry in psutil.Process().open_files()))
"""


def test_train_model_separates_results_from_progress_without_changing_project(clicked):
    progress_events, results, settings = [], [], dict(clicked.settings)
    request = TrainingRequest(clicked.snapshot(examples_only=True), PREVIEW, False, ())
    train_model(request, RunCallbacks(progress_events.append, results.append))
    assert isinstance(results[-1], TrainingFinished)
    assert not any(isinstance(event, Progress) for event in results)
    assert not any(isinstance(event, STORED_EVENTS) for event in progress_events)
    assert dict(clicked.settings) == settings and find_last_model(clicked) is None


def test_preview_runs_preserve_last_network(clicked, truth):
    train_project(clicked, TrainingOptions(steps=2))
    weights, revision = (
        (find_last_model(clicked) / NETWORK_FILE_NAME).read_bytes(),
        clicked.revision,
    )
    example_count = len(ModelCard.load(find_last_model(clicked)).classes)
    for point_index in range(4):
        clicked.click(1, point_index, int(truth[point_index]))
        train_project(clicked, PREVIEW)
    card = ModelCard.load(find_last_model(clicked))
    assert (find_last_model(clicked) / NETWORK_FILE_NAME).read_bytes() == weights
    assert (card.effort, len(card.classes)) == ("standard", example_count + 4)
    assert np.array_equal(np.take(card.class_ids, card.classes), clicked.get_labels(1).class_id)
    assert get_trained_revision(clicked) == revision

    clicked.edit("New class", scheme=clicked.scheme.adding("new"))
    for point_index in range(4):
        clicked.click(1, point_index, clicked.scheme.last_id)
        train_project(clicked, PREVIEW)
    assert clicked.scheme.last_id in ModelCard.load(find_last_model(clicked)).class_ids
    network_path = find_last_network(clicked) / NETWORK_FILE_NAME
    clicked.close()
    assert network_path.read_bytes() == weights


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no RLIMIT_NOFILE")
def test_preview_runs_close_cache_files_with_256_descriptor_limit(clicked, tmp_path):
    for tile in range(1, 19):
        clicked.add_scan(Street(500, tile=tile).write(tmp_path / f"{tile}.las"))
    clicked.close()
    command = [sys.executable, "-c", PREVIEW_LOOP, str(clicked.paths.root)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.stdout.split() == ["0"] * 4, process.stderr
