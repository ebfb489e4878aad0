"""Distributed training on two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from mpg.method.recipes import create_paper_recipe
from mpg.project import Project
from mpg.workflows.project_setup import populate_project
from mpg.workflows.settings import find_last_model

RANK_SCRIPT = Path(__file__).with_name("rank.py")
LOOPBACK_ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def test_split_across_ranks_keeps_at_least_two_crops():
    recipe = create_paper_recipe(10**6, 0.001)
    crop_counts = [recipe.split_across_ranks(rank_count).crop_count for rank_count in (1, 2, 3, 8)]
    assert crop_counts == [4, 2, 2, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback has other names elsewhere")
def test_two_ranks_stop_together_and_resume_to_equal_weights(demo, tmp_path, free_port):
    with Project.create(tmp_path / "project") as project:
        populate_project(project, [demo.scan], demo.clicks)
    arguments = ["train", "project", "--steps", "18", "--device", "cpu"]
    process_options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}

    # As on two hosts, where no torchrun terminates the remaining rank.
    environment = {
        "TORCHELASTIC_RUN_ID": "test",
        "WORLD_SIZE": "2",
        "MASTER_PORT": str(free_port()),
    }
    environment |= os.environ | LOOPBACK_ENVIRONMENT
    command = [sys.executable, RANK_SCRIPT, "3", *arguments]
    with subprocess.Popen(command, env=environment | {"RANK": "1"}, **process_options) as second:
        first = subprocess.run(
            command, env=environment | {"RANK": "0"}, timeout=240, **process_options
        )
    assert (first.returncode, second.returncode) == (1, 9)
    assert first.stderr.startswith("Another rank has stopped")

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    process = subprocess.run(
        [*torchrun, RANK_SCRIPT, "-1", *arguments],
        env=os.environ | LOOPBACK_ENVIRONMENT,
        timeout=240,
        **process_options,
    )
    assert process.returncode == 0, process.stderr
    with Project(tmp_path / "project") as project:
        saved_weights = load_file(find_last_model(project) / "network.safetensors")
        assert project.scans[1].evidence_name
    for rank in (0, 1):
        np.testing.assert_equal(load_file(tmp_path / f"{rank}.safetensors"), saved_weights)
    first_log, second_log = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first_log["rule"] == second_log["rule"] == "strict"
    assert first_log["steps"][0][:4] == second_log["steps"][0][:4] == [0, 3, 2, 3000]
    assert first_log["steps"][0][4] != second_log["steps"][0][4]  # each rank samples its own crops
    assert (first_log["steps"][-1][:4], second_log["steps"][-1][:4]) == (
        [1, 11, 2, 3000],
        [1, 11, 2, 1500],
    )
