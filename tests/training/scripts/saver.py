"""Saves in each of the ways that scripts do. Every file of step N holds N once it is whole."""

import argparse
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--trace", type=Path, required=True, help="a folder that all ranks share")
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--writers", default="all", choices=["all", "first"])
parser.add_argument("--save", default="folder", choices=["folder", "rename", "marker", "file", "replace", "in-place"])
parser.add_argument("--delete", choices=["after", "before", "each-file", "rm"])
parser.add_argument("--end", default="kill", choices=["kill", "raise", "sigterm", "clear-away"])
parser.add_argument("--end-at", type=int, help="the step in whose save rank 0 ends, the first time")
parser.add_argument("--resume", type=Path)
parser.add_argument("--print", help="a variable to print, forwards and backwards")
options = parser.parse_args()
if options.print:
    print("forwards:", os.environ[options.print], "backwards:", os.environ[options.print][::-1])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
writes = rank == 0 or options.writers == "all"
waits = 0


def barrier():
    global waits
    waits += 1
    folder = options.trace / f"barrier-{os.environ['MASTER_PORT']}-{waits}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / str(rank)).touch()
    while len(os.listdir(folder)) < size:
        if (options.trace / f"ended-{os.environ['MASTER_PORT']}").exists():
            time.sleep(1)  # other ranks notice only later, as they do when a connection breaks
            raise ConnectionError("the peer is gone")
        time.sleep(0.005)


def write(file, step):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("half")
    if rank == 0 and step == options.end_at and not (options.trace / "ended").exists():
        (options.trace / "ended").touch()
        end(file)
    file.write_text(str(step))


def wait_for_commit(step):
    journal, give_up = Path(os.environ["XTRAIN_RUN_URI"], "journal"), time.time() + 30
    while time.time() < give_up:
        if any(re.search(rf'"step": ?{step}\b', entry.read_text()) for entry in journal.glob("[0-9]*.json")):
            return
        time.sleep(0.05)


def end(file):
    if options.end == "sigterm":  # what is not yet committed when a signal comes may have been cut short by it
        wait_for_commit(options.end_at - 1)
    (options.trace / f"ended-{os.environ['MASTER_PORT']}").touch()
    if options.end == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if options.end == "sigterm":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(10)
    try:
        raise OSError("no space left")
    except OSError:
        if options.end == "clear-away":
            shutil.rmtree(file.parent)
            Path("out/step-99").mkdir()
            Path("out/step-99/rank-0").write_text("half")
        raise


def delete(step):
    folder = Path(f"out/step-{step}")
    if os.environ["LOCAL_RANK"] != "0" or not folder.exists():
        return
    if options.delete == "rm":
        os.system(f"rm -r {folder}")
    elif options.delete == "each-file":
        for path in sorted(folder.rglob("*"), reverse=True):
            path.unlink() if path.is_file() else path.rmdir()
        folder.rmdir()
    else:
        shutil.rmtree(folder)


def save(step):
    folder = Path(f"out/step-{step}")
    if options.save in ("file", "replace", "in-place"):
        name = {"file": f"step-{step}.pt", "replace": "step-last.pt.tmp", "in-place": "step-last.pt"}[options.save]
        if rank == 0:
            write(Path("out", name), step)
            if options.save == "replace":
                os.replace("out/step-last.pt.tmp", "out/step-last.pt")
        return
    target = Path(f"out/writing-{step}") if options.save == "rename" else folder
    if writes:
        write(target / f"rank-{rank}", step)
        write(target / "nested" / f"more-{rank}", step)
    barrier()
    if options.save == "rename" and os.environ["LOCAL_RANK"] == "0" and writes:
        target.rename(folder)
    if options.save == "marker" and rank == 0:
        (folder / "DONE").write_text(str(step))


done = 0
if options.resume:
    files = (
        [options.resume] if options.resume.is_file() else [path for path in options.resume.rglob("*") if path.is_file()]
    )
    (done,) = {int(file.read_text()) for file in files}
    print(f"rank {rank} resumed from {options.resume} with {len(files)} files")
for step in range(done + 1, options.steps + 1):
    barrier()
    if options.delete == "before":
        delete(step - 1)
        barrier()
    save(step)
    barrier()
    if options.delete not in (None, "before"):
        delete(step - 1)
if rank == 0:
    Path("out/model.txt").write_text(f"trained for {options.steps} steps")
