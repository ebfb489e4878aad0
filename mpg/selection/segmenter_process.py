"""The segmenter in a worker process, so that its caller does not load torch."""

import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpg.errors import MpgError
from mpg.jobs import Failed, Inbox, Worker
from mpg.progress import Event, Listener, ignore_event
from mpg.selection.prompts import Prompts, ScoredMask

POLL_INTERVAL = 0.003  # seconds


@dataclass(frozen=True)
class Reply(Event):
    """The result of one request."""

    value: Any


class SegmenterProcess:
    """Has blocking methods like `Segmenter`'s. One thread may encode while others predict."""

    def __init__(self, device: str = "auto") -> None:
        self._worker = Worker(f"{__name__}:serve_requests", "The selection model")
        self._worker.send_state(device)
        self._lock = threading.Lock()
        self._encoded_colours: np.ndarray | None = None

    def encode_image(self, colours: np.ndarray, listener: Listener = ignore_event) -> None:
        """Encode (H, W, 3) `colours`. `listener` gets the progress of any download of the weights.

        Raises `CancelledError` after `interrupt` or `close`, and `MpgError` if the worker fails.
        """
        with self._lock:  # `predict_masks` sends no request until the encoding has finished.
            self._encoded_colours = None
        if not self._call_worker(colours, listener):
            raise CancelledError
        self._encoded_colours = colours

    def predict_masks(
        self, colours: np.ndarray, prompts: Prompts, shape: tuple[int, int]
    ) -> list[ScoredMask]:
        """Return the masks of `prompts`, or none unless `colours` is the encoded image."""
        with self._lock:
            if colours is not self._encoded_colours:
                return []
            try:
                return self._call_worker((prompts, shape), ignore_event)
            except (MpgError, CancelledError):  # The next `encode_image` reports the failure.
                self._encoded_colours = None
                return []

    def interrupt(self) -> None:
        """Make a running `encode_image` stop early."""
        self._worker.interrupt()

    def close(self) -> None:
        """Kill the worker, which ends any call that is waiting for it."""
        self._worker.close()

    def _call_worker(self, request: object, listener: Listener) -> Any:
        """Send `request`, and wait for the value of its reply."""
        self._worker.send(request)
        while self._worker.is_running:
            for event in self._worker.poll():
                if isinstance(event, Reply):
                    return event.value
                if isinstance(event, Failed):
                    raise MpgError(event.message)
                listener(event)
            time.sleep(POLL_INTERVAL)
        raise MpgError("The selection model has stopped.")


def serve_requests(inbox: Inbox, listener: Listener) -> None:
    """Answer each image with whether it was encoded, and each set of prompts with its masks."""
    from mpg.imaging.weights import SAM2, fetch_weights

    request = inbox.receive_request()
    weights_directory = fetch_weights(listener, SAM2)
    from mpg.selection.segmenter import Segmenter  # torch takes seconds to load

    segmenter = Segmenter(weights_directory, device=inbox.latest_state)

    def check_cancelled() -> None:
        """Raise `CancelledError` if the image has been superseded."""
        if inbox.is_interrupted:
            raise CancelledError

    while True:
        if isinstance(request, np.ndarray):
            try:
                segmenter.encode_image(request, check_cancelled)
                listener(Reply(True))
            except CancelledError:
                listener(Reply(False))
        else:
            listener(Reply(segmenter.predict_masks(*request)))
        request = inbox.receive_request()
