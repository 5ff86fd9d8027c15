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

_TRAINER_MODULE = "ray.train.v2.api.data_parallel_trainer"
_MODULES_WITH_RUN = ("ray.tune", "ray.tune.tune", "ray.tune.impl.tuner_internal")


def rays_own(function: Callable[..., Any]) -> Any:
    """The function that `replacing` has replaced, or the function itself."""
    return inspect.unwrap(function, stop=lambda wrapper: not hasattr(wrapper, "_replaces_rays"))


@contextmanager
def replacing(module: str, owners: tuple[str, ...], name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Once `module` is imported, replace the function `name` of each owner, which is the path of a module or class."""
    with ExitStack() as stack:

        def replace() -> None:
            for path in owners:
                owner = pkgutil.resolve_name(path)
                stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
                setattr(owner, name, _in_place_of(getattr(owner, name), replacement))

        stack.enter_context(after_import(module, replace))
        yield


def _in_place_of(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    call._replaces_rays = True  # type: ignore[attr-defined]
    return call


def replacing_trainer_fit(fit: Callable[[Any], Any]) -> AbstractContextManager[None]:
    return replacing(_TRAINER_MODULE, (f"{_TRAINER_MODULE}:DataParallelTrainer",), "fit", fit)


def replacing_tune_run(run: Callable[..., Any]) -> AbstractContextManager[None]:
    return replacing("ray.tune", tuple(f"{module}:" for module in _MODULES_WITH_RUN), "run", run)
