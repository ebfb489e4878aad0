"""Training and inference on a device with separate memory, using a mock GPU."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mpg.project import Project

# The limits on a step of `standard`. Each is a little above the count in docs/engines.md.
STEP_BUDGET = {"transfers": 8, "transferred_bytes": 2000, "synchronisations": 12, "launches": 1100}


def test_mock_gpu_matches_cpu_within_operation_budget(previewed, audit_truly, tmp_path):
    audit_truly(previewed)
    previewed.close()

    def train_on_device(device):
        directory = shutil.copytree(previewed.paths.root, tmp_path / device)
        script = Path(__file__).with_name("second_device.py")
        counts = json.loads(subprocess.check_output([sys.executable, script, directory, device]))
        with Project(directory) as project:
            return counts, project.paths.load_evidence(project.scans[1]).values

    _, expected = train_on_device("cpu")
    mock_counts, actual = train_on_device("mock")
    assert mock_counts["launches"] > 1000
    for name, values in vars(expected).items():
        assert np.isclose(getattr(actual, name), values, atol=0.01).mean() > 0.99, name
    if find_spec("triton"):
        for name, limit in STEP_BUDGET.items():
            assert 0 < mock_counts["step"][name] <= limit, name
