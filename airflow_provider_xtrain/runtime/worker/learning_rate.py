"""Warns when training goes on at a checkpoint's learning rate, and not at the one that the task gives."""

import math
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ...run.values import flatten
from ..common.after_import import after_import
from ..coordinator.progress import Progress
from .context import AttemptContext
from .session import WorkerSession

_NAME = r"(?:lr|learning[-_]rate)"
_OPTIMIZERS = "torch.optim.optimizer"


@contextmanager
def checking_learning_rate(session: WorkerSession) -> Iterator[None]:
    """On a warm start or after a change, it looks at the first step of a torch optimizer. `Loop` does its own check."""
    context = session.context
    may_differ = session.is_warm or (session.started_from and context.has_changed)
    given = _given_rates(context) if may_differ and session.rank_info.rank == 0 else []
    is_checked = False

    def check(optimizer: Any, *_: Any) -> None:
        nonlocal is_checked
        if is_checked or session.has_loop:
            return
        is_checked, groups = True, optimizer.param_groups
        used = [float(group[key]) for group in groups for key in ("initial_lr", "max_lr", "lr") if group.get(key)]
        if used and not any(math.isclose(one, other, rel_tol=1e-6) for one in given for other in used):
            context.coordinator.call(
                Progress.warn,
                f"the task gives the learning rate {given[0]:g}, but the optimizer steps with {used[0]:g}. Loading an "
                "optimizer's or a scheduler's state restores the saved rate. To use the new one, set it after loading.",
            )

    with ExitStack() as stack:

        def install() -> None:
            stack.callback(sys.modules[_OPTIMIZERS].register_optimizer_step_pre_hook(check).remove)

        if given:
            stack.enter_context(after_import(_OPTIMIZERS, install))
        yield


def _given_rates(context: AttemptContext) -> list[float]:
    values = [value for key, value in flatten(context.config).items() if re.fullmatch(f"(.*/)?{_NAME}", key)]
    rates = []
    for value in [*values, *re.findall(rf"--{_NAME}[= ](\S+)", " ".join(context.spec.args))]:
        with suppress(TypeError, ValueError):
            rates.append(float(value))
    return rates
