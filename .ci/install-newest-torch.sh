#!/usr/bin/env bash
# The newest torch that pip may install. Without PyTorch's own index, that is its CUDA build.
set -euo pipefail
cd "$(dirname "$0")/.."
target=.tools/torch-newest

[ ! -d "$target/torch" ] || exit 0
install=(.venv/bin/pip install -q --no-compile --target "$target" torch)
"${install[@]}" --retries 0 --index-url https://download.pytorch.org/whl/cpu 2>/dev/null ||
  "${install[@]}"
