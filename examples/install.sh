#!/usr/bin/env bash
# Installs what the GStreamer and Triton Inference Server examples need, on Debian or Ubuntu: examples/install.sh VENV
# The environment uses the system's Python, for which the distribution's PyGObject and libpython are built.
set -euo pipefail
packages=(python3-gi python3-venv libpython3-dev gir1.2-gstreamer-1.0 gstreamer1.0-plugins-{base,good})
if ! dpkg --status "${packages[@]}" &>/dev/null; then
    sudo=$([ "$EUID" = 0 ] || echo sudo)
    $sudo apt-get update --quiet=2
    $sudo apt-get install --yes --quiet=2 --no-install-recommends "${packages[@]}"
fi
/usr/bin/python3 -m venv --system-site-packages "$1"
# The server's Python backend is built for NumPy 1. The examples need only the server's binaries from nvidia-pytriton.
"$1/bin/pip" install --quiet --no-compile 'numpy<2' msgspec onnxruntime
"$1/bin/pip" install --quiet --no-compile --no-deps nvidia-pytriton
version=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_python_version())')
site_packages=$1/lib/python$version/site-packages
server=$site_packages/pytriton/tritonserver
ln -srf "$server/python_backend_stubs/$version/triton_python_backend_stub" "$server/backends/python"
realpath "$(dirname "$0")/.." >"$site_packages/lftrt.pth"
