"""Calls a function in a low-priority child process, so that a long computation in Python does not hold the GIL."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable

from gazeserve.errors import GazeserveError

NICE_INCREMENT = 10


def call_in_child_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Run the module-level `function` in a new process. Return its result, or raise its `GazeserveError`."""
    command = [sys.executable, "-P", "-m", __name__]
    request = pickle.dumps((function, arguments))
    process = subprocess.run(command, input=request, stdout=subprocess.PIPE, process_group=0, check=True)
    result = pickle.loads(process.stdout)
    if isinstance(result, GazeserveError):
        raise result
    return result


def _run_function() -> None:
    if sys.platform != "win32":
        os.nice(NICE_INCREMENT)
    function, arguments = pickle.loads(sys.stdin.buffer.read())
    try:
        result = function(*arguments)
    except GazeserveError as error:
        result = error
    sys.stdout.buffer.write(pickle.dumps(result))


if __name__ == "__main__":
    _run_function()
