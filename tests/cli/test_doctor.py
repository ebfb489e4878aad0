"""The diagnostics for a missing display, driver or package."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from mpg_annotator.cli import doctor, run_command_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the remedies are Linux's")


@pytest.fixture(autouse=True)
def broken_display(monkeypatch):
    monkeypatch.setenv("DISPLAY", "malformed")
    monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)


def test_unreachable_display_prints_one_error_line():
    result = subprocess.run([sys.executable, "-m", "mpg_annotator"], capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot reach the display" in line


@pytest.mark.parametrize(
    ("platform", "advice"),
    [("xcb", "Check the variable DISPLAY"), ("minimal", "apt install libgl1-mesa-dri")],
)
def test_doctor_distinguishes_missing_display_from_missing_opengl(
    platform, advice, monkeypatch, capsys
):
    monkeypatch.setenv("QT_QPA_PLATFORM", platform)
    assert run_command_line(["doctor"]) == 1
    assert advice in capsys.readouterr().out


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a PyTorch without CUDA")
def test_doctor_prints_install_command_for_unused_gpu(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("DISPLAY")
    assert run_command_line(["doctor"]) == 0
    assert "-m pip install --force-reinstall torch==" in capsys.readouterr().out


def test_doctor_reports_missing_package_and_continues(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpg.sparse", None)
    monkeypatch.delenv("DISPLAY")
    assert run_command_line(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "mpg.sparse" in report and "again with pip" in report and "Window:" in report
    assert "unexpected" not in report


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a PyTorch without CUDA")
def test_doctor_gives_cuda_index_url_on_windows(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("DISPLAY")
    monkeypatch.setattr(doctor, "sys", SimpleNamespace(platform="win32"))
    assert run_command_line(["doctor"]) == 0
    assert "--index-url https://download.pytorch.org/whl/cu" in capsys.readouterr().out
