"""Fixtures that the workflow tests share: a small street, its demo files and its project."""

import socket

import numpy as np
import pytest

from mpg.demo import Street, write_demo
from mpg.project import Project
from mpg.workflows.audit import draw_audit
from mpg.workflows.project_setup import populate_project
from mpg.workflows.requests import TrainingOptions
from mpg.workflows.train import train_project


@pytest.fixture(scope="session")
def small_street():
    """Return a generated street of 20,000 points."""
    return Street(points=20_000)


@pytest.fixture(scope="session")
def demo(small_street, tmp_path_factory):
    """Write a scan with its clicks and classes files, which tests must not change."""
    return write_demo(tmp_path_factory.mktemp("demo"), small_street)


@pytest.fixture
def clicked(demo, tmp_path):
    """Yield a project with the demo's scan, classes and clicks."""
    with Project.create(tmp_path / "clicked") as project:
        populate_project(project, [demo.scan], demo.clicks, demo.classes)
        yield project


@pytest.fixture
def previewed(clicked):
    """Return the demo project after training at the preview effort."""
    train_project(clicked, TrainingOptions(effort="preview"))
    return clicked


@pytest.fixture
def truth(clicked, small_street):
    """Return the (N,) true class id of each point of the demo's scan."""
    id_by_code = np.zeros(256, np.uint16)
    id_by_code[[label_class.code for label_class in clicked.scheme]] = [
        label_class.id for label_class in clicked.scheme
    ]
    return id_by_code[small_street.get_true_codes()]


@pytest.fixture
def audit_truly(truth):
    """Return a function that draws an audit and answers it with the true classes."""

    def draw_and_answer(project, class_ids=truth, count=200):
        project.begin_audit(draw_audit(project.snapshot(), count))
        answers = class_ids[project.open_audit.questions["point"]].tolist()
        project.record_answers(dict(enumerate(answers)))

    return draw_and_answer


@pytest.fixture
def free_port():
    """Return a function that finds an unused port on the loopback interface."""

    def find_port():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    return find_port
