import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys
from mpg.compiled import compiled

@compiled(fastmath=True)
def double(value):
    return 2 * value

print(double(21), len(double.stats.cache_hits), "numba.np.arraymath" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME applies only on Linux")
@pytest.mark.parametrize(("home_is_writable", "cache_hits"), [(True, "1"), (False, "0")])
def test_read_only_install_caches_in_user_directory_or_not_at_all(
    tmp_path, home_is_writable, cache_hits
):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "__pycache__").touch()  # A file with the directory's name blocks even root.
    if not home_is_writable:
        (tmp_path / "cache").touch()
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    command = [sys.executable, tmp_path / "program.py"]
    runs = [subprocess.check_output(command, env=environment, text=True).split() for _ in range(2)]
    imports_compiler = str(not home_is_writable)  # Cached code runs without it.
    assert runs == [["42", "0", "True"], ["42", cache_hits, imports_compiler]]
