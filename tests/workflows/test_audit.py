"""Audits: sampling, accuracy estimates, calibration and CSV files."""

import csv
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from mpg.demo import Street
from mpg.errors import ExportError, LabelError, ProjectError, TableError
from mpg.project import NO_CLASS, UNANSWERED, Origin, Project, Stroke
from mpg.scans import read_field
from mpg.workflows import audit as audit_module
from mpg.workflows.audit import draw_audit, fit_calibration
from mpg.workflows.audit.accuracy import assess_accuracy
from mpg.workflows.audit.csv_io import read_answers, write_questions
from mpg.workflows.export import ExportOptions, export_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project

PREVIEW = TrainingOptions(effort="preview")


def test_weights_sum_to_class_sizes_for_any_chunk_size(previewed, monkeypatch):
    unchunked = draw_audit(previewed.snapshot(), 100).questions
    monkeypatch.setattr(audit_module, "CHUNK_POINT_COUNT", 777)
    questions = draw_audit(previewed.snapshot(), 100).questions
    assert (
        set(questions["point"]) == set(unchunked["point"]) and len(set(unchunked["point"])) == 100
    )
    labelling = previewed.labelling(1)
    assert np.array_equal(questions["class_id"], labelling.class_id[questions["point"]])
    assert np.array_equal(questions["confidence"], labelling.confidence[questions["point"]])
    assert not np.any(labelling.origin[questions["point"]] == Origin.CLICK)
    sizes = np.bincount(labelling.class_id[labelling.origin != Origin.CLICK])
    assert np.bincount(questions["class_id"], questions["weight"]) == pytest.approx(sizes)
    assert np.any(np.diff(questions["class_id"]) < 0), "their order would reveal the classes"


def test_audit_estimates_true_accuracy_without_affecting_training(previewed, truth, audit_truly):
    before, examples = previewed.labelling(1).class_id, previewed.snapshot(examples_only=True)
    assert "No accuracy is claimed" in str(assess_accuracy(previewed.snapshot()))
    audit_truly(previewed)
    first = assess_accuracy(previewed.snapshot()).estimate.accuracy
    assert first.low < np.mean(before == truth) < first.high
    audit_truly(previewed)
    pooled = assess_accuracy(previewed.snapshot()).estimate.accuracy
    assert pooled.sample_count == 400 and pooled.margin < first.margin
    audits = previewed.audit_table.audits
    assert len({point for audit in audits for point in audit.questions["point"]}) > 380
    assert previewed.snapshot(examples_only=True).labels == examples.labels
    train_project(previewed, PREVIEW)
    assert np.array_equal(previewed.labelling(1).class_id, before)


def test_open_audit_blocks_edits_and_hides_accuracy(previewed):
    previewed.begin_audit(draw_audit(previewed.snapshot(), 20))
    previewed.record_answers({0: 1})
    for change in (
        lambda: previewed.click(1, 5, 1),
        previewed.undo,
        lambda: previewed.remove_scan(1),
        lambda: previewed.begin_audit(previewed.open_audit),
        lambda: train_project(previewed, PREVIEW),
    ):
        with pytest.raises(LabelError, match="19 questions left"):
            change()
    prediction_name = previewed.scans[1].prediction_name
    assert previewed.commit_results([(1, "prediction", "0" * 16)]) == [False]
    assert previewed.scans[1].prediction_name == prediction_name
    previewed.edit("Add a class during the audit", scheme=previewed.scheme.adding("pipe"))
    assessment = assess_accuracy(previewed.snapshot())
    assert assessment.estimate is assessment.audits[0].accuracy_when_drawn is None
    previewed.record_answers({1: previewed.scheme.last_id, 2: NO_CLASS}, end=True)
    assert assess_accuracy(previewed.snapshot()).estimate.accuracy.sample_count == 2
    previewed.click(1, 5, 1)


def click_audited_points(project, tmp_path):
    questions = project.audit_table.audits[0].questions[:20]
    project.edit(
        "Clicks",
        [
            Stroke(1, [question["point"]], int(question["answer"]), Origin.CLICK)
            for question in questions
        ],
    )


def add_scan(project, tmp_path):
    project.add_scan(Street(2000, tile=1).write(tmp_path / "more.las"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (click_audited_points, "has learned them"),
        (add_scan, "a scan has been added"),
        (
            lambda project, _: project.edit("Add", scheme=project.scheme.adding("pipe")),
            "a class has been added",
        ),
        (lambda project, _: project.mark_audits_used_for_gate([1]), "chosen how the model trains"),
    ],
)
def test_invalidated_audit_gives_no_estimate(previewed, audit_truly, tmp_path, change, reason):
    audit_truly(previewed)
    change(previewed, tmp_path)
    assessment = assess_accuracy(previewed.snapshot())
    assert assessment.estimate is None and reason in str(assessment)


def test_estimate_follows_current_labelling(previewed, truth, audit_truly):
    audit_truly(previewed)
    previewed.edit("Paint", [Stroke(1, np.arange(0, len(truth), 2), 1, Origin.STROKE)])
    previewed.edit("Merge", scheme=previewed.scheme.merging(2, into=3))
    actual = np.mean(previewed.labelling(1).class_id == previewed.scheme.resolve_ids(truth))
    assessment = assess_accuracy(previewed.snapshot())
    accuracy = assessment.estimate.accuracy
    assert accuracy.low < actual < accuracy.high < assessment.audits[0].accuracy_when_drawn.low


def test_labelling_and_export_use_calibrated_confidence(previewed, truth, audit_truly, tmp_path):
    before = previewed.labelling(1)
    noisy_truth = np.where(np.arange(len(truth)) % 3, truth, truth % len(previewed.scheme) + 1)
    audit_truly(previewed, noisy_truth)
    train_project(previewed, PREVIEW)
    assert previewed.settings["calibration"] == fit_calibration(previewed.snapshot()).to_json()
    labelling = previewed.labelling(1)
    actual = np.mean(labelling.class_id == noisy_truth)
    assert abs(labelling.confidence.mean() - actual) < 0.08 < before.confidence.mean() - actual
    assert np.all(labelling.confidence[labelling.origin == Origin.CLICK] == 1)

    threshold = float(np.median(labelling.confidence))
    (exported_path,) = export_project(
        previewed, tmp_path / "out", ExportOptions(min_confidence=threshold)
    )
    assert np.array_equal(read_field(exported_path, "confidence"), labelling.confidence)
    codes = np.array([0, *(label_class.code for label_class in previewed.scheme)])[
        labelling.class_id
    ]
    assert np.array_equal(
        read_field(exported_path, "classification"), codes * (labelling.confidence >= threshold)
    )


def test_draw_audit_requires_prediction(clicked):
    with pytest.raises(LabelError, match="no prediction to audit"):
        draw_audit(clicked.snapshot())


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE questions SET point = 99999999",
        "UPDATE questions SET scan = 9",
        "UPDATE questions SET weight = 0",
        "UPDATE questions SET answer = 'x'",
        "UPDATE questions SET class = -4",
        "DELETE FROM questions WHERE number = 3",
        "DELETE FROM questions",
        "UPDATE audits SET time = 1e300",
    ],
)
def test_project_rejects_damaged_audit(previewed, statement):
    previewed.begin_audit(draw_audit(previewed.snapshot(), 20))
    previewed.close()
    with (
        closing(sqlite3.connect(previewed.paths.root / "project.sqlite")) as connection,
        connection,
    ):
        connection.execute(statement)
    with pytest.raises(ProjectError, match="is damaged"):
        Project(previewed.paths.root)


@pytest.fixture
def answer_csv(previewed, tmp_path):
    """Return a function that answers an open audit in a German-locale CSV file, and reads it."""
    previewed.edit("Rename", scheme=previewed.scheme.changing(1, name="=1+1"))
    previewed.begin_audit(draw_audit(previewed.snapshot(), 20))
    write_questions(previewed.snapshot(), previewed.open_audit, path := tmp_path / "audit.csv")
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())

    def write_and_read_answers(*cells, change=lambda rows: rows):
        answered_rows = [
            [row[0], row[1], f"{int(row[2]):,}".replace(",", "."), *row[3:-1], cell]
            for row, cell in zip(rows, cells)
        ]
        path.write_text("\n".join(";".join(row) for row in [header, *change(answered_rows)]))
        return read_answers(path, previewed.open_audit, previewed.scheme)

    assert header == ["question", "scan", "point", "x", "y", "z", "class"]
    assert {row[-1] for row in rows} == {""}
    return write_and_read_answers


def test_read_answers_accepts_names_and_codes_in_any_order(previewed, answer_csv, tmp_path):
    second, third = previewed.scheme[2], previewed.scheme[3]
    answers = answer_csv("'=1+1", second.name.upper(), "", str(third.code), "?", change=reversed)
    assert answers == {0: 1, 1: 2, 3: 3, 4: NO_CLASS}
    previewed.record_answers(answers)
    assert previewed.open_audit.questions["answer"][:3].tolist() == [1, 2, UNANSWERED]
    write_questions(previewed.snapshot(), previewed.open_audit, path := tmp_path / "again.csv")
    assert path.read_text().splitlines()[1].endswith(",'=1+1")
    assert read_answers(path, previewed.open_audit, previewed.scheme) == answers


def test_read_answers_reports_invalid_line(previewed, answer_csv, demo):
    with pytest.raises(TableError, match="line 3: the project has no class 'wal'"):
        answer_csv("?", "wal")
    with pytest.raises(TableError, match="line 2: this question is not in the open audit"):
        answer_csv("?", change=lambda rows: [["2", *rows[0][1:]]])
    with pytest.raises(TableError, match="line 3: question 1 has another answer"):
        answer_csv("?", change=lambda rows: [rows[0], [*rows[0][:-1], "'=1+1"]])
    with pytest.raises(TableError, match="holds no answers"):
        answer_csv("", "")
    with pytest.raises(TableError, match="lacks the columns"):
        read_answers(demo.clicks, previewed.open_audit, previewed.scheme)
    with pytest.raises(ExportError, match="one of the project's scans"):
        write_questions(previewed.snapshot(), previewed.open_audit, demo.scan)
