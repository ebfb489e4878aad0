"""Generates the fixture `version_1`. It uses the API of release 0.1.0, which writes version 1.

The fixture has one of every stored record. Its results are synthetic and it has no model, so it is
independent of the features and the network. Its scans are too small to get checksums.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np

from mpg.demo import Street
from mpg.project import NO_CLASS, Audit, Evidence, Origin, Prediction, Project, Scheme, Stroke
from mpg.project.audits import QUESTION, UNANSWERED
from mpg.project.results import Stamp
from mpg.scans import Orientation

OUTPUT_DIRECTORY = Path(__file__).with_name("version_1")
POINT_COUNT = 200
WALL, WINDOW, PANE, TREE = 1, 2, 3, 4


def add_labels(project):
    scheme = Scheme().adding("wall", code=64).adding("fenêtre", code=0, colour="#123456")
    project.edit("Classes", scheme=scheme.adding("pane").adding("tree"))
    project.click(1, 1, WALL)
    project.edit("Brush", [Stroke(1, np.arange(10, 20), PANE, Origin.STROKE)])
    project.edit("Accept", [Stroke(scan_id, [30], WALL, Origin.ACCEPTED) for scan_id in (1, 2, 3)])
    imported = Stroke(1, [40], WINDOW, Origin.IMPORTED), Stroke(1, [41], WALL, Origin.PROTECTED)
    project.edit("Import", imported)
    project.erase(1, range(12, 20))
    project.click(1, 50, TREE)
    project.edit("Merge", scheme=project.scheme.merging(PANE, into=WINDOW))
    project.edit("Delete", scheme=project.scheme.removing(TREE))
    project.edit("Add", scheme=project.scheme.adding("abandoned"))
    project.undo()
    project.click(1, 60, WINDOW)
    project.undo()


def add_results(project):
    """Store results: point 0 is unusable, and the others alternate between wall and pane."""
    index = OUTPUT_DIRECTORY / "index.npy"
    np.save(index, np.array([-1, *(np.arange(1, POINT_COUNT) % 2)], np.int32))
    class_ids, fractions = np.array([WALL, PANE], np.uint16), np.array([0.5, 0.75], np.float16)
    evidence = Evidence(
        class_ids,
        fractions,
        fractions,
        class_ids[::-1],
        fractions / 2,
        class_ids,
        class_ids > 1,
        fractions / 4,
    )
    for kind, values in (("prediction", Prediction(class_ids, fractions)), ("evidence", evidence)):
        provenance = Stamp("0123456789abcdef", project.revision, "000001")
        project.adopt(1, kind, project.folders.results.add(values, provenance, index))
    # A pass was interrupted after it predicted wall for the second voxel.
    block = {(1, 2): Prediction(class_ids[:1], fractions[1:])}
    base = project.folders.prediction(project.scans[1])
    project.adopt(
        1, "prediction", project.folders.results.amend(base, block, provenance, index).name
    )
    index.unlink()


def add_audit(project):
    """Store an audit that ended early, with a correct answer, a wrong one and a skip."""
    questions = [(1, point, WALL, 0.5, 25.0, UNANSWERED, 0) for point in (100, 102, 104, 106)]
    project.begin_audit(Audit(np.array(questions, QUESTION), scan_ids=(1, 2, 3), seed=7))
    project.answer({0: WALL, 1: WINDOW, 2: NO_CLASS}, end=True)
    project.audits.note_gate([1])


if __name__ == "__main__":
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    with Project.create(OUTPUT_DIRECTORY / "project") as project:
        for tile, name in enumerate(("open.laz", "done.laz", "removed.laz")):
            project.add_scan(Street(POINT_COUNT, tile=tile).write(OUTPUT_DIRECTORY / name))
        add_labels(project)
        add_results(project)
        add_audit(project)
        project.orient(2, Orientation("y", 0.5))
        project.mark_done(2)
        project.remove_scan(3)
        project.remember("voxel_size", 0.25)
    (OUTPUT_DIRECTORY / "project" / "project.lock").unlink(missing_ok=True)
    with closing(sqlite3.connect(OUTPUT_DIRECTORY / "project" / "project.sqlite")) as sql:
        sql.executescript("DELETE FROM settings WHERE name = 'home'; VACUUM")  # this machine's path
