#!/usr/bin/env bash
# Installs ds_xpu from this checkout into .venv, with the torch build that suits the machine.
#
#   scripts/install.sh [EXTRAS]     EXTRAS are ds_xpu's, with commas: transformers,lightning
#
# TORCH_BUILD=xpu or cpu overrides the choice of torch. PYTHON names the interpreter for a new .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

TORCH_VERSION=2.13.0
python=.venv/bin/python

fail() {
  echo "install.sh: $*" >&2
  exit 1
}

make_venv() {
  local base=${PYTHON:-python3}
  "$base" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "$base is not Python 3.10 or later. Name one in PYTHON."
  "$base" -m venv .venv || fail "$base cannot make a venv. On Debian, install python3-venv."
}

suitable_build() {
  "$python" -c '
from ds_xpu.hardware.pci import intel_gpus
print("xpu" if any(gpu.suits_torch for gpu in intel_gpus()) else "cpu")'
}

installed_build() {
  "$python" -c '
from importlib.metadata import distributions
for torch in distributions(name="torch"):
    print(torch.version.partition("+")[2])
    break'
}

# A plain `pip install torch` would download gigabytes of CUDA.
install_torch() {
  local wanted="torch==$TORCH_VERSION+$1" index="https://download.pytorch.org/whl/$1"
  echo "Installing $wanted"
  if ! "$python" -m pip install --quiet "$wanted" 2>/dev/null; then
    echo "pip's own indexes did not supply it: trying $index"
    "$python" -m pip install --quiet --index-url "$index" "$wanted"
  fi
}

[ $# -le 1 ] || fail "give the extras as one argument, such as transformers,lightning"
[[ ${TORCH_BUILD:-} =~ ^(xpu|cpu|)$ ]] || fail "TORCH_BUILD must be xpu or cpu, not '$TORCH_BUILD'"
[ -n "${CXX:-}" ] || command -v g++ >/dev/null ||
  fail "g++ is not on PATH. Install it (on Debian: apt install g++)."
"$python" -m pip --version >/dev/null 2>&1 || make_venv

# An XPU build is never replaced unasked: a cluster's login node has no GPU, but shares .venv.
installed=$(installed_build)
build=${TORCH_BUILD:-}
[ -n "$build" ] || [ "$installed" != xpu ] || build=xpu
[ -n "$build" ] || build=$(suitable_build)
[ "$installed" = "$build" ] || install_torch "$build"

# torch's XPU build brings the SYCL runtime, at a version that it pins.
extras=${1:-}
[ "$build" = xpu ] || extras=host${extras:+,$extras}
echo "Installing ds_xpu${extras:+[$extras]} into $PWD/.venv"
"$python" -m pip install --quiet --editable ".${extras:+[$extras]}"
