#!/usr/bin/env bash
# Installs the system packages, then the application into .venv; with "dev", also the test
# dependencies. Does nothing if they are up to date. PYTHON names an interpreter other than python3.
set -euo pipefail
cd "$(dirname "$0")/.."
extra=${1:-}
python=${PYTHON:-python3}
marker_file=.venv/installed-${extra:-app}

[ -x .venv/bin/pip ] || "$python" packaging/check_platform.py
# Without a display, try the system packages only once: a server may not grant root access.
if [ ! -e "$marker_file" ] || [ -n "$extra${DISPLAY:-}${WAYLAND_DISPLAY:-}" ]; then
  bash packaging/system_packages.sh "$extra" || echo "Continuing without the system packages." >&2
fi

if ! cmp -s pyproject.toml "$marker_file"; then
  [ -x .venv/bin/pip ] || "$python" -m venv .venv
  echo "Installing the Python packages into .venv. This takes a few minutes, once."
  export PIP_DISABLE_PIP_VERSION_CHECK=1
  .venv/bin/pip install --quiet torch==2.13.0
  .venv/bin/pip install --quiet --editable ".${extra:+[$extra]}"
  # One tiny run, so that the first real one does not wait for numba to compile.
  .venv/bin/mpg demo --points 5000 --effort preview --overwrite --out .venv/first-run >/dev/null
  # Without a network, the Object tool downloads these weights on first use instead.
  .venv/bin/python -c 'from mpg.imaging import weights; weights.fetch_weights(model=weights.SAM2)' \
    2>/dev/null || true
  cp pyproject.toml "$marker_file"
fi
