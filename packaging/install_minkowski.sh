#!/usr/bin/env bash
# Build MinkowskiEngine 0.5.4 for the CPU from its source on PyPI (Linux; about 10 minutes a core).
#
#   packaging/install_minkowski.sh [DIRECTORY]
#
# It goes into DIRECTORY (put that on PYTHONPATH), or else into the site-packages of $PYTHON.
# Needs a C++ compiler and OpenBLAS: apt-get install g++ libopenblas-dev
# PYTHON   the interpreter whose torch to build against (default: the checkout's .venv)
# MAX_JOBS compilers to run at once, at about 2 GB of memory each (default: 1)
set -euo pipefail

python=${PYTHON:-$(cd "$(dirname "$0")/.." && pwd)/.venv/bin/python}
target=$(realpath -m "${1:-$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')}")
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT

if ! "$python" -c 'import numpy.distutils' 2>/dev/null; then
    echo "MinkowskiEngine's setup.py needs numpy.distutils, which Python 3.12 and later lack." >&2
    echo "Set PYTHON to a Python 3.11 that has torch and numpy." >&2
    exit 1
fi

# Its setup.py runs "pip uninstall MinkowskiEngine" on every call. A no-op pip protects the install.
mkdir "$temporary_directory/bin"
ln -s "$(type -P true)" "$temporary_directory/bin/pip"
"$python" -m pip install --quiet --target "$temporary_directory/tools" ninja wheel
export PATH="$temporary_directory/bin:$temporary_directory/tools/bin:$PATH" PYTHONPATH="$temporary_directory/tools"
export SETUPTOOLS_USE_DISTUTILS=stdlib MAX_JOBS=${MAX_JOBS:-1}

cd "$temporary_directory"
"$python" -m pip download --no-deps --no-build-isolation --no-binary :all: MinkowskiEngine==0.5.4
tar xf MinkowskiEngine-0.5.4.tar.gz
cd MinkowskiEngine-0.5.4
"$python" setup.py build_ext --cpu_only --blas=openblas

# Copy the files, since building a wheel would compile everything a second time.
mkdir -p "$target"
cp -r MinkowskiEngine build/lib*/MinkowskiEngineBackend "$target"
echo "MinkowskiEngine 0.5.4 is in $target"
