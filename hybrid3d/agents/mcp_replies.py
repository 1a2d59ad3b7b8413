"""Turns the result of an MCP tool, whatever its parts, into what the model reads and sees."""

import base64
import codecs
import json
from email.message import Message

from mcp import Client, MCPError
from mcp.types import (
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    ResourceLink,
    TextContent,
    TextResourceContents,
)

from hybrid3d.agents.pictures import Part, encoded_part
from hybrid3d.agents.replies import Reply, failure
from hybrid3d.chat.messages import text_part

MOST_LINKS_READ = 8  # More links than this are a listing, which the files' text would bury.
BINARY_TYPES = "image/", "audio/", "video/", "font/", "application/pdf", "application/zip"


async def to_reply(name: str, result: CallToolResult, client: Client) -> Reply:
    """Return a result's text and images. Any other part is named in its place."""
    links = sum(isinstance(part, ResourceLink) for part in result.content)
    reader = client if links <= MOST_LINKS_READ else None
    texts = [await _text_of(part, reader) for part in result.content]
    as_text = _text_reply(name, result, texts)
    pictures = list(map(_picture_in, result.content))
    if not any(pictures):
        return as_text
    parts = [
        picture or text_part(_left_out(part) if text is None else text)
        for part, text, picture in zip(result.content, texts, pictures, strict=True)
    ]
    return Reply.of(parts)._replace(events=_events(result), as_text=as_text)


def _picture_in(part: ContentBlock) -> Part | None:
    match part:
        case ImageContent(data=data, mime_type=kind):
            return encoded_part(data, kind)
        case EmbeddedResource(resource=BlobResourceContents(blob=data, mime_type=kind)):
            return encoded_part(data, kind)
    return None


def _text_reply(name: str, result: CallToolResult, texts: list[str | None]) -> Reply:
    if all(text is None for text in texts):
        if result.structured_content is not None:
            return _reply(json.dumps(result.structured_content, ensure_ascii=False), result)
        if texts:
            return failure(name, "tool_errors", "its reply has no part that the model can read")
    pairs = zip(result.content, texts, strict=True)
    lines = [_left_out(part) if text is None else text for part, text in pairs]
    return _reply("\n".join(lines), result)


def _reply(text: str, result: CallToolResult) -> Reply:
    return Reply(text, 0.0, _events(result))


def _events(result: CallToolResult) -> tuple[str, ...]:
    return ("tool_errors",) if result.is_error else ()


def _left_out(part: ContentBlock) -> str:
    what = part.resource.uri if isinstance(part, EmbeddedResource) else part.type
    return f"[{what}: left out, because it is not text]"


async def _text_of(part: ContentBlock, reader: Client | None) -> str | None:
    if isinstance(part, TextContent):
        return part.text
    if isinstance(part, EmbeddedResource):
        return _text_of_resource(part.resource)
    if isinstance(part, ResourceLink):
        link = f"[{part.name}]({part.uri}) {part.description or ''}".rstrip()
        return "\n".join([link, *await _linked_texts(part, reader)])
    return None


async def _linked_texts(link: ResourceLink, reader: Client | None) -> list[str]:
    """Ask the server for a linked resource. The address itself is never fetched."""
    if reader is None or _is_binary(link.mime_type):
        return []
    try:
        found = await reader.read_resource(link.uri, cache_mode="bypass")
    except MCPError:  # A server need not serve what it links to.
        return []
    return [text for each in found.contents if (text := _text_of_resource(each))]


def _is_binary(mime_type: str | None) -> bool:
    kind = mime_type or ""
    return kind.startswith(BINARY_TYPES) and "+xml" not in kind


def _text_of_resource(resource: TextResourceContents | BlobResourceContents) -> str | None:
    """Return a resource's text, also if it is sent as bytes, or None if it is no text."""
    if isinstance(resource, TextResourceContents):
        return resource.text
    if _is_binary(resource.mime_type):
        return None
    header = Message()
    header["Content-Type"] = resource.mime_type or "application/octet-stream"
    errors = "replace" if header.get_content_maintype() == "text" else "strict"
    try:
        data = base64.b64decode(resource.blob)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = header.get_content_charset("utf-16" if is_utf16 else "utf-8-sig")
        text = data.decode(encoding, errors)
    except (ValueError, LookupError):
        return None
    return None if "\0" in text else text
