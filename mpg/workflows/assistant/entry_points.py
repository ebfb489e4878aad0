"""The functions that the assistant's worker processes run."""

import time
from contextlib import suppress
from functools import partial
from itertools import product

from mpg.errors import LabelError
from mpg.jobs import Inbox
from mpg.progress import Event, Listener, Notice, Progress
from mpg.project import ScanEntry, Snapshot
from mpg.project.cleanup import describe_lost_results
from mpg.project.results import RESULT_KINDS, DamagedResultError, ResultKind
from mpg.threads import THREAD_COUNT
from mpg.workflows.events import ResultReady, VoxelsPlanned
from mpg.workflows.learning import ProjectPreview
from mpg.workflows.learning.feature_cache import CachedScans, FeatureCache
from mpg.workflows.learning.image_features import compute_image_features
from mpg.workflows.learning.preparation import PreparedScans, get_prepared_entries, prepare_scans
from mpg.workflows.learning.resolution import refine_plan
from mpg.workflows.predict import update_predictions
from mpg.workflows.predict.suggestions import SuggestionCollector
from mpg.workflows.requests import ImageRequest, PreviewRequest
from mpg.workflows.train import train_model
from mpg.workflows.train.callbacks import RunCallbacks

SUGGESTION_COUNT = 12
PROGRESS_DELAY = 1.5  # seconds; a shorter pass needs no progress bar
LABEL_GROWTH_PER_CHECK = 1.25  # checking the resolution reads every point of the dense scans


class _Interrupted(Exception):
    """The current request was cancelled in favour of a newer one."""


def run_preparation_worker(inbox: Inbox, listener: Listener) -> None:
    """Prepare the scans of one request, then exit."""
    request: PreviewRequest = inbox.receive_request()
    prepare_scans(request.snapshot, request.scan_ids, listener)


def run_image_worker(inbox: Inbox, listener: Listener) -> None:
    """Compute the missing image features of one request, then exit, which frees the encoder."""
    request: ImageRequest = inbox.receive_request()
    scans = PreparedScans(
        request.snapshot, *get_prepared_entries(request.snapshot, request.scan_ids)
    )
    compute_image_features(
        scans, request.snapshot, request.options, listener, lambda: inbox.latest_state
    )


def run_preview_worker(inbox: Inbox, listener: Listener) -> None:
    """Handle preview requests until killed. An interruption takes effect between blocks."""
    cache = FeatureCache()
    while True:
        request: PreviewRequest = inbox.receive_request()
        try:
            with suppress(_Interrupted, LabelError):  # the readable scans may have too few labels
                _handle_preview_request(request, cache, inbox, listener)
        except DamagedResultError:
            if not (damaged_results := _find_damaged_results(request.snapshot)):
                raise
            for entry, kind in damaged_results:
                listener(ResultReady(entry.id, kind, None))
            listener(Notice(describe_lost_results(damaged_results)))


def run_training_worker(inbox: Inbox, listener: Listener) -> None:
    """Train the model of one request, then exit."""
    import torch  # imported here, so that the other workers never load it

    thread_count = min(THREAD_COUNT - 1, torch.get_num_threads())  # leave one for the window
    torch.set_num_threads(max(1, thread_count))
    callbacks = RunCallbacks(report_progress=listener, commit_result=listener)
    train_model(inbox.receive_request(), callbacks)


def _handle_preview_request(
    request: PreviewRequest, cache: FeatureCache, inbox: Inbox, listener: Listener
) -> None:
    """Predict the requested scans, suggest clicks, and refine the voxel plan if that is due."""
    if not request.scan_ids:
        return
    progress_start_time = time.monotonic() + PROGRESS_DELAY
    check_cancelled = partial(_check_cancelled, inbox)

    def forward_event(event: Event) -> None:
        """Check for cancellation, then forward `event` unless it is early progress."""
        check_cancelled(event)
        if not isinstance(event, Progress) or time.monotonic() > progress_start_time:
            listener(event)

    scans = CachedScans(request, cache)
    scans.warm_up()  # even with too few labels, so that the first prediction is fast
    preview = ProjectPreview(request.snapshot, scans)
    collector = SuggestionCollector(preview, SUGGESTION_COUNT)
    update_predictions(
        preview, forward_event, collector, lambda: inbox.latest_state, defer_strokes=True
    )
    listener(collector.create_event(check_cancelled))

    label_count = sum(map(len, preview.labels.values()))
    cache.checked_label_count = min(cache.checked_label_count, label_count)
    if label_count >= LABEL_GROWTH_PER_CHECK * cache.checked_label_count:
        plan = refine_plan(scans.plan, request.snapshot, check_cancelled)
        if plan != scans.plan:
            listener(VoxelsPlanned(plan))
        cache.checked_label_count = label_count


def _check_cancelled(inbox: Inbox, event: Event) -> None:
    """Raise `_Interrupted` if the request is cancelled and `event` is progress, a safe point."""
    if isinstance(event, Progress) and inbox.is_interrupted:
        raise _Interrupted


def _find_damaged_results(snapshot: Snapshot) -> list[tuple[ScanEntry, ResultKind]]:
    """Return the (scan, kind) pairs of the results in `snapshot` that fail to load."""
    damaged = []
    loaders = {
        "prediction": snapshot.paths.load_prediction,
        "evidence": snapshot.paths.load_evidence,
    }
    for entry, kind in product(snapshot.scans, RESULT_KINDS):
        try:
            loaders[kind](entry)
        except DamagedResultError:
            damaged.append((entry, kind))
    return damaged
