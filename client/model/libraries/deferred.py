"""Puts off imports that the libraries make for features which most backbones do not use.

torchvision and open_clip import PyTorch's compiler for one function each, and open_clip imports
timm and transformers for towers of theirs. That takes as long as all else in classifying an image.

The libraries are left with proxies in place of a few classes, and without some submodules as
attributes. Other code could trip over that, so it is done only where no code but ours runs.
"""

import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from inspect import isfunction
from types import ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo

from fedprompt.common import own_process
from fedprompt.common.methods import registry

# Of each module, the one function or class that is imported from it and not used right away.
BY_TORCHVISION = {"torch._dynamo.utils": "is_compile_supported"}
BY_OPEN_CLIP = BY_TORCHVISION | {
    "open_clip.hf_model": "HFTextEncoder",
    "open_clip.timm_model": "TimmModel",
    "timm.layers": "DropPath",
}
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def deferring(names: Mapping[str, str]) -> Iterator[None]:
    """Inside, `from MODULE import NAME` gives a proxy that imports the module at its first use."""
    if not own_process.is_claimed() or registry.has_added_methods():
        yield
        return
    with _ONE_AT_A_TIME, _placeholders(names), _without_compiler():
        yield


@contextmanager
def _placeholders(names: Mapping[str, str]) -> Iterator[None]:
    modules = [_Placeholder(*each) for each in names.items() if each[0] not in sys.modules]
    sys.modules.update({module.__name__: module for module in modules})
    try:
        yield
    finally:
        for module in modules:
            module.withdraw()


@contextmanager
def _without_compiler() -> Iterator[None]:
    """`@torch.compiler.disable` imports the compiler. PyTorch's own form waits for a call."""
    disable = torch.compiler.disable

    def disable_later(*args: Any, **kwargs: Any) -> Any:
        is_bare_decorator = len(args) == 1 and isfunction(args[0]) and not kwargs
        return (_disable_dynamo if is_bare_decorator else disable)(*args, **kwargs)

    torch.compiler.disable = disable_later
    try:
        yield
    finally:
        torch.compiler.disable = disable


class _Placeholder(ModuleType):
    """Any other name imports the module at once, so a library's next release can only be slower."""

    def __init__(self, module: str, name: str) -> None:
        super().__init__(module)
        setattr(self, name, _Proxy(self, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.resolve(name)

    def resolve(self, name: str) -> Any:
        self.withdraw()
        return getattr(import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


class _Proxy:
    def __init__(self, module: _Placeholder, name: str) -> None:
        self._module, self._name = module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.resolve(self._name)(*args, **kwargs)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._module.resolve(self._name))
