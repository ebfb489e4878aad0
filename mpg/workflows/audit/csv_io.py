"""Exporting an open audit as CSV and importing its answers, for auditing in another program."""

from pathlib import Path

from mpg.errors import TableError
from mpg.project import NO_CLASS, UNANSWERED, Audit, Scheme, Snapshot
from mpg.tables import write_csv
from mpg.tables.clicks import CLICK_COLUMN_ALIASES
from mpg.tables.csv_dialects import Row, TextTable, parse_number
from mpg.workflows.click_io import get_file_coordinates, get_unique_scan_names
from mpg.workflows.export import check_not_source_path

UNKNOWN_ANSWER = "?"
COLUMN_ALIASES = {
    "question": ("question",),
    "point": ("point",),
    "class": CLICK_COLUMN_ALIASES["class"],
}


def write_questions(snapshot: Snapshot, audit: Audit, path: Path) -> None:
    """Write the audit's questions and existing answers as CSV, without the predicted classes."""
    check_not_source_path(path, snapshot)
    names, questions = get_unique_scan_names(snapshot.scans), audit.questions
    coordinates: dict[int, list[float]] = {}
    for entry in snapshot.scans:
        if len(question_indices := (questions["scan_id"] == entry.id).nonzero()[0]):
            xyz = get_file_coordinates(
                snapshot.paths.open_scan(entry), questions["point"][question_indices]
            )
            coordinates |= dict(zip(question_indices.tolist(), xyz))
    answer_cells = {label_class.id: label_class.name for label_class in snapshot.scheme} | {
        NO_CLASS: UNKNOWN_ANSWER
    }
    records = questions[["scan_id", "point", "answer"]].tolist()
    rows = (
        [index + 1, names[scan_id], point_index, *coordinates[index], answer_cells.get(answer, "")]
        for index, (scan_id, point_index, answer) in enumerate(records)
    )
    write_csv(path, ["question", "scan", "point", "x", "y", "z", "class"], rows)


def read_answers(path: Path, audit: Audit, scheme: Scheme) -> dict[int, int]:
    """Read the answered class ids by question index, for `Project.record_answers`.

    Rows may be in any order or unanswered. Raises TableError if a row does not match `audit` or
    `scheme`, or if there are no answers.
    """
    rows = TextTable.read(path).read_rows_below_header(COLUMN_ALIASES, set(COLUMN_ALIASES))
    if rows is None:
        raise TableError(
            f"{path.name} lacks the columns question, point and class. "
            "Fill in the file that the audit wrote."
        )
    point_by_question, answers = (
        dict(enumerate(audit.questions["point"].tolist())),
        dict[int, int](),
    )
    for row in rows:
        index = _parse_integer(row["question"]) - 1
        if point_by_question.get(index) != _parse_integer(row["point"]):
            raise row.create_error(
                "this question is not in the open audit. Use the file written for that audit."
            )
        answer = _parse_answer(row, scheme)
        if answer != UNANSWERED and answers.setdefault(index, answer) != answer:
            raise row.create_error(
                f"question {index + 1} has another answer above. Delete one of them."
            )
    if not answers:
        raise TableError(
            f"{path.name} holds no answers. Give each row a class, or {UNKNOWN_ANSWER} if in doubt."
        )
    return answers


def _parse_integer(cell: str) -> int:
    """Parse an integer with any thousands separator, or return -1 if `cell` holds none."""
    values = (parse_number(cell, decimal_mark) for decimal_mark in ".,")
    return int(max((value for value in values if value is not None and value % 1 == 0), default=-1))


def _parse_answer(row: Row, scheme: Scheme) -> int:
    """Return the row's class id: `NO_CLASS` if it is unknown, or `UNANSWERED` if it is empty."""
    if not (cell := row["class"]):
        return UNANSWERED
    label_class = scheme.find(cell)
    if label_class is None and (code := row.parse_code("class")) is not None:
        label_class = scheme.find(code)
    if label_class is None and cell != UNKNOWN_ANSWER:
        raise row.create_error(
            f"the project has no class '{cell}'. Correct the name, or add the class in the window."
        )
    return label_class.id if label_class else NO_CLASS
