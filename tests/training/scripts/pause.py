"""Lets a test kill a script in the middle of a save."""

import os
import time
from pathlib import Path


def pause_once(step):
    """Rank 0 writes its process id to the file PAUSE_FILE and waits, the first time that it saves step PAUSE_AT."""
    file = Path(os.environ["PAUSE_FILE"])
    if step == int(os.environ["PAUSE_AT"]) and os.environ["RANK"] == "0" and not file.exists():
        file.write_text(f"{os.getpid()}\n")
        time.sleep(600)
