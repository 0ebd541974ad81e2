name: Release

# Publishing needs a Trusted Publisher on PyPI for this workflow and the environment `pypi`, and so
# ownership of the project name there.
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check the tag and take its notes
        run: python .github/release_notes.py "$GITHUB_REF_NAME" > notes.md
      - run: pip install build && python -m build
      - uses: actions/upload-artifact@v7
        with:
          name: release
          path: |
            dist/
            notes.md

  test:
    needs: build
    uses: ./.github/workflows/test.yml

  publish:
    needs: test
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: release
      - uses: pypa/gh-action-pypi-publish@release/v1
      - run: gh release create "$GITHUB_REF_NAME" dist/* --notes-file notes.md
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
