name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    name: ${{ matrix.steps }}
    runs-on: ubuntu-24.04
    # Its compiler and clang tools are the versions that the warnings are set for.
    container:
      image: debian:12
      options: --init --shm-size=4g --cap-add=SYS_PTRACE --security-opt=seccomp=unconfined
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        steps: [format tests types docs, sanitizers threads, tidy, no-unity]
    env:
      CCACHE_DIR: /ccache
      CCACHE_MAXSIZE: 1G
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends ca-certificates ccache git python3 zstd
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/cache@v4
        with:
          path: /ccache
          key: ccache-${{ strategy.job-index }}-${{ github.sha }}
          restore-keys: ccache-${{ strategy.job-index }}-
      - run: .ci/run ${{ matrix.steps }}

  wheel:
    runs-on: ubuntu-24.04
    # The wheel needs a glibc as new as this system's. The Python images are built on Debian 12.
    container: python:${{ matrix.python }}-slim-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
      - run: launch/wheel.sh
      - name: Check the installed wheel
        run: |
          python3 -m venv /tmp/fresh
          /tmp/fresh/bin/pip install wheelhouse/*.whl
          /tmp/fresh/bin/python tests/wheel/check.py contents threads without_mpi without_cuda
          /tmp/fresh/bin/pip install mpich
          /tmp/fresh/bin/python tests/wheel/check.py mpi
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: wheelhouse/*.whl
          if-no-files-found: error
