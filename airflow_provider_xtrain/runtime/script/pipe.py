"""Calls from the script's process to its parent. Any thread may call, and a call that waits holds up no other."""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from ...run.errors import XTrainError
from ...run.logs import ignoring


class Caller:
    """The script's end of the pipe. It ends the script's process when the parent ends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        threading.Thread(target=self._receive, daemon=True, name="xtrain-parent").start()

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        answer: Future[Any] = Future()
        with self._sending:
            number = next(self._numbers)
            self._waiting[number] = answer
            self._connection.send((number, method, args, kwargs))
        return answer.result()

    def _receive(self) -> None:
        with ignoring(EOFError, OSError):
            while True:
                number, value, error = self._connection.recv()
                answer = self._waiting.pop(number)
                if error:
                    answer.set_exception(error)
                else:
                    answer.set_result(value)
        os._exit(1)


def answer_calls(connection: Connection, run: Callable[..., Any]) -> None:
    """Answers the script's calls until its process ends. `run` takes a call's method and its arguments."""
    sending = threading.Lock()

    def answer(number: int, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            reply: tuple[int, Any, Exception | None] = number, run(method, *args, **kwargs), None
        except Exception as error:
            package = type(error).__module__.partition(".")[0]
            is_portable = package in ("builtins", __name__.partition(".")[0])
            reply = number, None, error if is_portable else XTrainError(str(error))
        with sending, ignoring(OSError):
            connection.send(reply)

    with ignoring(EOFError, OSError):
        while True:
            threading.Thread(target=answer, args=connection.recv(), daemon=True).start()
