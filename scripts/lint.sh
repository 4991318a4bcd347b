#!/usr/bin/env bash
# The checks that CI runs before the tests. Needs `scripts/install.sh dev`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
git ls-files -z '*.c' '*.h' '*.cpp' '*.hpp' | xargs -0 clang-format --dry-run --Werror
mypy
# Apart, since these folders reuse module names.
mypy examples/*.py
mypy examples/frameworks/*.py
mypy examples/recipes/*.py
