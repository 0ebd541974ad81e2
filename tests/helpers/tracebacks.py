"""Modules that fail, decorated modules, and readers of the errors that they give."""

import traceback

from torch import nn

from torchextractx._tracebacks.decorators import localized_module
from torchextractx._tracebacks.notes import localize


class Model(nn.Module):
    def __init__(self, last):
        super().__init__()
        layers = [nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), last]
        self.towers = nn.ModuleDict({"text": nn.Sequential(*layers)})

    def forward(self, x):
        return self.towers["text"](x)


class Raising(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, *args, **kwargs):
        raise self.error

    def generate(self):
        raise self.error


def notes(error):
    """The lines that the user sees about modules."""
    lines = "".join(traceback.format_exception(error)).splitlines()
    return [line[line.index("Raised in") :] for line in lines if "Raised in" in line]


def failure(model, run, block=localize):
    try:
        with block(model):
            run()
    except Exception as error:
        return error
    raise AssertionError("nothing failed")


@localized_module
class Block(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.fc = nn.Linear(width, width)

    def forward(self, x):
        return self.fc(x).sin()


@localized_module
class Child(Block):
    def __init__(self, **kwargs):
        super().__init__(3, **kwargs)

    def forward(self, x):
        return super().forward(x) + 1


@localized_module
class OldStyle(nn.Linear):
    def __init__(self):
        super(OldStyle, self).__init__(2, 2)  # noqa: UP008

    def forward(self, x):
        return super(OldStyle, self).forward(x) * 2  # noqa: UP008
