name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}-${{ github.event_name }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        # A change gets the quick tier. The schedule, or a run by hand, gets the other two.
        script: >-
          ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name)
          && '[".ci/run"]' || '[".ci/scheduled", "scripts/test-newest.sh"]') }}
    timeout-minutes: ${{ matrix.script == '.ci/run' && 30 || 240 }}
    container:
      image: debian:12
      # The cluster tests make network namespaces and start Slurm; ranks talk through /dev/shm.
      options: --privileged --init --shm-size=2g
    steps:
      - name: Install what .ci/run takes for granted
        env:
          DEBIAN_FRONTEND: noninteractive
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends \
            build-essential ca-certificates git procps python3 python3-dev python3-venv
          # The checkout belongs to the runner's user, and the job runs as root.
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          generate-run-shell: false
      - run: ${{ matrix.script }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: durations-${{ strategy.job-index }}
          path: build/durations*.xml
          if-no-files-found: ignore
