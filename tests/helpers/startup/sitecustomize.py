"""Marks this package's warnings on stderr, in each Python that has this folder on its path.

They are plain `UserWarning`s that point at the user's line, so no filter could pick them out.
"""

import sys
import warnings

_show = warnings.showwarning


def show(*args, **kwargs):
    frame = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "torchextractx._python.warn":
        frame = frame.f_back
    if frame is not None:
        print("torchextractx warned:", file=sys.stderr)
    _show(*args, **kwargs)


warnings.showwarning = show
