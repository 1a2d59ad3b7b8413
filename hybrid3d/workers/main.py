"""A worker process begins here: it loads a service, and then serves it or forks copies that do."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from hybrid3d.errors import InputError
from hybrid3d.imports import pin_code
from hybrid3d.masking import add_replacements
from hybrid3d.pinning import CodeChanged, Snapshot
from hybrid3d.processes import outlast_sigterm, supervise
from hybrid3d.workers.messages import INTERRUPT, Loaded, Service, Setup
from hybrid3d.workers.serving import Server


def main(descriptor: int, parent: int, grace_s: int) -> None:
    """Work for the process `parent`, which is connected by the file `descriptor`.

    If that dies, forked workers have `grace_s` seconds to shut their services down.
    """
    supervise(parent, descriptor, grace_s=grace_s)
    outlast_sigterm()
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):  # The run has ended.
        _load_and_serve(Connection(descriptor))
    if grace_s:
        _interrupt_and_await_copies()


def _interrupt_and_await_copies() -> None:
    for copy in psutil.Process().children():
        with suppress(psutil.Error):
            copy.send_signal(INTERRUPT)
    with suppress(ChildProcessError):
        os.wait()  # As SIGCHLD is ignored, this waits for all of them.


def _load_and_serve(connection: Connection) -> None:
    setup: Setup = connection.recv()
    add_replacements(setup.secrets)
    pins = pin_code(setup.code)
    loop = _new_event_loop()  # The user's code may ask for it while it is imported.
    try:
        service = setup.load()
    except (InputError, CodeChanged) as error:
        connection.send(str(error))
        return
    code = pins.snapshot()  # A module that is imported later is then read as it is now.
    if setup.forks:
        # Describing tools may import transformers, which would slow every later fork.
        _in_a_copy(_report_loaded, service, code, connection)
        _fork_on_request(service, connection)
    else:
        _report_loaded(service, code, connection)
        Server(service, connection, loop).serve()


def _new_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _report_loaded(service: Service, code: Snapshot, connection: Connection) -> None:
    try:
        connection.send(Loaded(code, service.describe()))
    except Exception as error:
        connection.send(str(error))


def _fork_on_request(service: Service, control: Connection) -> None:
    """Fork a worker for each socket that the rank sends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=os.dup(control.fileno()))
    control.close()
    with requests:
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            with Connection(descriptors[0]) as connection:
                _in_a_copy(_serve_as_copy, service, connection, requests)


def _in_a_copy(function: Callable[..., None], *arguments: Any) -> None:
    if os.fork() == 0:
        try:
            function(*arguments)
        finally:
            os._exit(0)


def _serve_as_copy(service: Service, connection: Connection, requests: socket.socket) -> None:
    requests.close()
    os.setpgid(0, 0)  # Killing the group then ends a call's subprocesses too.
    os.register_at_fork(after_in_child=connection.close)  # They must not hide this one's death.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: None)
    if numpy := sys.modules.get("numpy.random"):  # Else each copy would draw the same numbers.
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    connection.send(os.getpid())
    try:
        Server(service, connection, _new_event_loop()).serve()
    finally:
        service.shut_down()
