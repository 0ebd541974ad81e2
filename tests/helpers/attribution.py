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


def context_of(module):
    return tx.get_context(module)


def through_a_helper(self, x):
    mine, theirs = tx.get_context(self).active, context_of(self.child)
    own = tx.get_context(self)
    context_of(self.child).add_metric("chained", x.sum())
    theirs.add_metric("kept", x.sum())
    (own if not mine else theirs).add_metric("either", x.sum())
    own.add_metric("own", x.sum())
    return x


def fused(self, x):
    """From Python 3.13 on, one instruction stores or loads two variables of a line."""
    y = x + 1; ctx = tx.get_context(self); ctx.add_metric("stored", y.sum())  # fmt: skip  # noqa: E702
    return max(1, self.extra_context.add_metric("attribute", x.sum()) or 0) * x


def only_looks(self, x):
    return x + tx.get_context(self).active


ATTRIBUTIONS = [
    (through_a_helper, ["0/chained", "0/kept", "0/either", "0/own"]),
    (fused, ["0/stored", "0/attribute"]),
    (chained, ["0/chained", "0.child/for_child"]),
    (stored, ["0/stored", "0/attribute"]),
    (ambiguous, ["0/mine", "0/theirs"]),
]
