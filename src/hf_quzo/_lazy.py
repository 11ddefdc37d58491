"""Lets a package import each of its public names when it is first used."""

import importlib
from collections.abc import Callable
from typing import Any


def lazy_getattr(package: str, homes: dict[str, tuple[str, ...]]) -> Callable[[str], Any]:
    """A `__getattr__` for the package. `homes` lists the names that each of its modules holds."""

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names:
                return getattr(importlib.import_module(f"{package}.{home}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
