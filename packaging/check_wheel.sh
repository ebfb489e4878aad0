#!/usr/bin/env bash
# Builds the wheel, and runs it outside the checkout. The dependencies come from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
get_site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

mkdir "$temporary_directory/source"
git ls-files -z | xargs -0 cp --parents -t "$temporary_directory/source"
.venv/bin/pip wheel --quiet --no-deps --wheel-dir "$temporary_directory" "$temporary_directory/source"
rm -r "$temporary_directory/source"
.venv/bin/python -m venv "$temporary_directory/venv"
"$temporary_directory/venv/bin/pip" install --quiet --no-deps "$temporary_directory"/*.whl
# A directory named in a .pth file is searched, but its own .pth files are not read, so the editable
# install of the checkout is not importable.
get_site_packages .venv >"$(get_site_packages "$temporary_directory/venv")/dependencies.pth"

cd "$temporary_directory"
venv/bin/python - <<'PYTHON'
import sys

import mpg
from mpg.project.presets import load_presets
from mpg_annotator.dialogs.help import find_manual_directory

assert mpg.__file__.startswith(sys.prefix), mpg.__file__
assert load_presets()
assert (find_manual_directory() / "images" / "window.jpg").is_file()
PYTHON
export PATH="$temporary_directory/venv/bin:$PATH" XDG_DATA_HOME="$temporary_directory/home"
mpg demo --points 20000 --effort preview --out demo
mpg segment demo/input/street.laz --clicks demo/input/clicks.csv --effort preview --out result
mpg info result/street.laz
xvfb-run -a bash -s <<'SHELL'
mpg demo --points 5000 &
trap 'kill $!; wait' EXIT
timeout 120 xdotool search --sync --onlyvisible --name "Demo street" >/dev/null
SHELL
echo "The wheel runs outside the checkout."
