"""Showing events as progress bars on a terminal, or as rate-limited lines in a log."""

import math
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars
from rich.table import Column

from mpg.progress import Event, Notice, Progress
from mpg.workflows.events import Failed, GateDecided, TrainingStarted, TrainingStep

LOG_INTERVAL_SECONDS = 15


class ProgressReporter:
    """Prints workflow events. Only failures go to stderr, unless stdout is reserved for JSON."""

    def __init__(self, *, reserve_stdout: bool = False) -> None:
        self._has_failed = False
        self._stream = sys.stderr if reserve_stdout else sys.stdout
        self._lock = threading.RLock()  # Scans are prepared on several threads.
        self._task_ids: dict[str, TaskID] = {}
        self._last_log_times: dict[str, float] = {}
        self._bars = Bars(
            TextColumn("{task.description}", markup=False, table_column=Column(max_width=32)),
            BarColumn(16),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True)),
            console=Console(file=self._stream),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._stream.isatty(),
        )

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, event: Event) -> None:
        """Show `event`. Any thread may call this."""
        with self._lock:
            match event:
                case Progress(task, done, total):
                    self._show_progress(task, done / total if total else 1)
                case TrainingStarted(device, notice):
                    self.print_message(f"Using {device}" + (f"\n{notice}" if notice else ""))
                case TrainingStep():
                    self._show_progress(
                        "Training", event.step / event.steps, _format_training_step(event)
                    )
                case GateDecided() if event.gate.held_out_count:
                    self.print_message(f"The gate: {event.describe_decision()}")
                case Notice(text):
                    self.print_message(text)
                case Failed(message):
                    self._has_failed = True
                    self.print_message(message, sys.stderr)

    def print_message(self, text: str, stream: TextIO | None = None) -> None:
        """Print `text`, hiding the progress bars meanwhile."""
        self.__exit__()
        print(text, file=stream or self._stream)
        self.__enter__()

    def report_outputs(self, files: Sequence[Path]) -> int:
        """Print which files were written, and return exit status 1 if any event was a failure."""
        if files:
            description = (
                files[0] if len(files) == 1 else f"{len(files)} files to {files[0].parent}"
            )
            print(f"Wrote {description}", file=self._stream)
        return 1 if self._has_failed else 0

    def _show_progress(self, task: str, fraction: float, detail: str = "") -> None:
        """Update the bar of `task`, or log a line at most once per `LOG_INTERVAL_SECONDS`."""
        if self._bars.disable:
            if time.monotonic() - self._last_log_times.get(task, -math.inf) > LOG_INTERVAL_SECONDS:
                self.print_message(
                    f"{task}: {fraction:.0%} {detail}".strip()
                    if task in self._last_log_times
                    else task
                )
                self._last_log_times[task] = time.monotonic()
            return
        if task not in self._task_ids:
            self._task_ids[task] = self._bars.add_task(task, total=1, detail="")
        self._bars.update(self._task_ids[task], completed=fraction, detail=detail)
        if fraction >= 1:
            self._bars.remove_task(self._task_ids.pop(task))


def _format_training_step(step: TrainingStep) -> str:
    """Format the remaining time, stage, loss and filter retention of a training step."""
    minutes, seconds = divmod(round(step.seconds_left), 60)
    retention = f"PPF {step.ppf_kept:.0%}"
    if step.plf_kept is not None:
        retention += f" PLF {step.plf_kept:.0%}"
    return f"{minutes}:{seconds:02} left, stage {step.stage}, loss {step.loss:.2f}, {retention}"
