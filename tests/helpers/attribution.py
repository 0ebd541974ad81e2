"""Forwards that reach a context in different ways, and the keys that their terms must get."""

import torchextractx as tx


def chained(self, x):
    tx.get_context(self).add_metric("chained", self.child(x).sum())
    tx.get_context(self.child).add_metric("for_child", tx.get_context(self).get("k", 1.0))
    return x


def stored(self, x):
    ctx = tx.get_context(self)
    x = self.child(x)
    ctx.add_metric("stored", x.sum())
    self.extra_context.add_metric("attribute", x.sum())
    return x


def ambiguous(self, x):
    mine = tx.get_context(self)
    theirs = tx.get_context(self.child)
    mine.add_metric("mine", x.sum())
    theirs.add_metric("theirs", x.sum())
    return x


def only_looks(self, x):
    return x + tx.get_context(self).active


ATTRIBUTIONS = [
    (chained, ["0/chained", "0.child/for_child"]),
    (stored, ["0/stored", "0/attribute"]),
    (ambiguous, ["mine", "theirs"]),
]
