"""A process that loads the tools once, and forks a copy of itself for each call that runs at once.

A copy runs one call at a time, in its main thread. So a call may block, use signals, or end its
process, and a call that hangs can be killed, all without touching another.
"""

import asyncio
import os
import pickle
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from hybrid3d.agents.replies import Reply, failure, shortened
from hybrid3d.agents.tool_files import call_tool, load_tools, schema_of
from hybrid3d.errors import InputError
from hybrid3d.imports import pin_code
from hybrid3d.masking import add_replacements, mask
from hybrid3d.pinning import CodeChanged
from hybrid3d.processes import outlast_sigterm, supervise


def main(descriptor: int, parent: int) -> None:
    """Serve the process `parent`, which sends the settings and then a socket for each copy."""
    supervise(parent, descriptor)
    outlast_sigterm()
    os.set_inheritable(descriptor, False)
    control = Connection(os.dup(descriptor))
    settings, listed, secrets = control.recv()
    add_replacements(secrets)
    pins = pin_code(None)
    try:
        tools = load_tools(listed, settings["function_tool_path"])
    except InputError as error:
        return control.send(str(error))
    pins.snapshot()  # A copy that imports a module later then gets it as it is now.
    _in_a_copy(_describe, tools, control)  # It may import transformers, which slows every fork.
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=descriptor) as sockets, suppress(ConnectionError):
        while received := socket.recv_fds(sockets, 1, 1)[1]:
            os.set_inheritable(received[0], False)
            with Connection(received[0]) as connection:
                _in_a_copy(_serve, tools, connection, settings, sockets)


def _in_a_copy(function: Any, *arguments: Any) -> None:
    if os.fork() == 0:
        try:
            function(*arguments)
        finally:
            os._exit(0)


def _describe(tools: dict[str, Any], control: Connection) -> None:
    try:
        control.send([schema_of(tool) for tool in tools.values()])
    except Exception as error:
        control.send(str(error))


def _serve(
    tools: dict[str, Any], connection: Connection, settings: dict[str, Any], control: socket.socket
) -> None:
    control.close()
    os.setpgid(0, 0)  # Killing the group then ends the tool's subprocesses too.
    os.register_at_fork(after_in_child=connection.close)  # They must not hide this one's death.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    if numpy := sys.modules.get("numpy.random"):  # Else each copy would draw the same numbers.
        numpy.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    connection.send(os.getpid())
    while True:
        name, arguments, data = connection.recv()
        before = {key: pickle.dumps(value) for key, value in data.extra_fields.items()}
        held = _sizes(tools[name])
        try:
            reply = Reply(*call_tool(tools[name], arguments, data, loop))
            fields = data.extra_fields.items()
            changed = {k: v for k, v in fields if pickle.dumps(v) != before.get(k)}
            removed = before.keys() - data.extra_fields.keys()
        except CodeChanged as error:
            return connection.send(str(error))
        except (Exception, asyncio.CancelledError) as error:
            reply, changed, removed = failure(name, "tool_errors", error), {}, set()
        reply = reply._replace(text=mask(reply.text))
        connection.send((shortened(reply, settings), changed, removed, _sizes(tools[name]) > held))


def _sizes(tool: Any) -> int:
    """Count the items in a tool's own containers, which grow if it keeps state between calls."""
    return sum(len(each) for each in vars(tool).values() if isinstance(each, dict | list | set))
