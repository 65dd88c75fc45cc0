#!/usr/bin/env bash
# Serves a bundle over HTTP on 127.0.0.1, with the server that examples/install.sh installed.
set -euo pipefail
venv=$(realpath "${1:?usage: serve.sh VENV PORT BUNDLE [RIG]}") port=$2
server=$(realpath -e "$venv"/lib/python3.*/site-packages/pytriton/tritonserver)

models=$(mktemp --directory)
trap 'kill $(jobs -p) 2>/dev/null && wait || true; rm -r "$models"' EXIT
cp -r "$(dirname "$0")/lftrt" "$models"
bundle=$(realpath -e "$3")
ln -s "$bundle" "$models/lftrt/bundle"
if [ -n "${4-}" ]; then cp "$4" "$models/lftrt/rig.json"; fi

# The backend embeds the Python that is first on PATH.
PATH=$venv/bin:$PATH "$server/bin/tritonserver" --model-repository "$models" --backend-directory "$server/backends" \
    --http-address 127.0.0.1 --http-port "$port" --allow-grpc false --allow-metrics false \
    --allow-sagemaker false --allow-vertex-ai false &
wait $!
