"""A caller's values as the fields of a command."""

from collections.abc import Sequence
from typing import Any

from turnstream.client.values import Input, RunControls
from turnstream.protocol import commands
from turnstream.protocol.messages import Content, ImageContent, TextContent


def input_fields(input: str | Input) -> dict[str, Any]:
    if not isinstance(input, Input):
        return {"message": input}
    return {
        "message": input.text,
        "images": list(input.images) or None,
        "files": list(input.files) or None,
        "actor": input.actor,
        "metadata": input.metadata,
    }


def as_command_block(block: Content) -> TextContent | commands.Image:
    return commands.Image(data=block.data, mime_type=block.mime_type) if isinstance(block, ImageContent) else block


def prompt_fields(
    input: str | Input, controls: RunControls | None, tools: Sequence[commands.ClientTool]
) -> dict[str, Any]:
    return input_fields(input) | (vars(controls) if controls else {}) | {"tools": list(tools) or None}


def direction_fields(controls: RunControls | None) -> dict[str, Any]:
    """For a run that has begun, and so keeps its schema and its instructions."""
    return {"model": controls.model, "thinking_level": controls.thinking_level} if controls else {}
