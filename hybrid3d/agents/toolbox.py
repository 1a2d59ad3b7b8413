"""All of a job's tools, wherever they run, with the limits and the policy for calls that fail."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from hybrid3d.agents.file_tools import FileTools
from hybrid3d.agents.image_reader import ImageReader
from hybrid3d.agents.parsers import FunctionCall
from hybrid3d.agents.replies import Reply, failure, shortened, warn_once
from hybrid3d.agents.tool_files import SECTION
from hybrid3d.agents.tools import AgentData
from hybrid3d.config.schema import MultiTurn
from hybrid3d.errors import InputError, RunError
from hybrid3d.masking import mask, mask_data
from hybrid3d.vision.processor import ImageProcessor
from hybrid3d.vision.sources import NO_TOWER

log = logging.getLogger(__name__)


class Toolbox:
    """Calls tools by name. Whatever goes wrong with a call becomes its reply, but for an image.

    A reply's image that cannot be read is no fault of the model's, and fails the episode.
    """

    def __init__(self, config: MultiTurn, processor: ImageProcessor | None = None) -> None:
        self._processor = processor
        self._config = config
        self._settings = config.model_dump()
        self._file_tools: FileTools | None = None
        self._places = asyncio.Semaphore(config.max_concurrent_calls)
        self._sources: dict[str, Any] = {}  # the `FileTools` or the MCP `Server` of each tool
        self._reported: set[tuple[str, str]] = set()
        self.schemas: dict[str, dict[str, Any]] = {}

    async def load(self) -> None:
        """Fill in `schemas`, and raise an InputError if a file or a server is at fault."""
        config = self._config
        servers = []
        if config.mcp_config_path:  # This comes first, so that the pool knows the file's secrets.
            from hybrid3d.agents.mcp_servers import read_servers

            servers = read_servers(config.mcp_config_path)
        sources: list[Any] = list(servers)
        if config.tool_config_path or config.function_tool_path:
            self._file_tools = FileTools(config)
            sources.insert(0, self._file_tools)
        for source in sources:
            for schema in mask_data(await source.schemas()):
                if (name := schema["function"]["name"]) in self.schemas:
                    raise InputError(f"{SECTION}: two tools are named {name!r}")
                self.schemas[name] = schema
                self._sources[name] = source

    async def call(
        self,
        call: FunctionCall,
        offered: Collection[str],
        data: AgentData,
        run: Callable[[str, dict[str, Any]], Awaitable[Reply]] | None = None,
    ) -> Reply:
        """Make one of the model's calls, to one of the tools that its episode was `offered`.

        `run` makes a call of a tool that is not the job's, but belongs to the episode.
        """
        name = call.name
        arguments = json.loads(call.arguments)
        if name not in offered:
            reply = failure(name, "unknown_tools", f"no such tool; there are {', '.join(offered)}")
        elif not isinstance(arguments, dict):
            reply = failure(name, "broken_calls", "the arguments must be a JSON object")
        else:
            reply = await (run(name, arguments) if run else self._run(name, arguments, data))
            if reply.parts:
                reply = await self._with_images_read(name, reply)
            reply = reply._replace(text=mask(reply.text))
            self._report_the_first(name, reply)
        return reply if "truncated_replies" in reply.events else shortened(reply, self._settings)

    async def _with_images_read(self, name: str, reply: Reply) -> Reply:
        where = f"an image from the tool {name}"
        if reply.as_text and not self._processor:
            warn_once(f"{where} is left out, since {NO_TOWER}")
            return reply.as_text
        parts = await ImageReader(self._processor).parts(where, reply.parts)
        return reply._replace(parts=tuple(parts), as_text=None)

    async def _run(self, name: str, arguments: dict[str, Any], data: AgentData) -> Reply:
        seconds = self._config.tool_timeout
        try:
            async with self._places:
                return await self._sources[name].call(name, arguments, data, seconds)
        except TimeoutError:
            return failure(name, "tool_timeouts", f"it took over {seconds:g} s")
        except ConnectionError:
            return failure(name, "tool_crashes", "its process died")
        except RunError:
            raise
        except Exception as error:
            return failure(name, "tool_errors", error)

    def _report_the_first(self, name: str, reply: Reply) -> None:
        for event in reply.events:
            if (name, event) not in self._reported:
                self._reported.add((name, event))
                log.warning(f"{name} replied {reply.text!r:.300}; agent/{event} counts such calls")

    def close(self) -> None:
        """Kill the tools' processes. An MCP server ends when its task is cancelled."""
        if self._file_tools:
            self._file_tools.close()
