#!/usr/bin/env bash
# LLaMA-Factory, with the older libraries that it pins and without its web interface.
set -euo pipefail
cd "$(dirname "$0")/.."
target=.tools/llamafactory

[ ! -d "$target/llamafactory" ] || exit 0
.venv/bin/pip install -q --no-deps --no-compile --target "$target" \
  llamafactory==0.9.5 transformers==5.6.0 accelerate==1.11.0 peft==0.18.1 trl==0.24.0 \
  datasets==4.0.0 tokenizers==0.22.2 'huggingface_hub<2' 'fsspec<=2025.3.0' 'dill<0.3.9' \
  'multiprocess<0.70.17' omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 requests urllib3 certifi \
  charset_normalizer httpx httpcore h11 'kernels<0.13' torchaudio
# It imports torchaudio, whose libraries need CUDA's torch. Text needs none of them.
rm "$target"/torchaudio/lib/*.so
