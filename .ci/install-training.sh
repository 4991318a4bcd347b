#!/usr/bin/env bash
# libaio for NVMe offload, and git for the install from a git URL.
set -euo pipefail

apt-get install -y -qq --no-install-recommends libaio-dev git
