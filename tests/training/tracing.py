"""Lets a test see what training code did, and hold it at a chosen point."""

import json
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

_STAT = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
BORN = time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - int(_STAT[19]) / os.sysconf("SC_CLK_TCK"))
"""When this process began."""


def note(config, kind, **fields):
    event = {"kind": kind, "pid": os.getpid(), "attempt": int(os.environ.get("XTRAIN_ATTEMPT", 0)), **fields}
    with open(Path(config["trace"], "trace.jsonl"), "a") as file:
        file.write(json.dumps({"time": time.time(), "born": BORN, **event}) + "\n")


def once(config, name):
    """True the first time that any process asks."""
    try:
        Path(config["trace"], f"once-{name}").mkdir()
    except FileExistsError:
        return False
    return True


def is_told(config, name):
    """True once for each time that the test has made this file."""
    try:
        Path(config["trace"], name).unlink()
    except FileNotFoundError:
        return False
    return True


def wait_at(config, gate, **fields):
    opened = Path(config["trace"], f"open-{gate}")
    if not opened.exists():
        note(config, "waiting", gate=gate, **fields)
    while not opened.exists():
        time.sleep(0.05)


@contextmanager
def folder_with(**files):
    with tempfile.TemporaryDirectory() as folder:
        for name, value in files.items():
            Path(folder, name).write_text(json.dumps(value))
        yield folder


def read(checkpoint, name):
    with checkpoint.as_directory() as folder:
        return json.loads(Path(folder, name).read_text())
