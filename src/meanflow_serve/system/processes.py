"""Child processes that do not outlive their parent, and a restart loop for failing services."""

import asyncio
import ctypes
import logging
import math
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

from meanflow_serve.errors import MeanFlowError, summarize_error
from meanflow_serve.system.deadlines import CHECK_INTERVAL_SECONDS, Deadline
from meanflow_serve.system.logs import LoggingConfig
from meanflow_serve.system.temp_paths import link_temp_directories

log = logging.getLogger("meanflow_serve.system.processes")  # __name__ is __main__ in a child

T = TypeVar("T")

PR_SET_PDEATHSIG = 1  # a prctl option, from linux/prctl.h
MAX_CONSECUTIVE_FAILURES = 5
MIN_STABLE_UPTIME_SECONDS = 30  # a longer run resets the count of consecutive failures
CHILD_TIMEOUT_SECONDS = 2 * 3600  # for building or validating one engine


class UnexpectedChildError(RuntimeError):
    """A programming error in a child process. The child has printed the traceback.

    It is not a MeanFlowError, so the exporter fails instead of falling back to a slower engine.
    """


def set_parent_death_signal() -> None:
    """Makes Linux send this process SIGTERM when its parent exits, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))


def start_python_module(module: str, *title: str, **popen_options: Any) -> subprocess.Popen[bytes]:
    """Runs `module` in a new process session, so that Ctrl-C reaches only the parent.

    `title` only identifies the process in `ps`.
    """
    # -P keeps the untrusted working directory off sys.path.
    command = [sys.executable, "-P", "-m", module, *title]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **popen_options)


@contextmanager
def _start_child(
    function: Callable[[], T], description: str, enforce_deadline: bool, **popen_options: Any
) -> Iterator[tuple[subprocess.Popen[bytes], Future[Any], Future[T]]]:
    """Calls the picklable `function` in a new process, which is killed when the block exits.

    Yields the process, a future of its exit, and a future of the result. The result raises:
    - the MeanFlowError or OSError that `function` raised;
    - UnexpectedChildError if it raised any other exception;
    - MeanFlowError if the process exited without a result;
    - StallTimeoutError if `enforce_deadline` is set and the process stalls or times out.

    `description` names the process in these errors.
    """
    header = pickle.dumps((os.getpid(), LoggingConfig.from_current_logger()))
    request = header + pickle.dumps(function)

    def wait_for_result() -> T:
        deadline = Deadline(description, CHILD_TIMEOUT_SECONDS, lambda: [child.pid])
        while enforce_deadline and not wait([exit_future], CHECK_INTERVAL_SECONDS).done:
            deadline.check()
        return _decode_response(exit_future.result()[0], child.returncode, description)

    with (
        start_python_module(
            __name__, description, stdout=subprocess.PIPE, **popen_options
        ) as child,
        # Both waits last as long as the child, so they must not occupy asyncio's default executor.
        ThreadPoolExecutor(2) as executor,
    ):
        try:
            exit_future = executor.submit(child.communicate, request)
            yield child, exit_future, executor.submit(wait_for_result)
        finally:
            child.kill()


def call_in_child(function: Callable[[], T], description: str) -> T:
    """Returns `function()` from a child process with a deadline and a shell-safe TMPDIR.

    An interrupt kills the child at once. It starts no event loop, so it also works inside one,
    as in a notebook. See `_start_child` for the errors.
    """
    with (
        link_temp_directories() as variables,
        _start_child(function, description, True, env=os.environ | variables) as (*_, future),
    ):
        return future.result()


async def run_in_child(
    function: Callable[[], T],
    description: str,
    stop_timeout_seconds: float = 3,
    enforce_deadline: bool = False,
    **popen_options: Any,
) -> T:
    """Awaits `function()` in a child process. See `_start_child` for the errors.

    Cancellation sends SIGTERM, and SIGKILL after `stop_timeout_seconds`.
    """
    child_context = _start_child(function, description, enforce_deadline, **popen_options)
    with child_context as (child, exit_future, result_future):
        try:
            return await asyncio.wrap_future(result_future)
        finally:
            child.terminate()
            await asyncio.wait([asyncio.wrap_future(exit_future)], timeout=stop_timeout_seconds)


def _decode_response(response: bytes, exit_status: int, description: str) -> Any:
    if not response:
        hint = " The host may be out of memory." if exit_status == -signal.SIGKILL else ""
        raise MeanFlowError(f"{description} ended with status {exit_status}.{hint}")
    result, unexpected_error = pickle.loads(response)
    if unexpected_error:
        raise UnexpectedChildError(f"{description} raised {unexpected_error}")
    if isinstance(result, Exception):
        raise result
    return result


async def run_with_restarts(
    run: Callable[[], Awaitable[None]],
    restart_message: str,
    restart: Callable[[], Awaitable[None]] | None = None,
) -> NoReturn:
    """Calls `run` again after each failure, and raises at MAX_CONSECUTIVE_FAILURES.

    `restart` is called before each retry, and its failures count too. Each failure is logged with
    `restart_message`.
    """
    failure_count = 0
    while True:
        start_time = math.inf
        try:
            if failure_count and restart:
                await restart()
            start_time = time.monotonic()
            await run()
        except (MeanFlowError, UnexpectedChildError) as error:
            was_stable = time.monotonic() - start_time > MIN_STABLE_UPTIME_SECONDS
            failure_count = 1 if was_stable else failure_count + 1
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise MeanFlowError(
                    f"Giving up after {failure_count} consecutive failures. {error}"
                ) from error
            log.error("%s %s", error, restart_message)


def _run_child() -> None:
    """Reads a request from stdin, and writes (result, unexpected error text) to stdout."""
    set_parent_death_signal()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt, EOFError), os.fdopen(os.dup(1), "wb") as response_pipe:
        os.dup2(2, 1)  # redirects library output to stderr, so the pipe carries only the response
        parent_pid, logging_config = pickle.load(sys.stdin.buffer)
        if os.getppid() != parent_pid:  # the parent exited before set_parent_death_signal ran
            return
        logging_config.apply()
        try:
            response = pickle.dumps((pickle.load(sys.stdin.buffer)(), None))
        except (MeanFlowError, OSError) as error:
            response = pickle.dumps((error, None))
        except Exception as error:  # sent as text, since it may not be picklable
            traceback.print_exc()
            response = pickle.dumps((None, f"{type(error).__name__}: {summarize_error(error)}"))
        response_pipe.write(response)


if __name__ == "__main__":
    _run_child()
