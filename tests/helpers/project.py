"""Where the repository is, and the code in its pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_in(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
