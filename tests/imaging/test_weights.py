"""Tests of finding, downloading and loading the real encoder's weights."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from mpg.errors import WeightsError
from mpg.imaging import weights
from mpg.imaging.encoder import ImageEncoder
from mpg.imaging.feature_store import CHANNEL_COUNT


@pytest.fixture
def empty_hub_cache(monkeypatch, tmp_path):
    monkeypatch.delenv(weights.DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


def test_fetch_weights_downloads_the_pinned_revision_once_with_progress(empty_hub_cache):
    events = []
    assert weights.find_weights() is None
    directory = weights.fetch_weights(events.append)
    assert directory.name == weights.DINOV2.revision
    assert events[-1].done == events[-1].total == (directory / "model.safetensors").stat().st_size
    events.clear()
    assert weights.fetch_weights(events.append) == directory and not events


def test_fetch_weights_names_the_remedy_when_offline(empty_hub_cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match=weights.DIRECTORY_VARIABLE):
        weights.fetch_weights()


def test_fetch_weights_gives_up_after_one_failed_request(empty_hub_cache, monkeypatch):
    requests = []

    class UnavailableHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.headers)
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), UnavailableHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_TOKEN", "private")
        with pytest.raises(WeightsError, match="could not be downloaded"):
            weights.fetch_weights()
        server.shutdown()
    (headers,) = requests
    assert "authorization" not in headers


def test_image_encoder_loads_from_a_named_directory_and_refuses_damage(monkeypatch, tmp_path):
    directory = shutil.copytree(weights.fetch_weights(), tmp_path / "local")
    monkeypatch.setenv(weights.DIRECTORY_VARIABLE, str(directory))
    image = np.zeros((56, 112, 3), np.float32)
    image[:, 56:] = np.random.default_rng(0).random((56, 56, 3))
    (tokens,) = ImageEncoder(weights.fetch_weights()).encode_images([image])
    assert tokens.shape == (4, 8, CHANNEL_COUNT)
    distances = np.linalg.norm(tokens[2] - tokens[1, 1], axis=1)
    assert distances[1:3].max() < distances[5:7].min()

    (directory / "model.safetensors").unlink()  # which may still be mapped
    with pytest.raises(WeightsError, match=r"must hold config\.json and model\.safetensors"):
        weights.fetch_weights()
    (directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(WeightsError, match="intact"):
        ImageEncoder(directory)
    save_file({"embeddings.cls_token": np.zeros((1, 1, 768))}, directory / "model.safetensors")
    with pytest.raises(WeightsError, match="expected model"):
        ImageEncoder(directory)
