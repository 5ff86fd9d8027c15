"""Acting on a library only if the user's code imports it, as these imports take seconds."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def after_import(name: str, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` now if the module is imported, and else as soon as it is."""
    if name in sys.modules:
        action()
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]  # another may act on the same module
        specs = (finder.find_spec(name, path, target) for finder in later_finders)
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader  # each spec has one of its own
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if "." in name:  # Python would do this only after the action, whose own imports may need it
                parent, _, child = name.rpartition(".")
                setattr(sys.modules[parent], child, module)
            self._action()

        loader.exec_module = execute_and_act
        return spec
