#!/usr/bin/env bash
# Installs the newest torch that the pip of .venv may take. Arguments go to `pip install`.
# That is the CPU build where PyTorch's own index answers, and the CUDA build elsewhere.
set -euo pipefail
cd "$(dirname "$0")/.."

pinned=$(sed -n 's/^TORCH_VERSION=//p' scripts/install.sh)
install=(.venv/bin/pip install --quiet --no-compile "$@")
# Without the bound, a local wheel of the pinned release would do when the index does not answer.
"${install[@]}" --retries 0 --index-url https://download.pytorch.org/whl/cpu "torch>$pinned" \
  2>/dev/null || "${install[@]}" torch
