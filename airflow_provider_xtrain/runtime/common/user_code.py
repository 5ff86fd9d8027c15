"""Importing the user's code on the cluster."""

import importlib
import inspect
import logging
import os
import re
import runpy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from ...run.arguments.spec import Spec
from ...run.errors import InputError, suggest
from ...run.leases.secrets import PAD_VARIABLE, read_secrets
from ...run.logs import use_log_level_of_environment
from ...run.masking import MaskedOutput
from .process import ACCESS
from .thread_count import use_rays_thread_count

JOB_VARIABLE = "XTRAIN_JOB"
"""The variable that gives the workers of a Ray program the attempt's number, a space, and the run's URI."""


def prepare_for_user_code(run_uri: str, attempt: int) -> None:
    use_rays_thread_count()
    use_log_level_of_environment()
    logging.getLogger("botocore").setLevel("WARNING")  # Ray Train shows every library's INFO lines
    home = os.environ.get("XTRAIN_REAL_HOME")
    if home:  # a local Ray runs with a HOME of its own
        os.environ["HOME"] = home
    shipped = next((path for path in sys.path if "working_dir_files" in path), None)
    if shipped:
        os.environ["XTRAIN_CODE_DIR"] = shipped
    if PAD_VARIABLE in os.environ and not isinstance(sys.stdout, MaskedOutput):
        os.environ.update(read_secrets(ACCESS.open(run_uri), attempt))
        sys.stdout, sys.stderr = MaskedOutput(sys.stdout), MaskedOutput(sys.stderr)  # for Ray's log files on the node


def prepare_worker_of_program() -> None:
    """Ray calls this in each worker, so that a program's own tasks and actors have the task's secrets too."""
    attempt, _, run_uri = os.environ[JOB_VARIABLE].partition(" ")
    prepare_for_user_code(run_uri, int(attempt))


def run_main_module(script: str, args: list[str]) -> None:
    """Run a file, or `-m package.module`, as `python` would. `sys.exit(0)` counts as a return."""
    sys.argv = [script, *args]
    # runpy's public functions put `__main__` back as they return, and a thread could then not pickle its classes.
    sys.modules["__main__"] = main = ModuleType("__main__")
    try:
        if script.startswith("-m "):
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(script.removeprefix("-m "))  # type: ignore[attr-defined]  # noqa: SLF001
        else:
            path = os.path.abspath(script)
            sys.path.insert(0, os.path.dirname(path))
            sys.argv[0] = main.__file__ = path
            code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
            exec(code, vars(main))
    except SystemExit as error:
        if error.code:
            raise


def error_behind(error: BaseException) -> BaseException | None:
    """Hydra and argparse catch an exception and exit, so that one is the cause. None for a plain exit."""
    while isinstance(error, SystemExit):
        if error.__context__ is None:
            return None
        error = error.__context__
    return error


def check_program(spec: Spec) -> None:
    """Refuse what the shipped code rules out. A script at an absolute path may be only on the workers' nodes."""
    script = spec.script or spec.ray_script
    if not script:
        check_without_importing(spec.entrypoint, "entrypoint")
    elif script.startswith("-m "):
        package = script.removeprefix("-m ").partition(".")[0]
        if find_spec(package) is None:
            raise InputError(
                f"script {script!r}: the cluster has no module {package!r}. Set code_dir to its parent folder."
            )
    elif not os.path.isabs(script) and not Path(os.environ.get("XTRAIN_CODE_DIR", ""), script).is_file():
        raise InputError(f"The script {script} did not reach the cluster. Check code_dir, .gitignore and .rayignore.")


def load(path: str, argument: str) -> Any:
    """Import `module:name`. A name that does not exist is bad input; an import that raises is the user's error."""
    module_name, _, attribute = path.partition(":")
    try:
        found = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{module_name} imports {error.name!r}, which the cluster lacks. "
                "Add it to code_dir, to runtime_env={'pip': [...]}, or to the cluster's image."
            ) from error
        raise _missing_module_error(path, argument) from None
    for name in attribute.split("."):
        if not hasattr(found, name):
            known = (key for key, value in vars(found).items() if callable(value) and not key.startswith("_"))
            raise InputError(f"{argument} {path!r}: {module_name} has no {name!r}. {suggest(name, known)}")
        found = getattr(found, name)
    return found


def load_function(path: str, argument: str) -> Callable[[dict[str, Any]], Any]:
    return as_function(load(path, argument), path, argument)


def as_function(function: Any, path: str, argument: str) -> Callable[[dict[str, Any]], Any]:
    """As in Ray, the function may take the config or no argument."""
    if inspect.isclass(function) or not callable(function):
        hint = " A Trainable class runs without num_workers." if argument == "entrypoint" else ""
        raise InputError(f"{argument} {path!r} must be a function.{hint}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise InputError(f"{argument} {path!r} must be a plain function, with no `async` or `yield`.")
    signature = inspect.signature(function)
    if not signature.parameters:
        return lambda _: function()
    try:
        signature.bind({})
    except TypeError:
        raise InputError(f"{argument} {path!r} takes {signature}. It must take one config, or nothing.") from None
    return function  # type: ignore[no-any-return]


def call_function(function: Callable[[dict[str, Any]], Any], config: dict[str, Any]) -> Any:
    """Call the user's function. `sys.exit(0)` counts as a return."""
    try:
        return function(config)
    except SystemExit as error:
        if error.code:
            raise
    return None


def _missing_module_error(path: str, argument: str) -> InputError:
    module_name = path.partition(":")[0]
    problem = f"{argument} {path!r}: the cluster has no module {module_name!r}."
    folder = os.environ.get("XTRAIN_CODE_DIR")
    if not folder:
        return InputError(f"{problem} Set code_dir to the folder that holds it.")
    files = (file.relative_to(folder).with_suffix("") for file in Path(folder).rglob("*.py"))
    modules = (".".join(file.parts) for file in files)
    return InputError(f"{problem} It is looked for in code_dir. {suggest(module_name, modules)}")


def hint_for_missing_file(error: BaseException) -> str:
    """Ray runs training code in a folder of its own, so a path relative to `code_dir` is not found."""
    code_dir = os.environ.get("XTRAIN_CODE_DIR")
    name = getattr(error, "filename", None)
    if not (isinstance(error, FileNotFoundError) and code_dir and isinstance(name, str)):
        return ""
    relative = os.path.relpath(name)
    if relative.startswith("..") or not Path(code_dir, relative).exists():
        return ""
    return (
        f"\nIt is in code_dir, which is not the working folder. Open os.path.join(os.environ['XTRAIN_CODE_DIR'], "
        f"{relative!r}), or a path relative to __file__."
    )


def check_without_importing(path: str, argument: str) -> None:
    """Refuse a `module:name` that its source file rules out. The head may lack what an import needs, such as a GPU."""
    module_name, _, attribute = path.partition(":")
    folder = os.environ.get("XTRAIN_CODE_DIR")
    if not folder:
        return
    file = Path(folder, *module_name.split(".")).with_suffix(".py")
    if not file.is_file():
        if find_spec(module_name.partition(".")[0]) is None:
            raise _missing_module_error(path, argument)
        return
    source = file.read_text(errors="replace")
    name = attribute.partition(".")[0]
    if name not in source and not re.search(r"import \*|__getattr__|globals\(|setattr\(|exec\(", source):
        known = re.findall(r"^(?:def|class) ([^\W_]\w*)", source, re.MULTILINE)
        raise InputError(f"{argument} {path!r}: {module_name} has no {name!r}. {suggest(name, known)}")
