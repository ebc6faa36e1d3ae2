"""Where stacks end. Apart from `sites`, so that a script can start before torch is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def outermost(function: Callable[..., T], *args: Any) -> T:
    """Call `function`. Stacks end here, so whoever called gradcli is never blamed."""
    return function(*args)


def as_if_from(stack: Any, function: Callable[..., T], args: Any, kwargs: Any) -> T:
    """Call `function`. Stacks go on with `stack` here, the place that it was first called from."""
    return function(*args, **kwargs)
