name: CUDA parity

# Needs a self-hosted runner labelled `gpu`. Set the repository variable GPU_RUNNER to "true" to
# run it on each push. Pull requests never reach that machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  parity:
    if: vars.GPU_RUNNER == 'true' || github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m venv .venv && .venv/bin/pip install torch==2.13.0 --editable ".[test]"
      - run: .venv/bin/python -m pytest -n auto --device cuda
      - run: .venv/bin/python benchmarks/run.py steps memory --device cuda
