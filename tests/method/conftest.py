"""The training blocks of a small generated street."""

import pytest

from mpg.demo import Street, write_demo
from mpg.method.recipes import STANDARD
from mpg.progress import ignore_event
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.preparation import prepare_scans
from mpg.workflows.project_setup import open_working_project, populate_project
from mpg.workflows.train.network import build_training_blocks


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    demo = write_demo(tmp_path_factory.mktemp("demo"), Street(points=5000))
    with open_working_project() as project:
        populate_project(project, [demo.scan], demo.clicks)
        snapshot = project.snapshot(examples_only=True)
        yield build_training_blocks(
            ProjectPreview(snapshot, prepare_scans(snapshot)), STANDARD, ignore_event
        )
