"""What releases have promised: their code, and a listing of their public names.

`python -m tests.support.released FILE` writes the listing. Each release has its own in tests/fixtures/public-names.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import airflow_provider_xtrain as xtrain
from tests.support.docs import ROOT

FIXTURES = ROOT / "tests/fixtures"
LATEST = "bcbb8e4"
COMMANDS = ("demo", "check", "run", "list", "show", "logs", "verify", "download", "stop", "prune")


def unpack(release, folder):
    """Put a release's package in a folder. False if this checkout lacks that commit."""
    archive = subprocess.run(["git", "archive", release, "airflow_provider_xtrain"], cwd=ROOT, capture_output=True)
    if archive.returncode == 0:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return archive.returncode == 0


def public_names():
    """One line for each fact that a user's program or Airflow's database may depend on."""
    return sorted({*_python(), *_airflow(), *_flags(), *_json_keys()})


def _python():
    from airflow_provider_xtrain.decorators import xtrain_task
    from airflow_provider_xtrain.hooks import XTrainHook
    from airflow_provider_xtrain.loop import Loop

    members = [Loop.epochs, Loop.batches, Loop.log, Loop.finish, Loop.step.fget]
    for one in [*(getattr(xtrain, name) for name in xtrain.__all__), XTrainHook, xtrain_task, Loop, *members]:
        yield f"name {one.__qualname__}"
        ours = [kind for kind in getattr(one, "__mro__", ()) if kind.__module__.startswith(xtrain.__name__)]
        for function in [kind.__init__ for kind in ours if "__init__" in vars(kind)] or [one]:
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                position = "by name" if parameter.kind >= parameter.KEYWORD_ONLY else f"at {place}"
                yield f"argument {one.__qualname__}({parameter.replace(annotation=parameter.empty)}) {position}"
                yield f"argument {one.__qualname__}({parameter.name}) {position}"  # a required one may gain a default
        yield from (f"template {one.__qualname__}.{name}" for name in getattr(one, "template_fields", ()))


def _airflow():
    from airflow_provider_xtrain.decorators import XTrainDecoratedOperator
    from airflow_provider_xtrain.links import RayJobLink
    from airflow_provider_xtrain.provider import get_provider_info
    from airflow_provider_xtrain.ui.app import app
    from airflow_provider_xtrain.ui.plugin import TrainingTabPlugin

    classes = [XTrainDecoratedOperator, *filter(inspect.isclass, (getattr(xtrain, name) for name in xtrain.__all__))]
    yield from (f"class {kind.__module__}.{kind.__name__}" for kind in classes)
    yield f"xcom {RayJobLink().xcom_key}"
    info = get_provider_info()
    yield from (f"provider {path}" for path in re.findall(rf'"({xtrain.__name__}\.[\w.]+)"', json.dumps(info)))
    yield from (f"option {name}={one['default']}" for name, one in info["config"]["xtrain"]["options"].items())
    yield from (f"connection {name}" for name in info["connection-types"][0]["conn-fields"])
    prefix, view = TrainingTabPlugin.fastapi_apps[0]["url_prefix"], TrainingTabPlugin.external_views[0]
    yield from (f"route {prefix}{route.path}" for route in app.routes)
    yield f"tab {view['url_route']} {view['href']}"


def _flags():
    for command in COMMANDS:
        usage = _xtrain(command, "--help").partition("\n\n")[0]
        yield from (f"flag {command} {flag}" for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage))


def _json_keys():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("format-1", "format-1-sweep"):
            run = str(shutil.copytree(FIXTURES / name, Path(folder, "runs", name)))
            for command in ("list", "show", "logs", "verify", "stop", "prune"):
                printed = _xtrain(command, run, "--json")
                yield from _keys(command, json.loads(printed.splitlines()[0] if command == "logs" else printed))
            yield from _keys("download", json.loads(_xtrain("download", run, f"{folder}/{name}", "--json")))
        check = ["--storage", folder, "--ray-address", "127.0.0.1:9", "--json"]
        yield from _keys("check", json.loads(_xtrain("check", *check)))
        for name, default in json.loads(_xtrain("run", "a:b", "--with=num_samples=1", "--dry-run")).items():
            yield f"json run --dry-run {name}" + ("" if name == "storage" else f"={json.dumps(default)}")


def _keys(command, value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(command, item, f"{path}[]")
    elif isinstance(value, dict) and not path.endswith(("metrics", "config", "params", "search_space")):
        for key, item in value.items():
            yield f"json {command} {path}.{key}"
            yield from _keys(command, item, f"{path}.{key}")


def _xtrain(*arguments):
    from airflow_provider_xtrain.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(arguments)
    return printed.getvalue()


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(public_names()) + "\n")
