"""The shortest silence that counts as a hang. The periods with which ranks are watched follow from it."""

import os


def hang_floor() -> float:
    return float(os.environ.get("XTRAIN_HANG_FLOOR", 600))


def work_period() -> float:
    """Seconds over which a rank that makes no progress is judged to be working or idle."""
    return max(hang_floor() / 10, 2)


def straggler_period() -> float:
    """Seconds over which the ranks' waiting is compared. A straggler is the slowest in several of these."""
    return max(hang_floor() / 30, 2)
