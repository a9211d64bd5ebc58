# Runs each stage of .ci/run on a machine of its own.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, docs, notebooks, test, slow, kernels, stand-in-gpu, sanitize, bazel, installs, arm]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install QEMU
        if: matrix.stage == 'installs' || matrix.stage == 'arm'
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends qemu-user
      - run: .ci/run ${{ matrix.stage }}
