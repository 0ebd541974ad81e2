"""The base of the modules that wrap a user's model and take the same arguments."""

from __future__ import annotations

from typing import Any, SupportsIndex, TypeVar

from torch import nn

from torchextractx._python.model_classes import class_of, subclass_for
from torchextractx._python.signature import like_forward_of, name_parameters_for_fx
from torchextractx._torch.modules import unwrapped

W = TypeVar("W", bound="ModelWrapper")


class ModelWrapper(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training

    @classmethod
    def members_for(cls, model_class: type[nn.Module]) -> dict[str, object]:
        return {"forward": name_parameters_for_fx(like_forward_of(model_class, cls.forward))}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The class is made on demand, and its name is nothing that saved models should hold.
        return blank_wrapper, (type(self).__base__, self.model), self.__dict__


def wrapper_class(base: type[W], model: nn.Module) -> type[W]:
    """A subclass of `base` whose `forward` has the signature of `model`'s."""
    return subclass_for(base, class_of(unwrapped(model)))


def blank_wrapper(base: type[W], model: nn.Module) -> W:
    """Pickled modules import this by name."""
    return object.__new__(wrapper_class(base, model))
