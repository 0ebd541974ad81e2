name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

env:
  CPU_WHEELS: https://download.pytorch.org/whl/cpu

jobs:
  make:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test-device, test-backward-thread, test-gpu-kernels, test-stacks]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: PIP_EXTRA_INDEX_URL="$CPU_WHEELS" make ${{ matrix.target }}

  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.0.1", extras: test, numpy: "numpy<2" }
          - { python: "3.10", torch: "torch==2.11.0", extras: dev, numpy: numpy }
          - { python: "3.11", torch: "torch==2.13.0", extras: dev, numpy: numpy }
          - { python: "3.14", torch: torch, extras: dev, numpy: numpy }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install "${{ matrix.torch }}" --index-url "$CPU_WHEELS"
      - run: pip install "${{ matrix.torch }}" "${{ matrix.numpy }}" --editable ".[${{ matrix.extras }}]"
      - run: python -m pytest -n 2 --dist loadfile

  oldest-trainers:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install torch==2.13.0 --index-url "$CPU_WHEELS"
      - run: pip install transformers==4.57.1 accelerate==1.10.0 lightning==2.6.0 tensorboard --editable ".[test]"
      - run: python -m pytest -n 2 --dist loadfile tests/integrations
