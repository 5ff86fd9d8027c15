"""What `xtrain run` was told, by file and by flags, as the clean arguments that an operator would have."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from ..launch.script_folder import locate_script
from ..launch.settings_files import PARSERS, read_assignment, read_settings
from ..run.arguments.checks import PREVIOUS, text
from ..run.arguments.location import locate
from ..run.arguments.parsing import ARGUMENTS, COMMON_ARGUMENTS, check_arguments, with_defaults
from ..run.arguments.spec import PATH, OnlyInAirflow
from ..run.errors import InputError, suggest
from ..run.values import Json, merge

_MARKS = [(name, mark) for name, argument in ARGUMENTS.items() for mark in argument.marks]
_PATHS = [name for name, mark in _MARKS if mark == PATH]
_AIRFLOW_ONLY = {
    "task_id": "Use `name`.",
    "retries": "Run the command again to retry.",
    **{name: mark for name, mark in _MARKS if isinstance(mark, OnlyInAirflow)},
}


@dataclass(frozen=True)
class Settings:
    arguments: Json
    project_folder: Path
    is_default_name: bool


def gather(options: argparse.Namespace) -> Settings:
    """The settings of the file and the flags together. Flags win over the file."""
    given, file = _program(options)
    for layer in _layers_of_flags(options):
        given = merge(given, layer)
    _check_names(given)
    checked = check_arguments(with_defaults(given))
    arguments = {name: value for name, value in checked.items() if name not in _AIRFLOW_ONLY}

    name = given.get("name")
    is_default_name = name is None
    if is_default_name:
        name = _default_name(arguments, file)
    arguments["name"] = text(str(name) if type(name) is int else name, "name")

    folder = file.parent if file else Path()
    if not arguments["entrypoint"] and "working_dir" not in arguments["runtime_env"]:
        kind = "script" if arguments["script"] else "ray_script"
        arguments[kind], arguments["code_dir"] = _script_and_folder(arguments, Path(os.path.abspath(folder)))
    elif "code_dir" not in given and "working_dir" not in arguments["runtime_env"]:
        arguments["code_dir"] = _folder_holding(arguments["entrypoint"], folder)
    return Settings(arguments, Path(arguments["code_dir"] or folder), is_default_name)


def _program(options: argparse.Namespace) -> tuple[Json, Path | None]:
    """The arguments that say what to run, and the file that holds them, if one does."""
    what = options.what
    if options.module:
        return {"script": f"-m {options.module}"}, None
    if not what:
        return {}, None
    if what.endswith(".py"):
        return {"script": what}, None
    if Path(what).suffix.lower() in PARSERS and (":" not in what or os.path.exists(what)):
        file = Path(what).expanduser()
        return _anchored(read_settings(file), file.parent), file
    return {"entrypoint": what}, None


def _layers_of_flags(options: argparse.Namespace) -> list[Json]:
    """The arguments that the flags give. A later layer wins."""
    flags = {name: vars(options).get(name) for name in ("name", *COMMON_ARGUMENTS)}
    flags = {name: value for name, value in flags.items() if value is not None}
    if options.kuberay:
        flags |= read_assignment(f"kuberay={options.kuberay}", "--kuberay")
    return [
        *({"config": read_settings(Path(path).expanduser())} for path in options.config_files),
        *(_anchored(read_assignment(argument, "--with"), Path()) for argument in options.arguments),
        _anchored(flags, Path()),
        *({"config": read_assignment(assignment, "--set")} for assignment in options.assignments),
    ]


def _default_name(arguments: Json, file: Path | None) -> str:
    if file:
        return file.stem
    if arguments["entrypoint"]:
        return str(arguments["entrypoint"]).replace(":", ".")
    return Path(arguments["script"] or arguments["ray_script"]).name.removeprefix("-m ").removesuffix(".py")


def _anchored(given: Json, folder: Path) -> Json:
    """Relative paths start at the folder of whatever gave them."""
    anchored = dict(given)
    for name in _PATHS:
        if isinstance(given.get(name), str):
            anchored[name] = locate(given[name], name, folder)
    source = str(given.get("resume_from_checkpoint"))
    if source.strip().lower() == PREVIOUS and not (folder / source).exists():
        anchored["resume_from_checkpoint"] = PREVIOUS
    if isinstance(given.get("inputs"), dict):
        anchored["inputs"] = {path: locate(uri, f"inputs[{path!r}]", folder) for path, uri in given["inputs"].items()}
    if isinstance(given.get("datasets"), dict):
        anchored["datasets"] = {key: _anchored_dataset(dataset, folder) for key, dataset in given["datasets"].items()}
    return anchored


def _anchored_dataset(dataset: object, folder: Path) -> object:
    if isinstance(dataset, dict) and "uri" in dataset:
        return {**dataset, "uri": locate(dataset["uri"], "datasets", folder)}
    if isinstance(dataset, str) and ":" not in dataset:  # else it is a URI or a module:function
        return locate(dataset, "datasets", folder)
    return dataset


def _check_names(given: Json) -> None:
    known = {"name", *ARGUMENTS} - _AIRFLOW_ONLY.keys()
    for name in given:
        if name in _AIRFLOW_ONLY:
            raise InputError(f"{name} means something only in Airflow. {_AIRFLOW_ONLY[name]}")
        if name not in known:
            raise InputError(
                f"There is no argument {name!r}. {suggest(name, known)} "
                "What the training function takes goes under `config`, or in a file given with --config."
            )
    if given.keys().isdisjoint({"entrypoint", "script", "ray_script"}):
        raise InputError(
            "This names no entrypoint. Run train:main, train.py, -m package.module, or a file with a line such as "
            "`entrypoint: train:main` or `script: train.py`."
        )


def _script_and_folder(arguments: Json, start: Path) -> tuple[str, str | None]:
    """As with `torchrun`, a script below the current folder runs in that folder."""
    script = arguments["script"] or arguments["ray_script"]
    code_dir = arguments["code_dir"] and Path(arguments["code_dir"])
    file = Path(os.path.abspath(start / script))
    if not script.startswith("-m ") and file.is_file() and file.is_relative_to(code_dir or start):
        script = str(file)
        code_dir = code_dir or start
    script, folder = locate_script(script, code_dir, start)
    if folder is None:
        return script, None
    return script, str(folder)


def _folder_holding(entrypoint: str, folder: Path) -> str | None:
    module = folder.joinpath(*entrypoint.partition(":")[0].split("."))
    found = module.with_suffix(".py").is_file() or (module / "__init__.py").is_file()
    return os.path.abspath(folder) if found else None
