"""Sixty kills at random moments. The seed fixes the edits and the delays, not the races."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file

from mpg.atomic import remove_abandoned_files
from mpg.project import NO_CLASS, UNANSWERED, Origin, Project
from mpg.scans import read_field, read_header
from mpg.tables import read_classes
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.model_store import ModelCard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reaps orphans")

KILL_COUNTS = {"editing": 38, "exporting": 10, "training": 7, "assisted": 3, "window": 2}
# Kills are spread over this many seconds, or over the measured duration of this many edits,
# each with the export or training that follows it.
KILL_WINDOW_SECONDS = {"assisted": 7.0, "window": 5.0}
KILL_WINDOW_EDITS = {"editing": 30, "exporting": 6, "training": 1}
KILLS_PER_PROJECT, EDITS_PER_PROCESS = 20, 120
QUESTION_COUNT = 4  # of an audit
POINT_COUNTS = {1: 5000, 2: 30_000}
OPERATIONS = ["paint"] * 8 + ["undo"] * 3 + ["redo"] * 2 + ["add", "rename", "drop", "audit"]
OPERATIONS += ["finish", "revert", "review", "lock", "local_click"]
AUDITING_ACTIVITIES = ("editing", "window")  # the others train or export after every edit
LOCAL_CLICK_ACTIVITIES = ("editing", "exporting", "training")  # no worker builds their cache


class State(NamedTuple):
    """The classes and manual labels after one step."""

    names: dict  # by class id
    classes: dict  # by scan id: the (N,) class ids
    locked_id: int = NO_CLASS
    region_id: int = NO_CLASS  # the class of a local click, whose region depends on the prediction


@dataclass(frozen=True)
class ReferenceModel:
    """A reference model of a project: its `State` after each step."""

    undo_states: tuple
    redo_states: tuple = ()
    last_id: int = 2
    answers: tuple = ()  # to the questions of all audits

    @classmethod
    def from_template(cls):
        classes = {scan_id: np.zeros(size, np.uint16) for scan_id, size in POINT_COUNTS.items()}
        classes[1][:2] = 1, 2  # which no edit touches, so that training is always possible
        return cls((State({1: "1", 2: "2"}, classes),))

    def draw_edit(self, rng, activity):
        """Return a random edit for `activity`, and the model after it."""
        operation, last_id = rng.choice(OPERATIONS), self.last_id
        names, classes, locked_id, region_id = self.undo_states[-1]
        # The model has no predictions, so it avoids the labelling edits that depend on them.
        if region_id:
            operation = "undo"
        elif locked_id and operation not in ("undo", "redo"):
            operation = "lock"
        class_id, target_id = (
            int(value) for value in rng.choice([NO_CLASS, *names], 2, replace=False)
        )
        name = f"class {rng.integers(10**9)}"
        if UNANSWERED in self.answers:
            index = self.answers.index(UNANSWERED)
            answers = (*self.answers[:index], class_id, *self.answers[index + 1 :])
            return ["answer", index % QUESTION_COUNT, class_id], replace(self, answers=answers)
        if operation == "audit" and activity in AUDITING_ACTIVITIES:
            return [operation, QUESTION_COUNT], replace(
                self, answers=self.answers + (UNANSWERED,) * QUESTION_COUNT
            )
        if operation == "undo" and len(self.undo_states) > 1:
            return [operation], replace(
                self,
                undo_states=self.undo_states[:-1],
                redo_states=(*self.redo_states, self.undo_states[-1]),
            )
        if operation == "redo" and self.redo_states:
            return [operation], replace(
                self,
                undo_states=(*self.undo_states, self.redo_states[-1]),
                redo_states=self.redo_states[:-1],
            )
        if operation == "add" and len(names) < 6:
            last_id += 1
            edit, names = [operation, name], names | {last_id: name}
        elif operation in ("finish", "revert", "review"):  # `check_results` reads the pin
            edit = [operation]
        elif locked_id:
            edit, locked_id = ["lock", locked_id, False], NO_CLASS
        elif operation == "lock" and class_id:
            edit, locked_id = [operation, class_id, True], class_id
        elif operation == "local_click" and class_id and activity in LOCAL_CLICK_ACTIVITIES:
            point = int(rng.integers(2, POINT_COUNTS[1]))
            edit, region_id = [operation, point, class_id], class_id
            classes = classes | {1: classes[1].copy()}
            classes[1][point] = class_id
        elif operation == "rename" and class_id:
            edit, names = [operation, class_id, name], names | {class_id: name}
        elif operation == "drop" and class_id > 2:
            edit, names = (
                [operation, class_id, target_id],
                {key: value for key, value in names.items() if key != class_id},
            )
            classes = {
                key: np.where(ids == class_id, target_id, ids) for key, ids in classes.items()
            }
        else:
            scan_id, seed = int(rng.integers(1, 3)), int(rng.integers(10**9))
            size = int(rng.choice([1, 1, 1, 200, 20_000]))
            edit = ["paint", scan_id, class_id, seed, POINT_COUNTS[scan_id], size]
            classes = classes | {scan_id: classes[scan_id].copy()}
            classes[scan_id][
                np.random.default_rng(seed).integers(2, POINT_COUNTS[scan_id], size)
            ] = class_id
        state = State(names, classes, locked_id, region_id)
        return edit, ReferenceModel((*self.undo_states, state), (), last_id, self.answers)

    def matches_labels(self, project, scan_id):
        state = self.undo_states[-1]
        class_ids, origins = project.get_labels(scan_id).look_up(np.arange(POINT_COUNTS[scan_id]))
        manual_ids = np.where(origins == Origin.IMPORTED, NO_CLASS, class_ids)
        is_in_region = (class_ids == state.region_id) & (origins == Origin.STROKE)
        return np.all((manual_ids == state.classes[scan_id]) | is_in_region)

    def matches_project(self, project):
        (names, _, locked_id, _), history = self.undo_states[-1], project.history
        return (
            (len(history.undo_stack), len(history.redo_stack))
            == (len(self.undo_states), len(self.redo_states))
            and {label_class.id: label_class.name for label_class in project.scheme} == names
            and tuple(
                answer
                for audit in project.audit_table.audits
                for answer in audit.questions["answer"]
            )
            == self.answers
            and project.snapshot().locked_class_ids == ([locked_id] if locked_id else [])
            and all(self.matches_labels(project, scan_id) for scan_id in POINT_COUNTS)
        )


@pytest.fixture
def fork_servers(template_directory, tmp_path):
    """Yield a fork server by activity. The window's has not imported torch, as in real use."""
    if not shutil.which("Xvfb"):
        pytest.fail("Killing the window needs a display. Install Xvfb.")
    with ExitStack() as stack:

        def start_process(*command, **options):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, **pipes, **options))
            stack.callback(process.terminate)
            return process

        xvfb = start_process("Xvfb", "-displayfd", "1", "-noreset", stderr=subprocess.DEVNULL)
        (temporary_directory := tmp_path / "scratch").mkdir()
        environment = os.environ | {
            "DISPLAY": f":{xvfb.stdout.readline().strip()}",
            "QT_QPA_PLATFORM": "xcb",
            "TMPDIR": str(temporary_directory),
            "XDG_DATA_HOME": str(temporary_directory),
        }
        command = (sys.executable, Path(__file__).with_name("kill_target.py"))
        preloaded_server = start_process(
            *command,
            shutil.copytree(template_directory, temporary_directory / "warm"),
            env=environment,
        )
        yield dict.fromkeys(KILL_COUNTS, preloaded_server) | {
            "window": start_process(*command, env=environment)
        }


def run_and_kill_process(server, activity, directory, script, fraction, kill_windows):
    """Run `script`, kill it after `fraction` of its kill window, and return its statuses.

    The first run of an activity that is not in `kill_windows` measures that window.
    """
    print(json.dumps([activity, str(directory), script]), file=server.stdin, flush=True)
    pid, statuses = int(server.stdout.readline()), []

    def read_status():
        statuses.append(server.stdout.readline().strip() or "ended: the server exited")

    def read_until(prefix):
        while not (statuses and statuses[-1].startswith((prefix, "ended"))):
            read_status()

    try:
        read_until(activity)
        if activity not in kill_windows:
            started = time.monotonic()
            while statuses.count("done") <= KILL_WINDOW_EDITS[activity] and not statuses[
                -1
            ].startswith("ended"):
                read_status()
            kill_windows[activity] = time.monotonic() - started
        time.sleep(fraction * kill_windows[activity])
    finally:
        if not statuses[-1].startswith("ended"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    read_until("ended")
    assert statuses.pop() == f"ended {-signal.SIGKILL} 0", "it failed by itself, or left orphans"
    return statuses


def check_exports(output_directory):
    """Assert that all exports are complete, even a temporary file that a kill left behind."""
    for path in output_directory.glob("*"):
        name = re.sub(r"^\.partial(-\w+){3}-", "", path.name)
        assert (output_directory / name).exists()
        if path.suffix == ".csv":
            assert len(read_classes(path)) >= 2
        else:
            sizes = {"small": POINT_COUNTS[1], "large": POINT_COUNTS[2]}
            expected_count = sizes.get(Path(name).stem, read_header(path).point_count)
            assert len(read_field(path, "classification")) == expected_count
    remove_abandoned_files(output_directory)
    assert not list(output_directory.glob(".*"))


def check_results(project):
    paths = project.paths
    assert not project.lost_results
    for entry in project.scans.values():
        assert len(project.labelling(entry.id).class_id) == entry.point_count
        assert paths.load_evidence(entry) or not entry.evidence_name
    for directory in (paths.root, paths.runs_directory, paths.result_store.directory):
        assert not list(directory.glob(".*"))
    for card in paths.runs_directory.glob("*/model.json"):
        ModelCard.load(card.parent)
    assert all(map(load_file, paths.runs_directory.rglob("*.safetensors")))


@pytest.mark.timeout(1500)
def test_random_kills_lose_no_edits_and_leave_no_temporary_files(
    fork_servers, template_directory, tmp_path
):
    rng, kill_phases, edits = np.random.default_rng(5), Counter(), Counter()
    activities, kill_windows = list(Counter(KILL_COUNTS).elements()), dict(KILL_WINDOW_SECONDS)
    rng.shuffle(later_activities := activities[1:])  # editing is timed first, with an intact cache
    operations = Counter()
    for index, project_activities in enumerate(
        np.reshape([activities[0], *later_activities], (-1, KILLS_PER_PROJECT))
    ):
        directory, model = (
            shutil.copytree(template_directory, tmp_path / str(index)),
            ReferenceModel.from_template(),
        )
        for activity in project_activities.tolist():
            fraction, process_rng = rng.uniform(0, 1.2), rng.spawn(1)[0]
            if edits and process_rng.random() < 0.2:  # so that some kills occur while it is rebuilt
                shutil.rmtree(directory / "project" / "cache", ignore_errors=True)
            script, models = [], [model]
            for _ in range(EDITS_PER_PROCESS):
                edit, model = model.draw_edit(process_rng, activity)
                script.append(edit)
                models.append(model)

            statuses = run_and_kill_process(
                fork_servers[activity], activity, directory, script, fraction, kill_windows
            )

            acknowledged = statuses.count("done")
            edits[activity] += acknowledged
            operations.update(edit[0] for edit in script[:acknowledged])
            kill_phases[next(status for status in reversed(statuses) if status != "done")] += 1
            check_exports(directory / "out")
            with Project(directory / "project") as project:
                allowed = models[
                    acknowledged : acknowledged + 2
                ]  # the next may be committed already
                model = next(
                    (candidate for candidate in allowed if candidate.matches_project(project)), None
                )
                assert model, f"An edit was lost while {activity}."
                check_results(project)
                while UNANSWERED in model.answers:  # so that the next process may train
                    (_, index, class_id), model = model.draw_edit(process_rng, activity)
                    project.record_answers({index: class_id})
        assert model.answers, "no audit was tested"
        with Project(directory / "project") as project:
            assert len(prepare_scans(project.snapshot()).entries) == len(POINT_COUNTS)
        temporary_paths = (directory / "project").rglob(".partial-*")
        assert not [
            path for path in temporary_paths if "view" not in path.parts
        ]  # the window deletes those
    print(f"Edits acknowledged: {dict(edits)}. Kills by phase: {dict(kill_phases)}.")
    print(f"Seconds over which the kills were spread: {kill_windows}.")
    assert kill_phases.total() == sum(KILL_COUNTS.values())
    assert operations.keys() >= set(OPERATIONS), operations
    assert all(edits[name] > KILL_COUNTS[name] for name in KILL_COUNTS), (
        "some processes made too few edits"
    )
    assert all(kill_phases[name] >= kill_count / 2 for name, kill_count in KILL_COUNTS.items()), (
        kill_phases
    )
