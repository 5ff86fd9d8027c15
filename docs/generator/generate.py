"""Fills the generated parts of the manual. `make docs` runs it, and a test checks that the pages are current.

A part stands between `<!-- generated: NAME -->` and `<!-- end -->`. The rest of a page is written by hand.
"""

import argparse
import inspect
import json
import re
from collections import Counter
from pathlib import Path

import yaml

from airflow_provider_xtrain import XTrainCheckpointSensor, XTrainRunSensor, cli
from airflow_provider_xtrain.provider import get_provider_info
from airflow_provider_xtrain.run.arguments.parsing import with_defaults

DOCS = Path(__file__).parents[1]
DESCRIPTIONS = yaml.safe_load((DOCS / "generator/arguments.yaml").read_text())
PAGES = [DOCS / "reference.md", DOCS / "commands.md"]


def operator_tables():
    defaults = with_defaults({"num_samples": 1})  # with one of a sweep's arguments, it has those of both operators
    return argument_tables(DESCRIPTIONS["operators"], defaults | {"multiple_outputs": True})


def sensor_tables():
    defaults = {}
    for sensor in (XTrainRunSensor, XTrainCheckpointSensor):
        for name, parameter in inspect.signature(sensor.__init__).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                defaults[name] = parameter.default
    return argument_tables(DESCRIPTIONS["sensors"], defaults)


def argument_tables(groups, defaults):
    """Returns a table for each group. Every declared argument must be in exactly one of them."""
    described = Counter(name for group in groups.values() for name in group)
    missing = Counter(defaults.keys()) - described
    surplus = described - Counter(defaults.keys())
    if missing or surplus:
        raise ValueError(f"Correct docs/generator/arguments.yaml: add {list(missing)}, and remove {list(surplus)}.")
    tables = []
    for title, group in groups.items():
        rows = [f"| {with_default(name, defaults[name])} | {meaning} |" for name, meaning in group.items()]
        tables.append("\n".join([f"### {title}", "", "| Argument | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(tables)


def with_default(name, default):
    if default in (None, [], {}):
        return f"`{name}`"
    if isinstance(default, str):
        return f"`{name}={json.dumps(default)}`"
    return f"`{name}={default}`"


def configuration_list():
    lines = []
    for name, option in get_provider_info()["config"]["xtrain"]["options"].items():
        default = f" The default is {option['default']}." if option["default"] else ""
        lines.append(f"- `{name}`: {option['description']}{default}")
    return "\n".join(lines)


def command_sections():
    """Returns a section for each command. An option that several commands share is explained once, at the end."""
    parsers = {name: command_parser(name) for name in cli.COMMANDS}
    options = {name: options_of(parser) for name, parser in parsers.items()}
    counts = Counter(option for own in options.values() for option in own)
    sections = []
    for name, parser in parsers.items():
        sections += [f"## {name}", f"`{usage_of(name, parser)}`", description_of(parser)]
        sections.append(option_list(option for option in options[name] if counts[option] == 1))
        shared = [f"`{spelling.split()[0]}`" for spelling, meaning in options[name] if counts[spelling, meaning] > 1]
        if shared:
            sections.append(f"Shared options: {', '.join(shared)}.")
    sections += ["## Shared options", option_list(option for option, count in counts.items() if count > 1)]
    return "\n\n".join(filter(None, sections))


def command_parser(name):
    (commands,) = [action for action in cli._parser(name)._actions if isinstance(action, argparse._SubParsersAction)]
    return commands.choices[name]


def usage_of(name, parser):
    words = ["xtrain", name]
    for action in parser._actions:
        if not action.option_strings:
            words.append(f"[{action.metavar}]" if action.nargs == "?" else action.metavar)
    return " ".join(words)


def description_of(parser):
    """Returns the help's description without its examples, as cli.md has those."""
    return re.split(r"\nexamples?:\n", parser.description)[0].strip()


def options_of(parser):
    """Returns the spelling and the help of each option."""
    options = []
    for action in parser._actions:
        if action.option_strings and action.dest != "help":
            spelling = ", ".join(action.option_strings)
            if action.nargs != 0:
                spelling += f" {action.metavar or action.dest.upper()}"
            options.append((spelling, action.help))
    return options


def option_list(options):
    return "\n".join(f"- `{spelling}`: {meaning}" for spelling, meaning in options)


def as_markdown(help_text):
    """Puts options and variables in backticks. GitHub would take the text between two `$` for a formula."""
    pieces = help_text.split("`")
    pieces[::2] = [re.sub(r"(--[a-z][a-z-]*|\$\w+|AWS_\*)", r"`\1`", piece) for piece in pieces[::2]]
    return "`".join(pieces)


PARTS = {
    "operators": operator_tables,
    "sensors": sensor_tables,
    "configuration": configuration_list,
    "commands": lambda: as_markdown(command_sections()),
}


def current_text(page):
    """Returns the page as it should be."""

    def filled(match):
        return f"<!-- generated: {match[1]} -->\n\n{PARTS[match[1]]()}\n\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", filled, page.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current_text(page))
