import re
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]


def blocks(page, language="python"):
    found = re.findall(rf"^ *```(?:{language})\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return list(map(dedent, found))


def run_block(page, number, **names):
    """Returns the names that it defined."""
    exec(blocks(page)[number], names)
    return names
