"""Calls a function before each step of any torch optimizer, without importing torch for code that does not."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ..common.after_import import after_import


@contextmanager
def before_each_optimizer_step(hook: Callable[..., None]) -> Iterator[None]:
    """`hook` gets the optimizer, and the arguments of its `step`."""
    with ExitStack() as stack:
        registered = stack.enter_context(ExitStack())

        def register() -> None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            function = hook
            if "torch._dynamo" in sys.modules:  # else torch.compile would trace the hook along with the step
                function = sys.modules["torch"].compiler.disable(hook)
            registered.close()
            registered.callback(register_optimizer_step_pre_hook(function).remove)

        stack.enter_context(after_import("torch", register))
        stack.enter_context(after_import("torch._dynamo", register))
        yield
