"""Checking a parameter's per-sample gradients against the gradient that autograd gave it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchextractx.backward._call import ModuleCall
from torchextractx.backward._extended import ExtendedModule
from torchextractx.backward._rerun import Rerun, precision
from torchextractx.backward._samples import Contribution, SampleGradients, add_up, widen


@dataclass
class ParameterUses:
    """What has reached one parameter, in one backward pass, through the calls of its modules."""

    members: set[ExtendedModule] = field(default_factory=set)  # the modules that have used it
    contributions: list[Contribution] = field(default_factory=list)
    # What layers with a formula handed to autograd. The total must match these almost to the bit.
    exact: list[Tensor] = field(default_factory=list)
    # The per-sample gradients of the other calls, which match the total only up to rounding.
    recomputed: list[Tensor] = field(default_factory=list)
    # What went into those. Their rounding errors scale with it, even where the results cancel.
    sources: list[Tensor] = field(default_factory=list)
    eps: float = 0.0  # of the coarsest dtype that any call worked in
    intercepted: bool = False  # see `ModuleCall.intercepted`
    failed: bool = False

    def add(
        self, call: ModuleCall, name: str, contribution: Contribution, grads: Collection[Tensor]
    ) -> None:
        """Take in what `call` made of `grads`, the gradients of its outputs."""
        self.contributions.append(contribution)
        self.intercepted |= call.intercepted
        dtypes = [grad.dtype for grad in grads]
        if isinstance(call.saved, Rerun):
            dtypes += call.saved.autocast.values()
        if call.formula is None or call.intercepted:
            self.recomputed.append(contribution.build(call.parameters[name].shape))
            self.sources += grads
        self.eps = max(self.eps, *(torch.finfo(dtype).eps for dtype in dtypes))

    def account_for(self, total: Tensor) -> bool:
        """Whether these uses make up all of `total`, the parameter's gradient."""
        if not self.recomputed and len(self.exact) == 1 and self.exact[0] is total:
            return True
        terms = [widen(x.to_dense()) for x in self.exact] + [x.sum(0) for x in self.recomputed]
        if not terms:
            return False
        error = (add_up(terms) - total.to_dense()).norm()
        scale = sum(widen(x).norm() for x in (*terms, *self.recomputed, *self.sources))
        if self.recomputed:
            eps = max(self.eps, precision(total))
            tolerance = min(256 * eps, eps**0.5)
        else:
            tolerance = len(terms) * torch.finfo(total.dtype).eps
        return not error > tolerance * scale  # overflows, as under a GradScaler, prove nothing

    def by_sample(self, shape: torch.Size, total: Tensor) -> SampleGradients:
        """`total` is the parameter's gradient, which these uses account for."""
        # Reusing it saves a sum over the samples. After half-precision kernels it is too coarse.
        precise = self.eps <= torch.finfo(torch.float32).eps
        return SampleGradients(self.contributions, shape, total if precise else None)
