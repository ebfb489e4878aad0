import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import psutil
import pytest

from mpg.jobs import Failed, Worker
from mpg.progress import Notice

TARGETS_SOURCE = """
import ctypes, os, time
from mpg.errors import ScanError
from mpg.progress import Notice

def echo_requests(inbox, listener):
    while True:
        request = inbox.receive_request()
        print("libraries print")
        os.write(1, b"and so does C")
        while request == {"wait"} and not inbox.is_interrupted:
            time.sleep(0.01)
        listener(Notice(repr(request)))

def wait_for_state(inbox, listener):
    inbox.receive_request()
    while inbox.latest_state != "last":
        time.sleep(0.01)
    listener(Notice(f"interrupted: {inbox.is_interrupted}"))

def emit_events(inbox, listener):
    for number in range(1000):
        listener(Notice(str(number)))

def raise_scan_error(inbox, listener):
    raise ScanError("a.las is missing.")

def exhaust_memory(inbox, listener):
    bytearray(2**50)

def exit_process(inbox, listener):
    os._exit(3)

def hold_gil(inbox, listener):
    if child := os.fork():
        listener(Notice(f"{os.getpid()} {child}"))
    ctypes.PyDLL(None).sleep(60)
"""

PARENT_SCRIPT = """
import os, time
from mpg.jobs import Worker
worker = Worker("targets:hold_gil", "Work")
while not (events := worker.poll()):
    time.sleep(0.01)
if copy := os.fork():  # holds the worker's pipes open
    print(copy, events[0].text, flush=True)
time.sleep(60)
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux process controls")


@pytest.fixture
def start_worker(tmp_path, monkeypatch):
    (tmp_path / "targets.py").write_text(TARGETS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    workers, thread_count = [], threading.active_count()

    def start_worker(function, **options):
        workers.append(Worker(f"targets:{function}", "Work", **options))
        return workers[-1]

    yield start_worker
    for worker in workers:
        worker.close()
        assert not (worker.pid and psutil.pid_exists(worker.pid))
    assert threading.active_count() <= thread_count


def poll_until(worker, condition):
    events, deadline = [], time.monotonic() + 60
    while not condition(events):
        assert time.monotonic() < deadline
        events += worker.poll()
        time.sleep(0.005)
    return events


def poll_until_exit(worker):
    return poll_until(worker, lambda _: not worker.is_running)


def wait_for_exit(pid):
    deadline = time.monotonic() + 10
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                psutil.Process(pid).kill()
                return False
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
    return True


def test_send_state_reaches_busy_worker_without_interrupting(start_worker):
    worker = start_worker("wait_for_state")
    worker.send("work")
    worker.send_state("first")
    worker.send_state("last")
    assert poll_until_exit(worker) == [Notice("interrupted: False")]


def test_request_is_referenced_until_finished(start_worker):
    worker, request = start_worker("echo_requests"), {"wait"}
    request_reference = weakref.ref(request)
    worker.send(request)
    del request
    gc.collect()
    assert worker.is_busy and request_reference() is not None
    worker.interrupt()
    assert poll_until(worker, lambda _: not worker.is_busy) == [Notice("{'wait'}")]
    assert request_reference() is None


def test_late_interruption_does_not_affect_next_request(start_worker):
    worker = start_worker("echo_requests")
    worker.send("x" * 10**6)  # more than a pipe holds
    worker.interrupt()
    worker.send(2)
    events = poll_until(worker, lambda _: not worker.is_busy)
    assert [len(event.text) for event in events] == [10**6 + 2, 1]


def test_poll_returns_all_events_in_order_in_batches(start_worker):
    worker = start_worker("emit_events")
    worker._thread.join()
    first_batch = worker.poll()
    assert 0 < len(first_batch) < 1000 and worker.is_running
    assert first_batch + poll_until_exit(worker) == [Notice(str(number)) for number in range(1000)]


@pytest.mark.parametrize(
    ("function", "message", "details"),
    [
        ("raise_scan_error", "a.las is missing.", "in raise_scan_error"),
        ("exhaust_memory", "ran out of memory", "MemoryError"),
        ("exit_process", "Work stopped unexpectedly", "exit code 3"),
        ("absent", "absent", "AttributeError"),
    ],
)
def test_failure_is_reported_once(start_worker, function, message, details):
    (failure,) = poll_until_exit(start_worker(function))
    assert message in failure.message and details in failure.details


def test_unpicklable_request_is_reported_as_failure(start_worker):
    worker = start_worker("echo_requests")
    worker.send(lambda: None)
    assert [type(event) for event in poll_until_exit(worker)] == [Failed]


def test_start_error_is_reported_as_failure(start_worker, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone"))
    (failure,) = poll_until_exit(start_worker("echo_requests"))
    assert "Work could not start" in failure.message


def test_stop_works_before_process_starts(start_worker):
    for _ in range(10):
        worker = start_worker("echo_requests")
        worker.stop()
        assert worker.poll() == []


def test_working_directory_is_not_on_import_path(start_worker, monkeypatch, tmp_path):
    (untrusted_directory := tmp_path / "project").mkdir()
    for module in ("pkgutil", "mpg", "signal"):
        (untrusted_directory / f"{module}.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(untrusted_directory)
    (failure,) = poll_until_exit(start_worker("raise_scan_error"))
    assert failure.message == "a.las is missing."


@linux_only
def test_niceness_lowers_process_priority(start_worker):
    worker = start_worker("echo_requests", niceness=10)
    worker.send(1)
    poll_until(worker, bool)
    assert psutil.Process(worker.pid).nice() == min(19, psutil.Process().nice() + 10)


@linux_only
def test_stop_kills_forked_child(start_worker):
    worker = start_worker("hold_gil")
    (event,) = poll_until(worker, bool)
    worker.stop()
    assert all(wait_for_exit(int(pid)) for pid in event.text.split())


@linux_only
def test_worker_holding_gil_exits_with_parent(start_worker, tmp_path):
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(tmp_path)!r}){PARENT_SCRIPT}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        fork_pid, *workers = map(int, parent.stdout.readline().split())
        parent.kill()
    have_exited = [wait_for_exit(pid) for pid in workers]
    os.kill(fork_pid, signal.SIGKILL)
    assert have_exited == [True, True]
