#!/usr/bin/env bash
# On Debian or Ubuntu, installs the libraries that Qt needs. With "dev", also a virtual display.
# Does nothing if they are installed.
set -euo pipefail
command -v apt-get >/dev/null || exit 0

packages=(
  libgl1 libegl1 libgl1-mesa-dri libglx-mesa0 libglib2.0-0 libdbus-1-3 libfontconfig1
  fonts-dejavu-core libx11-xcb1 libxkbcommon-x11-0 libxcb-cursor0 libxcb-icccm4 libxcb-image0
  libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 libxcb-util1 libxcb-xkb1
)
[ "${1:-}" != dev ] || packages+=(xvfb xauth xdotool)
# pye57 has no wheel for ARM Linux, so the tests build it there.
[ "${1:-}-$(uname -m)" != dev-aarch64 ] || packages+=(build-essential python3-dev libxerces-c-dev)
python3 -c 'import ensurepip' 2>/dev/null || packages+=(python3-venv)

# A dry run also resolves the packages that were renamed, such as libglib2.0-0t64.
plan=$(apt-get install --simulate --no-upgrade --no-install-recommends "${packages[@]}" 2>&1) ||
  plan="Inst"
if grep -q '^Inst' <<<"$plan"; then
  echo "Installing the system libraries that the window needs, with apt-get."
  as_root=(env DEBIAN_FRONTEND=noninteractive)
  [ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-upgrade --no-install-recommends "${packages[@]}"
fi
