"""The pretrained models' files: in a directory that the user names, or from the model hub."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from mpg.errors import WeightsError
from mpg.progress import Listener, Progress, ignore_event

FILE_NAMES = ("config.json", "model.safetensors")
DIRECTORY_VARIABLE = "MPG_WEIGHTS_DIRECTORY"
DAMAGE_MESSAGE = (
    "{directory} does not hold intact weights of the expected model. "
    "Copy its files again or, if they were downloaded, delete that model from the cache."
)


@dataclass(frozen=True)
class PretrainedModel:
    """Identifies a model's `FILE_NAMES` on the hub."""

    title: str  # for progress bars
    repository: str
    revision: str
    directory_variable: str  # the environment variable that may name a local copy


DINOV2 = PretrainedModel(
    "the image encoder",
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    DIRECTORY_VARIABLE,
)
SAM2 = PretrainedModel(
    "the selection model",
    "facebook/sam2.1-hiera-tiny",
    "de431c4043854a71d8101e17995dfe596bf101a5",
    "MPG_SAM_WEIGHTS_DIRECTORY",
)


def find_weights(model: PretrainedModel = DINOV2) -> Path | None:
    """Return the directory of the weights without using the network, or None if there is none.

    Raises `WeightsError` if the directory that `model.directory_variable` names lacks a file.
    """
    if name := os.environ.get(model.directory_variable):
        if not all((Path(name) / file_name).is_file() for file_name in FILE_NAMES):
            raise WeightsError(
                f"{model.directory_variable} names {name}, which must hold "
                f"{' and '.join(FILE_NAMES)} of {model.repository}. "
                "Copy them there, or unset the variable."
            )
        return Path(name)
    with suppress(OSError):
        return _resolve_files(model, local_files_only=True)
    return None


def fetch_weights(listener: Listener = ignore_event, model: PretrainedModel = DINOV2) -> Path:
    """Return the directory of the weights of `model`, downloading them on first use.

    Raises `WeightsError` if they are damaged, or absent and cannot be downloaded.
    """
    directory = find_weights(model) or _download_weights(model, listener)
    try:
        with safe_open(directory / FILE_NAMES[1], "numpy"):
            return directory
    except (OSError, SafetensorError) as error:
        raise WeightsError(DAMAGE_MESSAGE.format(directory=directory)) from error


def _download_weights(model: PretrainedModel, listener: Listener) -> Path:
    """Download the weights into the hub's cache, and return their directory."""
    from httpx import HTTPError
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        # One request without retries, since a download retries for 23 s on an offline machine.
        url = hf_hub_url(model.repository, FILE_NAMES[0], revision=model.revision)
        get_hf_file_metadata(url, token=False)
        progress_bar = _create_progress_bar(f"Downloading {model.title}", listener)
        return _resolve_files(model, tqdm_class=progress_bar)
    except (OSError, HTTPError) as error:
        raise WeightsError(
            f"The weights of {model.repository} could not be downloaded. Connect to the internet, "
            f"or set {model.directory_variable} to a directory with its {' and '.join(FILE_NAMES)}."
        ) from error


def _resolve_files(model: PretrainedModel, **options: Any) -> Path:
    """Return the hub cache's directory of the pinned revision. The request carries no token."""
    from huggingface_hub import hf_hub_download

    paths = [
        hf_hub_download(model.repository, name, revision=model.revision, token=False, **options)
        for name in FILE_NAMES
    ]
    return Path(paths[0]).parent


def _create_progress_bar(title: str, listener: Listener) -> Callable[..., Any]:
    """Return a tqdm class that sends `Progress` events and prints nothing."""
    from tqdm import tqdm

    class ProgressBar(tqdm):
        """Receives the hub's download progress."""

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            """Count `n` more bytes, and report the total."""
            self.n += n or 0
            listener(Progress(title, self.n, self.total or self.n))

    return ProgressBar
