#!/usr/bin/env bash
# The newest torch, beside the pinned one.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .tools/torch-newest/torch ] || scripts/install-newest-torch.sh --target .tools/torch-newest
