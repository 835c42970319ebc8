"""A fresh Python process that calls functions on request.

Unlike `multiprocessing`, it never runs the user's script again. It may serve another release of fastgtd, so this file
imports nothing from the package.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any, Self

ENDED = "ended"


class Failure(RuntimeError):
    """`kind` is the name of the exception that the process raised, or `ENDED`."""

    def __init__(self, kind: str, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.add_note(trace)


class Process:
    """`preamble` is code that runs first. By default, the process finds modules where this one does."""

    def __init__(self, preamble: str | None = None) -> None:
        preamble = preamble or f"sys.path[:] = {[str(each) for each in sys.path]!a}"
        code = f"import runpy, sys; {preamble}; runpy.run_path({__file__!a}, run_name='__main__')"
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def call(self, function: str, *arguments: object) -> Any:
        """`function` is written as "module:name"."""
        assert self._child.stdin and self._child.stdout
        try:
            # Pickled twice, so that a request which cannot be read leaves the pipe in step.
            pickle.dump((function, pickle.dumps(arguments)), self._child.stdin)
            self._child.stdin.flush()
            answer, failure = pickle.load(self._child.stdout)
        except (EOFError, OSError):
            raise Failure(ENDED, f"The timing process ended with status {self._child.wait()}") from None
        if failure:
            raise Failure(*failure)
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error:
            self._child.kill()
        # Closing its input ends it.
        with suppress(OSError):
            self._child.communicate()


def _serve() -> None:
    # Ctrl-C is the caller's to answer, and what a job prints must not be taken for an answer.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            answer = pickle.dumps((pkgutil.resolve_name(function)(*pickle.loads(arguments)), None))
        except Exception as error:
            answer = pickle.dumps((None, (type(error).__name__, str(error), traceback.format_exc())))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    _serve()
