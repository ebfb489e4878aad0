import pytest

from mpg.demo import Street
from mpg.project import Origin, Project, Scheme, Stroke
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory):
    """Return a directory to copy, with two scans and a `project` predicted from two clicks."""
    directory = tmp_path_factory.mktemp("template")
    with Project.create(directory / "project") as project:
        project.add_scan(Street(5000).write(directory / "small.las"))
        project.add_scan(Street(30_000, seed=1).write(directory / "large.laz"))
        clicks = [Stroke(1, [point], point + 1, Origin.CLICK) for point in range(2)]
        project.edit("Start", clicks, Scheme().adding("1").adding("2"))
        train_project(project, TrainingOptions("preview"))
    return directory
