"""Print the changelog's section for a tag, which must name the version in pyproject.toml."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def notes(tag: str) -> str:
    version = re.findall(r'^version = "(.+)"$', (ROOT / "pyproject.toml").read_text(), re.M)[0]
    if tag != f"v{version}":
        sys.exit(f"The tag is {tag}, but pyproject.toml has version {version}.")
    for section in re.split(r"^## ", (ROOT / "CHANGELOG.md").read_text(), flags=re.M)[1:]:
        heading, _, body = section.partition("\n")
        if heading.strip() == version and body.strip():
            return body.strip()
    sys.exit(f"CHANGELOG.md has no notes under '## {version}'.")


if __name__ == "__main__":
    print(notes(sys.argv[1]))
