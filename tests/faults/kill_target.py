"""A fork server for the processes that test_kills.py kills. Forking avoids the slow imports.

Each input line starts one. It prints one status per line: "done" after an edit, or its next phase.
"""

import ctypes
import json
import os
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

from mpg.project import UNANSWERED, Audit, Origin, Project, Stroke
from mpg.project.audits import QUESTION_DTYPE
from mpg.project.pins import get_pin, get_previous_name
from mpg.workflows.assistant import Assistant
from mpg.workflows.events import Failed
from mpg.workflows.export import ExportOptions, export_project
from mpg.workflows.finishing import (
    freeze_predictions,
    revert_relabelling,
    set_class_locked,
    unfreeze_predictions,
)
from mpg.workflows.finishing.initial_prediction import create_review_edit, store_field
from mpg.workflows.finishing.regions import apply_local_click
from mpg.workflows.requests import TrainingOptions

PR_SET_CHILD_SUBREAPER = 36
SHORT_TRAINING = TrainingOptions(steps=2)


def print_status(status):
    os.write(1, f"{status}\n".encode())


def assert_not_failed(event):
    assert not isinstance(event, Failed), event


def apply_edit(project, operation, *arguments):
    scheme = project.scheme
    match operation, *arguments:
        case "paint", scan_id, class_id, seed, stop, size:
            points = np.random.default_rng(seed).integers(2, stop, size)
            origin = Origin.CLICK if size == 1 else Origin.STROKE
            project.edit(operation, [Stroke(scan_id, points, class_id, origin)])
        case "add", name:
            project.edit(operation, scheme=scheme.adding(name))
        case "rename", class_id, name:
            project.edit(operation, scheme=scheme.changing(class_id, name=name))
        case "drop", class_id, target_id:
            new_scheme = (
                scheme.merging(class_id, into=target_id) if target_id else scheme.removing(class_id)
            )
            project.edit(operation, scheme=new_scheme)
        case ("finish" | "revert",) if get_pin(project.settings, 1):
            unfreeze_predictions(project, [1])
        case ("revert",) if get_previous_name(project.settings, 1):
            revert_relabelling(project, [1])
        case ("finish" | "revert",):
            freeze_predictions(project, [1])
        case ("review",):
            class_ids = {code: 1 + code % 2 for code in range(8)}
            stored = store_field(project.paths, "classification", class_ids, project.scans[1])
            project.record_edit(create_review_edit(project, operation, {1: stored}, scheme))
        case "lock", class_id, is_locked:
            set_class_locked(project, class_id, is_locked)
        case "local_click", point, class_id:
            apply_local_click(project, 1, point, class_id)
        case "audit", count:
            questions = [(1, point, 1, 0.5, 10, UNANSWERED, 0) for point in range(count)]
            project.begin_audit(Audit(np.array(questions, QUESTION_DTYPE), scan_ids=(1, 2), seed=0))
        case "answer", index, class_id:
            project.record_answers({index: class_id})
        case _:
            getattr(project, operation)()


def run_edits(directory, script, status, after_edit):
    with Project(directory / "project") as project:
        for index, edit in enumerate(script):
            print_status("editing")
            apply_edit(project, *edit)
            print_status("done")
            print_status(status)
            after_edit(project, index)
        print_status("idle")
        time.sleep(600)


def run_editing(directory, script):
    run_edits(directory, script, "editing", lambda *_: None)


def run_training(directory, script):
    from mpg.workflows.train import train_project

    def train(project, _):
        train_project(project, SHORT_TRAINING, listener=assert_not_failed)

    run_edits(directory, script, "training", train)


def get_export_options(index):
    file_format = (None, "ply", "las")[index % 3]
    return ExportOptions(file_format, evidence=True, per_class=index % 4 == 1, overwrite=True)


def run_exporting(directory, script):
    def export(project, index):
        export_project(project, directory / "out", get_export_options(index))

    run_edits(directory, script, "exporting", export)


def run_assisted(directory, script):
    assistants = []

    def poll_assistant(project, _):
        assistants[:] = assistants or [Assistant(project, options=SHORT_TRAINING)]
        (assistant,) = assistants
        if not assistant.is_training:
            assistant.set_visible_scans([1])
            assistant.train()
        for _ in range(5):
            for event in assistant.poll():
                assert_not_failed(event)
            time.sleep(0.03)

    run_edits(directory, script, "assisted", poll_assistant)


def run_window(directory, script):
    from PySide6.QtCore import QTimer
    from PySide6.QtWidgets import QApplication

    from mpg_annotator.application import ApplicationController

    controller = ApplicationController(application := QApplication([]))
    sys.excepthook = exit_with_traceback
    controller.open_paths([directory / "project"])
    workspace, edits = controller.workspace, enumerate(script)
    workspace.session.event_received.connect(assert_not_failed)
    workspace.session.assistant.set_options(SHORT_TRAINING)

    def apply_and_report(edit):
        apply_edit(workspace.project, *edit)
        print_status("done")

    def run_next_edit():
        for index, edit in edits:
            workspace.editor.queue_edit(lambda edit=edit: apply_and_report(edit))
            if index % 5 == 0 and not (
                workspace.training.is_running or workspace.project.open_audit
            ):
                workspace.training.start_training()
            if index % 8 == 0:
                workspace.import_export.export_scans(directory / "out", get_export_options(0), None)
            break

    timer = QTimer(interval=100, timeout=run_next_edit)
    timer.start()
    print_status("window")
    application.exec()


def exit_with_traceback(*error):
    traceback.print_exception(*error)
    os._exit(1)


def warm_up(directory):
    import torch

    from mpg.workflows.train import network, train_project

    torch.set_num_threads(1)  # threads do not survive a fork
    network.CHECKPOINT_INTERVAL = 0
    with Project(directory / "project") as project:
        project.remove_scan(2)  # nor do those that decode LAZ
        train_project(project, SHORT_TRAINING)
        export_project(project, directory / "warm", get_export_options(0))


def serve_requests():
    ctypes.CDLL(None).prctl(
        PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)
    )  # orphans become our children
    for line in sys.stdin:
        activity, directory, script = json.loads(line)
        if (pid := os.fork()) == 0:
            sys.excepthook = exit_with_traceback
            print_status(os.getpid())
            globals()[f"run_{activity}"](Path(directory), script)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        _, orphans = psutil.wait_procs(psutil.Process().children(recursive=True), timeout=10)
        for orphan in orphans:
            orphan.kill()
        print_status(f"ended {status} {len(orphans)}")


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        warm_up(Path(directory))
    serve_requests()
