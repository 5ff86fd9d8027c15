"""Settings from YAML, JSON and TOML. The same settings give the same values in all three."""

import json
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ..run.errors import InputError
from ..run.values import MAX_CONFIG_BYTES, Json, strict_json

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 8 << 20
_WHOLE = r"[-+]?(0|[1-9][0-9_]*)"
_EXPONENT = r"[eE][-+]?[0-9]+"
_NUMBERS = {
    "int": rf"{_WHOLE}|0x[0-9a-fA-F]+|0o[0-7]+",
    "float": rf"({_WHOLE}\.[0-9_]*|[-+]?\.[0-9]+)({_EXPONENT})?|{_WHOLE}{_EXPONENT}"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}


class _Loader(yaml.SafeLoader):
    # By default `1e-3` is text, `010` is 8, `1:30` is 90 and a date is an object.
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":bool", ":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > MAX_CONFIG_BYTES:
            raise ValueError(f"with its aliases expanded, it is over the limit of {MAX_CONFIG_BYTES:,} bytes")
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        _unique((key, None) for key in keys if key != "<<")
        return node


for _tag, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"({_pattern})\Z"), None)


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return len(node.value) + 1
    if id(node) not in known:
        known[id(node)] = MAX_CONFIG_BYTES  # what an alias of a node inside itself counts
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def _unique(pairs: Iterable[tuple[Hashable, Any]]) -> dict[Hashable, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice. Keep one")
        found[key] = value
    return found


def _yaml(text: str) -> Any:
    pasted = re.search(r"^[ \t]*(- +)?(-|[\w.-]+: *)?\xa0|^[^#\n]*\xa0 *$", text, re.MULTILINE)
    if pasted:  # YAML would take it for a letter
        line = text.count("\n", 0, pasted.start()) + 1
        raise ValueError(f"line {line} has a no-break space, as pasted text often does. Type a plain space there")
    tabbed = re.search(r"^\t[ \t]*[^\s#]", text, re.MULTILINE)
    spaced = re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE)
    if tabbed and spaced:
        line = text.count("\n", 0, tabbed.start()) + 1
        raise ValueError(f"line {line} is indented with a tab and others with spaces. Use one kind")
    if tabbed:
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    if "\t" in text:
        text = _tabs_as_spaces(text)
    documents = [document for document in yaml.load_all(text, _Loader) if document is not None]  # it may end in ---
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents, separated by '---'. Keep one")
    return documents[0] if documents else None


def _tabs_as_spaces(text: str) -> str:
    """PyYAML takes a tab only inside quoted text or a block of text, so all others become spaces."""
    spaced = text.replace("\t", " ")
    characters = list(spaced)
    for token in yaml.scan(spaced):
        if isinstance(token, yaml.ScalarToken) and token.style:
            start = token.start_mark.index
            as_written = text[start : token.end_mark.index].rstrip()
            characters[start : start + len(as_written)] = as_written
    return "".join(characters)


def _toml(text: str) -> Any:
    try:
        settings = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:  # it does not quote the text, whose fault may be invisible
        place = re.search(r"at line (\d+)", str(error))
        if place is None:
            raise
        line = text.split("\n")[int(place[1]) - 1]
        raise ValueError(f"{error}, in {line[:80]!r}") from None
    with_dates_as_text = json.dumps(settings, default=lambda date: date.isoformat())
    return json.loads(with_dates_as_text)


PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique, strict=False),
    ".toml": _toml,
}


def read_settings(path: Path) -> Json:
    parse = PARSERS.get(path.suffix.lower())
    if parse is None:
        raise InputError(f"The name of {path} must end in one of {', '.join(PARSERS)}, which tells its format.")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES >> 20} MiB. Put data in storage.")
        text = path.read_text(json.detect_encoding(path.read_bytes()))
        if not text.strip():
            raise ValueError("it is empty.")
        settings = parse(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :].partition("\n")[0][:40]
        raise InputError(
            f"Cannot read {path}: {error}, at {found!r}. JSON allows no comments, trailing commas or single quotes."
        ) from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold names with their values, and it holds {str(settings)[:80]!r}.")
    return strict_json(settings, str(path))  # type: ignore[no-any-return]


def read_assignment(text: str, option: str) -> Json:
    """`optimizer.lr=1e-3`, as nested dicts. A word, a list, a dict or a quoted value reads as in YAML."""
    name, equals, given = (part.strip() for part in text.partition("="))
    if not equals or not all(name.split(".")):
        raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
    value: Any = given
    if re.fullmatch(r"""[-+]?\.?\w[\w.+-]*|[\[{"'].*""", given, re.DOTALL):
        try:
            value = _yaml(given)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            raise InputError(
                f"Cannot read {option} {text[:200]!r}. To mean it as text, quote the value. {error}"
            ) from None
    for key in reversed(name.split(".")):
        value = {key: value}
    return strict_json(value, option)  # type: ignore[no-any-return]
