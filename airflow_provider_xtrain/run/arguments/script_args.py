"""A script's command line: the placeholders in it, and its options by name."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from ..values import Json

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_OPTION = re.compile(r"--?(?P<name>[A-Za-z][\w.-]*)")
_OPTION_WITH_VALUE = re.compile(r"[-+]{0,2}(?P<name>[A-Za-z][\w./-]*)=(?P<value>.*)", re.DOTALL)


def placeholders(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in _PLACEHOLDER.findall(word)}


def fill_in(words: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """Replace each `{name}` that `values` has. Other braces stay, as an argument may be JSON."""

    def text_for(placeholder: re.Match[str]) -> str:
        value = values.get(placeholder[1], placeholder[0])
        return json.dumps(value) if isinstance(value, (list, dict)) else str(value)

    return [_PLACEHOLDER.sub(text_for, word) for word in words]


def options_by_name(args: Sequence[str]) -> Json:
    """`--lr 0.1`, `--lr=0.1` and Hydra's `lr=0.1` all become `args.lr`. The remaining words are under `args`."""
    options: dict[str, list[str]] = {"args": []}
    takes_next_word = None
    for word in args:
        with_value = _OPTION_WITH_VALUE.fullmatch(word)
        option = _OPTION.fullmatch(word)
        if option:
            takes_next_word = options.setdefault(f"args.{option['name']}", [])
        elif takes_next_word is not None and not word.startswith("--"):
            takes_next_word.append(word)
            takes_next_word = None
        elif with_value:
            options.setdefault(f"args.{with_value['name']}", []).append(with_value["value"])
            takes_next_word = None
        else:
            options["args"].append(word)
    return {name: shlex.join(words) for name, words in options.items()}
