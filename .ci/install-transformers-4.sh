#!/usr/bin/env bash
# The last Transformers 4, which DeepSpeed's kernel injection was written for, and what it pins.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .tools/transformers-4/transformers ] ||
  .venv/bin/pip install -q --no-deps --no-compile --target .tools/transformers-4 \
    transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.0 \
    requests urllib3 certifi charset_normalizer
