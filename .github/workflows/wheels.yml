# Builds wheels for Linux and macOS, tries each on its own platform, and keeps them as artifacts.
# It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        processor: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/wheel python ${{ matrix.processor }} . dist
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.processor }}-${{ matrix.python }}
          path: dist/*.whl

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    env:
      MACOSX_DEPLOYMENT_TARGET: "11.0"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - uses: actions/upload-artifact@v4
        with:
          name: macos-arm64-${{ matrix.python }}
          path: dist/*.whl

  # There is no checkout here, so only the wheel's own files can be imported.
  try:
    needs: [linux, macos]
    if: ${{ !cancelled() }}
    runs-on: ${{ matrix.platform.runner }}
    timeout-minutes: 15
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        platform:
          - { wheel: linux-x86_64, runner: ubuntu-24.04 }
          - { wheel: linux-aarch64, runner: ubuntu-24.04-arm }
          - { wheel: macos-arm64, runner: macos-15 }
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: ${{ matrix.platform.wheel }}-${{ matrix.python }}
      - name: Train on the CPU kernels
        run: |
          python -m pip install "$(echo ./*.whl)[demo]"
          python -m jaxrnn.demo --steps 3 --penalty >demo.txt
          grep -x 'implementation: cpu' demo.txt
          grep '^held-out loss: [0-9]' demo.txt
