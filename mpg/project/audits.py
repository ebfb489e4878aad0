"""Audits: randomly sampled questions that measure accuracy, and are never used as labels."""

import json
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from sqlite3 import Row

import numpy as np

from mpg.project.classes import MAX_CLASS_ID
from mpg.project.database import Database

UNANSWERED = -1  # an answer is otherwise a class id, or `NO_CLASS` for "cannot tell"
DEFAULT_QUESTION_COUNT, MAX_QUESTION_COUNT = 200, 10_000
MAX_TIMESTAMP = 2**34  # seconds since 1970, which every platform can convert to a date
QUESTION_DTYPE = np.dtype(
    [
        ("scan_id", np.int64),
        ("point", np.int64),
        ("class_id", np.int64),  # as labelled when it was drawn
        ("confidence", np.float64),  # as shown then
        ("weight", np.float64),  # the number of points that it represents
        ("answer", np.int64),
        ("time", np.float64),  # of the answer
    ]
)


@dataclass(frozen=True, eq=False)
class Audit:
    """One batch of questions, in the random order in which they are asked."""

    questions: np.ndarray  # of `QUESTION_DTYPE`
    scan_ids: tuple[int, ...]  # the scans that it was sampled from
    seed: int
    id: int = 0
    time: float = 0.0
    last_class_id: int | None = None  # the scheme's `last_id` when it ended; None while open
    is_used_for_gate: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the audit is still in progress."""
        return self.last_class_id is None

    @property
    def pending_indices(self) -> list[int]:
        """The indices of the unanswered questions."""
        return np.flatnonzero(self.questions["answer"] == UNANSWERED).tolist()


def find_open_audit(audits: Sequence[Audit]) -> Audit | None:
    """Return the audit in progress, which can only be the last of `audits`, or None."""
    return audits[-1] if audits and audits[-1].is_open else None


class AuditTable:
    """The stored audits. Each method writes to the database before it updates `audits`."""

    def __init__(
        self,
        database: Database,
        audit_rows: Iterable[Row],
        question_rows: Iterable[Row],
        scan_sizes: Mapping[int, int],
    ) -> None:
        self._database = database
        rows_by_audit: dict[int, list[tuple[object, ...]]] = {}
        for audit_id, index, *question in question_rows:
            if index != len(rows_by_audit.setdefault(audit_id, [])):
                raise ValueError(f"audit {audit_id} is missing a question")
            rows_by_audit[audit_id].append(tuple(question))
        self.audits = tuple(
            _decode_audit(row, rows_by_audit[row["id"]], scan_sizes) for row in audit_rows
        )
        if any(audit.is_open for audit in self.audits[:-1]):
            raise ValueError("an earlier audit is still open")

    def insert(self, audit: Audit) -> None:
        """Store a new `audit` with its questions, assigning its id and time."""
        now = time.time()
        with self._database.transaction() as sql:
            audit_id = sql.execute(
                "INSERT INTO audits (time, seed, scans) VALUES (?, ?, ?)",
                (now, audit.seed, json.dumps(audit.scan_ids)),
            ).lastrowid
            rows = (
                (audit_id, index, *question)
                for index, question in enumerate(audit.questions.tolist())
            )
            sql.executemany("INSERT INTO questions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self.audits += (replace(audit, id=audit_id or 0, time=now),)

    def record_answers(self, answers: Mapping[int, int], last_class_id: int, *, end: bool) -> None:
        """Store the last audit's `answers` by question index. It ends if none is left, or `end`."""
        now = time.time()
        audit = replace(self.audits[-1], questions=self.audits[-1].questions.copy())
        audit.questions["answer"][list(answers)] = list(answers.values())
        times = {index: 0 if answer == UNANSWERED else now for index, answer in answers.items()}
        audit.questions["time"][list(times)] = list(times.values())
        if end or not audit.pending_indices:
            audit = replace(audit, last_class_id=last_class_id)
        rows = (
            (int(answer), times[index], audit.id, int(index)) for index, answer in answers.items()
        )
        with self._database.transaction() as sql:
            sql.executemany(
                "UPDATE questions SET answer = ?, time = ? WHERE audit = ? AND number = ?", rows
            )
            sql.execute(
                "UPDATE audits SET last_class_id = ? WHERE id = ?", (audit.last_class_id, audit.id)
            )
        self.audits = (*self.audits[:-1], audit)

    def mark_used_for_gate(self, audit_ids: Collection[int]) -> None:
        """Set `is_used_for_gate` on the audits `audit_ids`."""
        with self._database.transaction() as sql:
            sql.executemany("UPDATE audits SET chose_gate = 1 WHERE id = ?", zip(audit_ids))
        self.audits = tuple(
            replace(audit, is_used_for_gate=True) if audit.id in audit_ids else audit
            for audit in self.audits
        )


def _decode_audit(
    row: Row, question_rows: list[tuple[object, ...]], scan_sizes: Mapping[int, int]
) -> Audit:
    """Build an audit from untrusted rows. Raises `ValueError` if a value is out of range."""
    questions, scan_ids = (
        np.array(question_rows, QUESTION_DTYPE),
        tuple(map(int, json.loads(row["scans"]))),
    )
    limits = {
        "point": (0, [scan_sizes[scan_id] - 1 for scan_id in questions["scan_id"].tolist()]),
        "class_id": (0, MAX_CLASS_ID),
        "confidence": (0, 1),
        "weight": (1, sum(scan_sizes.values())),
        "answer": (UNANSWERED, MAX_CLASS_ID),
        "time": (0, MAX_TIMESTAMP),
    }
    for name, (minimum, maximum) in limits.items():
        if not np.all((minimum <= questions[name]) & (questions[name] <= maximum)):
            raise ValueError(f"audit {row['id']} has an out-of-range {name}")
    if not 0 <= row["time"] <= MAX_TIMESTAMP:
        raise ValueError(f"audit {row['id']} has an out-of-range time")
    # Version 1 kept the time of a withdrawn answer.
    questions["time"][questions["answer"] == UNANSWERED] = 0
    last_class_id = None if row["last_class_id"] is None else int(row["last_class_id"])
    seed, start_time = int(row["seed"]), float(row["time"])
    return Audit(
        questions, scan_ids, seed, row["id"], start_time, last_class_id, bool(row["chose_gate"])
    )
