"""Reads Airflow's `[operators] default_deferrable`, and tells a chosen value from Airflow's own default of false."""

import os
from configparser import ConfigParser

from airflow.providers.common.compat.sdk import conf

_VARIABLE = "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE"
_ONLY_IN_GENERATED_FILES = {"default_cpus", "default_ram", "default_disk"}
"""Options that are rarely set by hand. An `[operators]` section that has all three counts as generated."""


def default_deferrable(if_unset: bool) -> bool:
    """Returns the configured value, or `if_unset` if nobody has chosen one."""
    if conf.getboolean("operators", "default_deferrable", fallback=False):
        return True
    if _VARIABLE in os.environ or _is_chosen_in_file():
        return False
    return if_unset


def _is_chosen_in_file() -> bool:
    """The airflow.cfg that Airflow generates repeats every default, so a false in it is not a choice."""
    # Airflow's own methods answer with the defaults too. Those of the base class see only the file.
    if not ConfigParser.has_section(conf, "operators"):
        return False
    options = set(ConfigParser.options(conf, "operators"))
    return "default_deferrable" in options and not options >= _ONLY_IN_GENERATED_FILES
