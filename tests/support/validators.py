"""What the vendors refuse. `validate(api, body)` raises AssertionError for a request that theirs would answer with 400.

Field names follow the request types of the official SDKs. The other rules are the vendors' documented ones, or
those of servers that speak the same dialect. This file shares no code with the providers that it checks.
"""

import base64
import binascii
import json
import re

IMAGE_TYPES = {"image/jpeg", "image/png", "image/gif", "image/webp"}
OPENAI_EFFORTS = {"none", "minimal", "low", "medium", "high", "xhigh", "max"}
ANTHROPIC_EFFORTS = {"low", "medium", "high", "xhigh", "max"}


def validate(api, body):
    try:
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
        {"anthropic-messages": anthropic, "openai-chat": chat, "openai-responses": responses}[api](body)
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        raise AssertionError(f"malformed request: {error!r}") from error


def require(condition, fault):
    if not condition:
        raise AssertionError(fault)


def fields(item, required, optional=""):
    required, optional = set(required.split()), set(optional.split())
    require(not required - item.keys(), f"missing fields {sorted(required - item.keys())}")
    require(not item.keys() - required - optional, f"unknown fields {sorted(item.keys() - required - optional)}")


def text(value):
    require(isinstance(value, str) and value.strip(), "text must not be empty or only whitespace")


def items(value):
    require(isinstance(value, list) and value, "a list must not be empty")
    return value


def count(value, least=1):
    require(type(value) is int and value >= least, f"{value!r} is not an integer of at least {least}")


def name(value, longest=64):
    require(re.fullmatch(rf"[A-Za-z0-9_-]{{1,{longest}}}", value), f"{value!r} is not a valid name or id")


def image(media_type, data):
    require(media_type in IMAGE_TYPES, f"unsupported image type {media_type}")
    try:
        require(base64.b64decode(data, validate=True), "empty image")
    except binascii.Error:
        raise AssertionError("an image is not base64") from None


def image_url(url):
    match = re.fullmatch(r"data:([^;]*);base64,(.*)", url, re.DOTALL)
    require(match, "not a data URL")
    image(*match.groups())


def arguments(value):
    require(isinstance(json.loads(value), dict), "arguments must be a JSON object")


def tools(definitions, schema_field):
    require(len({tool["name"] for tool in definitions}) == len(definitions), "tool names must be unique")
    for tool in definitions:
        name(tool["name"])
        schema = tool[schema_field]
        require(schema.get("type") == "object" and "properties" in schema, "a tool's schema must be an object's")
        require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, "no oneOf, anyOf or allOf at the top of a schema")


def version(family, model):
    match = re.match(rf"{family}-(?:[a-z]+-)?(\d)(?:[.-](\d)(?!\d))?", model)
    return (int(match[1]), int(match[2] or 0)) if match else None


class Pairing:
    """Every call has an id of its own and exactly one result, before anything else is said."""

    def __init__(self):
        self.seen, self.open = set(), set()

    def call(self, call_id, tool_name):
        require(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id), f"the tool call id {call_id!r} has an invalid format")
        name(tool_name)
        require(call_id not in self.seen, f"call id {call_id} is used twice")
        self.seen.add(call_id)
        self.open.add(call_id)

    def result(self, call_id):
        require(call_id in self.open, f"the result for {call_id} answers no open call")
        self.open.remove(call_id)

    def settled(self):
        require(not self.open, f"calls {sorted(self.open)} have no result")


def anthropic(body):
    optional = "stream system tools tool_choice thinking output_config metadata temperature top_p"
    fields(body, "model max_tokens messages", optional)
    text(body["model"])
    count(body["max_tokens"])
    marked = []
    if "tools" in body:
        tools(items(body["tools"]), "input_schema")
        for tool in body["tools"]:
            fields(tool, "name input_schema", "description cache_control")
            marked.append(tool)
    for block in items(anthropic_blocks(body["system"])) if "system" in body else []:
        anthropic_block(block, {"text"})
        marked.append(block)

    messages, pairing = items(body["messages"]), Pairing()
    require(messages[0]["role"] == "user", "the first message must be the user's")
    require(messages[-1]["role"] == "user", "the last message must be the user's")
    for message in messages:
        fields(message, "role content")
        blocks = items(anthropic_blocks(message["content"]))
        marked += blocks
        if message["role"] == "assistant":
            pairing.settled()
            require("thinking" not in blocks[-1]["type"], "an assistant message cannot end with thinking")
            for block in blocks:
                anthropic_block(block, {"text", "thinking", "redacted_thinking", "tool_use"})
                if block["type"] == "tool_use":
                    pairing.call(block["id"], block["name"])
        else:
            require(message["role"] == "user", f"unknown role {message['role']}")
            for block in blocks:
                anthropic_block(block, {"text", "image", "document", "tool_result"})
                pairing.result(block["tool_use_id"]) if block["type"] == "tool_result" else pairing.settled()
            pairing.settled()
    require("tools" in body or not pairing.seen, "tool_use blocks need `tools`")
    marks = [item["cache_control"] for item in marked if "cache_control" in item]
    require(len(marks) <= 4 and all(mark == {"type": "ephemeral"} for mark in marks), "bad cache_control marks")
    anthropic_thinking(body)


def anthropic_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def pdf_url(url):
    require(url.startswith("data:application/pdf;base64,JVBERi"), "a file must be a PDF")


def anthropic_block(block, allowed):
    require(block["type"] in allowed, f"a {block['type']} block is not allowed here")
    match block["type"]:
        case "text":
            fields(block, "type text", "cache_control")
            text(block["text"])
        case "image":
            fields(block, "type source", "cache_control")
            fields(block["source"], "type media_type data")
            image(block["source"]["media_type"], block["source"]["data"])
        case "document":
            fields(block, "type source", "title cache_control")
            fields(block["source"], "type media_type data")
            pdf_url(f"data:{block['source']['media_type']};base64,{block['source']['data']}")
        case "thinking":
            fields(block, "type thinking signature")
            text(block["signature"])
        case "redacted_thinking":
            fields(block, "type data")
            text(block["data"])
        case "tool_use":
            fields(block, "type id name input", "cache_control")
            require(isinstance(block["input"], dict), "a call's input must be an object")
        case "tool_result":
            fields(block, "type tool_use_id", "content is_error cache_control")
            content = anthropic_blocks(block.get("content", []))
            require(content or not block.get("is_error"), "an error result cannot be empty")
            for inner in content:
                anthropic_block(inner, {"text"} if block.get("is_error") else {"text", "image"})


def anthropic_thinking(body):
    if "output_config" in body:
        fields(body["output_config"], "effort")
        require(body["output_config"]["effort"] in ANTHROPIC_EFFORTS, "unknown effort")
    if "thinking" not in body:
        return
    thinking, claude = body["thinking"], version("claude", body["model"])
    if thinking["type"] == "adaptive":
        fields(thinking, "type", "display")
        require(not claude or claude >= (4, 6), "this model has no adaptive thinking")
        return
    require(thinking["type"] == "enabled", "the newest models refuse this thinking type")
    fields(thinking, "type budget_tokens", "display")
    require(not claude or claude < (4, 7), "this model has only adaptive thinking")
    require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens must be in [1024, max_tokens)")
    openings = []
    for message in body["messages"]:
        if message["role"] == "assistant":
            kinds = [block["type"] for block in anthropic_blocks(message["content"])]
            openings = [*openings, kinds[0]] if "tool_use" in kinds else []
    require(not openings or any("thinking" in kind for kind in openings), "the tool loop must start with thinking")


def chat(body):
    optional = "stream stream_options max_completion_tokens max_tokens reasoning_effort tools temperature top_p"
    fields(body, "model messages", optional)
    text(body["model"])
    require(not {"max_tokens", "max_completion_tokens"} <= body.keys(), "give one output limit")
    require("max_tokens" not in body or not re.match(r"o\d|gpt-5", body["model"]), "use max_completion_tokens")
    count(body.get("max_completion_tokens", body.get("max_tokens", 1)))
    require(body.get("reasoning_effort", "low") in OPENAI_EFFORTS, "unknown effort")
    require("stream_options" not in body or body.get("stream"), "stream_options needs stream")
    if "tools" in body:
        for tool in items(body["tools"]):
            fields(tool, "type function")
            fields(tool["function"], "name parameters", "description strict")
        tools([tool["function"] for tool in body["tools"]], "parameters")
        if (version("gpt", body["model"]) or (0, 0)) >= (5, 4):
            require(body.get("reasoning_effort") == "none", "this model takes tools only with effort none")

    pairing = Pairing()
    for position, message in enumerate(items(body["messages"])):
        if message["role"] == "tool":
            fields(message, "role tool_call_id content")
            text(message["content"])
            pairing.result(message["tool_call_id"])
            continue
        pairing.settled()
        if message["role"] == "assistant":
            chat_answer(message, pairing, body["model"])
            continue
        fields(message, "role content", "name")
        require(message["role"] == "user" or (message["role"], position) == ("system", 0), "a misplaced role")
        for part in items(anthropic_blocks(message["content"])):
            require(part["type"] in ("text", "image_url", "file"), f"unknown part {part['type']}")
            fields(part, f"type {part['type']}")
            if part["type"] == "file":
                fields(part["file"], "filename file_data")
                pdf_url(part["file"]["file_data"])
                continue
            text(part["text"]) if part["type"] == "text" else image_url(part["image_url"]["url"])
    pairing.settled()
    require(body["messages"][-1]["role"] in ("user", "tool"), "the last message must be the user's or a tool's")


def chat_answer(message, pairing, model):
    fields(message, "role", "content tool_calls reasoning_content reasoning reasoning_details")
    if "tool_calls" not in message or message.get("content") is not None:
        text(message.get("content"))
    for position, call in enumerate(items(message["tool_calls"]) if "tool_calls" in message else []):
        fields(call, "id type function", "extra_content")
        fields(call["function"], "name arguments")
        arguments(call["function"]["arguments"])
        pairing.call(call["id"], call["function"]["name"])
        if model.startswith("gemini-3") and position == 0:
            text(call["extra_content"]["google"]["thought_signature"])


def responses(body):
    fields(body, "model input", "stream store max_output_tokens include reasoning instructions tools temperature top_p")
    text(body["model"])
    count(body.get("max_output_tokens", 16), 16)
    if "reasoning" in body:
        fields(body["reasoning"], "", "effort summary context")
        require(body["reasoning"].get("effort", "low") in OPENAI_EFFORTS, "unknown effort")
    if "tools" in body:
        for tool in items(body["tools"]):
            fields(tool, "type name parameters strict", "description")
        tools(body["tools"], "parameters")

    pairing, entries = Pairing(), items(body["input"])
    for item, following in zip(entries, [*entries[1:], None], strict=True):
        match item.get("type", "message"), item.get("role"):
            case "message", "user":
                fields(item, "role content", "type")
                pairing.settled()
                responses_parts(item["content"])
            case "message", "system":
                fields(item, "role content", "type")
                text(item["content"])
            case "message", "assistant":
                fields(item, "role content", "type phase")
                require(item.get("phase") in (None, "commentary", "final_answer"), "unknown phase")
                text(item["content"])
                require(following, "the last item must be the user's or a tool's")
            case "function_call", None:
                fields(item, "type call_id name arguments")
                arguments(item["arguments"])
                pairing.call(item["call_id"], item["name"])
            case "function_call_output", None:
                fields(item, "type call_id output")
                responses_parts(item["output"])
                pairing.result(item["call_id"])
            case "reasoning", None:
                fields(item, "type id summary", "encrypted_content content")
                found = body.get("store", True) or item.get("encrypted_content") or item.get("content")
                require(found, f"item {item['id']} is not stored")
                leads_on = following and following.get("role") != "user" and "output" not in following
                require(leads_on, "a reasoning item needs the item that followed it")
            case unknown:
                raise AssertionError(f"unknown item {unknown}")
    pairing.settled()


def responses_parts(content):
    for part in items([{"type": "input_text", "text": content}] if isinstance(content, str) else content):
        if part["type"] == "input_text":
            fields(part, "type text")
            text(part["text"])
        elif part["type"] == "input_file":
            fields(part, "type filename file_data")
            pdf_url(part["file_data"])
        else:
            require(part["type"] == "input_image", f"unknown part {part['type']}")
            fields(part, "type image_url detail")
            image_url(part["image_url"])
