"""The state machine and retry policy of `WorkerSupervisor`, with a fake process."""

from dataclasses import replace

import pytest

from mpg.workflows.assistant.supervisor import WorkerSpec, WorkerState, WorkerSupervisor
from mpg.workflows.events import Failed, Notice

SPEC = WorkerSpec("example", "module:function", "Example", niceness=0)
FAILURE = Failed("It crashed.")


class FakeWorker:
    def __init__(self, *_, **__):
        self.is_running, self.is_busy, self.events = True, False, []

    def send(self, request):
        self.is_busy = True

    def stop(self):
        self.is_running = self.is_busy = False

    def poll(self):
        events, self.events = self.events, []
        return events


@pytest.fixture(autouse=True)
def use_fake_worker(monkeypatch):
    monkeypatch.setattr("mpg.workflows.assistant.supervisor.Worker", FakeWorker)


def run_request(supervisor, *events, is_partial=False):
    """Submit a request that ends with `events`, and return the events that are reported."""
    supervisor.submit("request", is_partial=is_partial)
    supervisor.worker.events, supervisor.worker.is_busy = list(events), False
    return supervisor.poll()


def test_work_scheduled_during_request_is_pending_afterwards():
    supervisor = WorkerSupervisor(SPEC)
    supervisor.submit("request")
    supervisor.schedule()
    assert not supervisor.poll() and supervisor.state is WorkerState.SUPERSEDED
    supervisor.worker.is_busy = False
    assert not supervisor.poll() and supervisor.state is WorkerState.PENDING
    (notice,) = run_request(supervisor, Notice("Done."))
    assert notice.source == "example" and supervisor.state is WorkerState.IDLE


def test_second_failure_suspends_worker_and_resume_allows_one_attempt():
    retries = []
    supervisor = WorkerSupervisor(SPEC, before_retry=lambda: retries.append(True))
    assert not run_request(supervisor, FAILURE) and supervisor.state is WorkerState.PENDING
    for retry_count in (1, 2):
        assert run_request(supervisor, FAILURE) == [FAILURE] and len(retries) == retry_count
        supervisor.schedule()
        assert supervisor.state is WorkerState.SUSPENDED
        supervisor.resume()
        assert supervisor.state is WorkerState.PENDING


@pytest.mark.parametrize(("is_partial", "expected_events"), [(False, []), (True, [FAILURE])])
def test_only_complete_request_resets_failure_count(is_partial, expected_events):
    supervisor = WorkerSupervisor(SPEC)
    run_request(supervisor, FAILURE)
    run_request(supervisor, is_partial=is_partial)
    assert run_request(supervisor, FAILURE) == expected_events


@pytest.mark.parametrize(
    ("spec", "failure"),
    [(replace(SPEC, retries_on_failure=False), FAILURE), (SPEC, replace(FAILURE, scan_id=1))],
)
def test_failure_without_retry_is_reported_at_once(spec, failure):
    supervisor = WorkerSupervisor(spec)
    assert run_request(supervisor, failure) == [failure] and supervisor.state is WorkerState.IDLE
