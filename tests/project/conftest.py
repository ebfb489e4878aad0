import numpy as np
import pytest

from mpg.demo import Street
from mpg.project import Prediction, Project, Scheme
from mpg.project.results import Provenance

POINT_COUNT = 1000


@pytest.fixture(scope="session")
def street_bytes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("streets")
    return [
        Street(POINT_COUNT, tile=tile).write(directory / f"{tile}.las").read_bytes()
        for tile in range(2)
    ]


@pytest.fixture
def scan_paths(tmp_path, street_bytes):
    paths = [tmp_path / "scans" / name for name in ("north.las", "south.las")]
    paths[0].parent.mkdir()
    for path, content in zip(paths, street_bytes):
        path.write_bytes(content)
    return paths


@pytest.fixture
def project(tmp_path, scan_paths):
    """Yield a project of two scans, with one click each of wall (1) and door (2) on the first."""
    with Project.create(tmp_path / "project") as project:
        for scan in scan_paths:
            project.add_scan(scan)
        project.edit("Classes", scheme=Scheme().adding("wall").adding("door"))
        project.click(1, 10, 1)
        project.click(1, 20, 2)
        yield project


@pytest.fixture
def reopen_project(project):
    """Yield a function that closes the last opened project and opens it again."""
    opened_projects = [project]

    def reopen_project(directory=project.paths.root, **options):
        opened_projects[-1].close()
        opened_projects.append(Project(directory, **options))
        return opened_projects[-1]

    yield reopen_project
    opened_projects[-1].close()


@pytest.fixture
def store_prediction(project, tmp_path):
    """Return a function that stores a one-class prediction in which point 0 is unusable."""
    np.save(tmp_path / "index.npy", np.minimum(np.arange(POINT_COUNT, dtype=np.int32) - 1, 0))

    def store_prediction(class_id):
        values = Prediction(np.array([class_id], "u2"), np.array([0.5], "f2"))
        return project.paths.result_store.add_result(
            values, Provenance("a" * 16, 0, None), tmp_path / "index.npy"
        )

    return store_prediction


@pytest.fixture
def list_stored_results(project):
    """Return a function that waits for pending deletions and lists the results on disk."""

    def list_stored_results():
        project.cleaner._executor.submit(int).result()
        return {
            path.name for path in project.paths.result_store.directory.iterdir() if path.is_dir()
        }

    return list_stored_results
