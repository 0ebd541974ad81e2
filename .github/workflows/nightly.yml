name: Torch nightly

# The compiled path uses private Dynamo names, which any torch release may change.
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install --pre torch --index-url https://download.pytorch.org/whl/nightly/cpu
      - run: pip install --editable ".[test]"
      - run: python -m pytest -n 2 --dist loadfile
