"""Which releases of Ray this provider works with."""

import re

from .errors import InputError

OLDEST, NEWEST_TESTED = (2, 58), (2, 61)
TESTED_RANGE = "Ray {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_ray_version(version: str) -> str | None:
    """Raises for a Ray that cannot work. Returns a warning for one that is newer than the tested ones."""
    release = release_of(version)
    if release < OLDEST:
        raise InputError(
            f"The cluster runs Ray {version}, and this provider needs {TESTED_RANGE}: it builds on parts of Ray "
            "Train and Tune that older releases lack. Upgrade the cluster."
        )
    if release[0] > NEWEST_TESTED[0]:
        raise InputError(
            f"The cluster runs Ray {version}, a new major version, and this provider is tested with {TESTED_RANGE}. "
            "Upgrade airflow-provider-xtrain, or use a cluster in that range."
        )
    if release > NEWEST_TESTED:
        return (
            f"The cluster runs Ray {version}, and this provider is tested with {TESTED_RANGE}. A job fails at its "
            "start if this Ray lacks a private name that it uses."
        )
    return None
