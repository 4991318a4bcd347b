#!/usr/bin/env bash
# timm and diffusers, for the sweep of models. This torchvision's compiled ops need CUDA's torch, and
# no model of the sweep calls them.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .tools/vision/timm ] ||
  .venv/bin/pip install -q --no-deps --no-compile --target .tools/vision \
    timm==1.0.32 diffusers==0.44.0 torchvision==0.28.0 importlib_metadata zipp \
    requests urllib3 certifi charset_normalizer
