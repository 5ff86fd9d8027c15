"""Takes over the calls with which user code starts a training: a trainer's `fit()`, and `tune.run`.

`Tuner.fit()` calls `tune.run`. Neither library is imported here, as that takes seconds.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

from ..common.after_import import after_import


def rays_own(function: Callable[..., Any]) -> Any:
    """The function that `replacing` has replaced, or the function itself."""
    return inspect.unwrap(function, stop=lambda wrapper: not hasattr(wrapper, "_replaces_rays"))


@contextmanager
def replacing(path: str, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replace the function `name` of the `module:` or `module:Class` at `path`, once the module is imported."""
    with ExitStack() as stack:

        def replace() -> None:
            owner = pkgutil.resolve_name(path)
            stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            setattr(owner, name, _in_place_of(getattr(owner, name), replacement))

        stack.enter_context(after_import(path.partition(":")[0], replace))
        yield


def _in_place_of(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    call._replaces_rays = True  # type: ignore[attr-defined]
    return call


def replacing_trainer_fit(fit: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return replacing("ray.train.v2.api.data_parallel_trainer:DataParallelTrainer", "fit", fit)


@contextmanager
def replacing_tune_run(run: Callable[..., Any]) -> Iterator[None]:
    """Three modules have the function. It is replaced only once all have imported it, so that each gets Ray's back."""
    with ExitStack() as stack:

        def replace() -> None:
            for module in ("ray.tune", "ray.tune.tune", "ray.tune.impl.tuner_internal"):
                stack.enter_context(replacing(f"{module}:", "run", run))

        stack.enter_context(after_import("ray.tune", replace))
        yield
