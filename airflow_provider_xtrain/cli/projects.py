"""Keeps apart the runs of projects that share a storage, and whose programs have the same name."""

import logging
import os
import re
import subprocess
from pathlib import Path

from ..run.arguments.location import PROJECT_FILE, segment
from ..run.values import Json, digest, encode
from . import locations, output

log = logging.getLogger(__name__)


def project_in(folder: Path) -> Json:
    """The repository's name tells apart projects that containers mount at the same path."""
    return {"folder": os.path.realpath(folder), "repository": _repository_name(folder)}


def folder_for_default_name(storage: str, name: str, project: Json) -> str:
    """A name belongs to the first project that uses it. Another project shares it only by giving it explicitly."""
    folder = f"{storage}/{segment(name)}"
    owner = locations.ACCESS.open(folder).read_json(PROJECT_FILE)
    if not owner or _is_same_project(owner, project):
        return folder
    own_name = f"{name}-{digest(project)[:8]}"
    output.remark(
        f"The run {name!r} belongs to the project in {owner['folder']}, so this project's run is {own_name!r}. "
        f"If the project has only moved, go on with its run by adding --name {name}."
    )
    return folder_for_default_name(storage, own_name, project)


def reserve(folder: str, project: Json) -> bool:
    """Give the run's folder to the project, unless it has an owner. False if that is another project."""
    store = locations.ACCESS.open(folder)
    if store.read(PROJECT_FILE) is None:
        store.create(PROJECT_FILE, encode(project))
    owner = store.read_json(PROJECT_FILE)
    return not owner or _is_same_project(owner, project)


def _is_same_project(owner: Json, project: Json) -> bool:
    if owner["folder"] != project["folder"]:
        return False
    if owner["repository"] and project["repository"]:
        return bool(owner["repository"] == project["repository"])
    return True


def _repository_name(folder: Path) -> str:
    """The last part of the `origin` remote's URL, which is the same over SSH and HTTPS. Empty if there is none."""
    command = ["git", "config", "--get", "remote.origin.url"]
    try:
        url = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stdout
    except OSError as error:
        log.debug("git cannot be asked for the project's repository: %s", error)
        return ""
    return re.split(r"[/:]", url.strip().rstrip("/"))[-1].removesuffix(".git")
