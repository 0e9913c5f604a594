"""The OpenAPI paths of the routes for front ends. What another protocol defines is named here, and not repeated."""

from turnstream.protocol.ai_sdk import ROUTES, ChatRequest, Rating
from turnstream.protocol.wire import JsonObject
from turnstream.schemas.definitions import Definitions, summary

_BASE = "/v1/agents/{agent}"
_OBJECT = {"type": "object"}
_JSON = {"application/json": {"schema": _OBJECT}}
_STREAM = {"text/event-stream": {"schema": _OBJECT}}
_A2A_VERSION = {"name": "A2A-Version", "in": "header", "required": True, "schema": {"type": "string", "enum": ["1.0"]}}
_A2A_OPERATIONS = [
    ("post", "/message:send", "SendMessage", _JSON),
    ("post", "/message:stream", "SendStreamingMessage", _STREAM),
    ("get", "/tasks", "ListTasks", _JSON),
    ("get", "/tasks/{task}", "GetTask", _JSON),
    ("post", "/tasks/{task}:cancel", "CancelTask", _JSON),
    ("post", "/tasks/{task}:subscribe", "SubscribeToTask", _STREAM),
]


def front_end_paths(types: Definitions) -> JsonObject:
    paths = _ai_sdk(types, "ai-sdk") | _ai_sdk(types, "ai-sdk-7") | _ai_sdk(types, "ai-sdk-7.1") | _ag_ui() | _a2a()
    paths |= {f"/{route}/{{chat}}/rate": {"post": _rate(types, route)} for route in ROUTES}
    return {_BASE + path: {"parameters": _path_parameters(_BASE + path), **item} for path, item in paths.items()}


def _rate(types: Definitions, route: str) -> JsonObject:
    refusal = {"description": "Why it was refused.", "content": {"text/plain": {"schema": {"type": "string"}}}}
    name = f"{route.replace('-', '_').replace('.', '_')}_rate"
    return _operation(name, summary(Rating), "It is logged.", _JSON, refusal) | _body(types.ref(Rating))


def _ai_sdk(types: Definitions, route: str) -> JsonObject:
    def operation(name: str, what: str, reply: str, content: JsonObject) -> JsonObject:
        refusal = {"description": "Why it was refused.", "content": {"text/plain": {"schema": {"type": "string"}}}}
        return _operation(f"{route.replace('-', '_').replace('.', '_')}_{name}", what, reply, content, refusal)

    chunks = "The AI SDK's UI message stream."
    resume = operation("stream", "Replay the answer in progress, and follow it.", chunks, _STREAM)
    resume["responses"]["204"] = {"description": "No answer is in progress."}
    finished = {"name": "finished", "in": "query", "schema": {"type": "boolean"}}
    resume["parameters"] = [finished | {"description": "Replay the last answer even if it has ended."}]
    send = operation("send", summary(ChatRequest), chunks, _STREAM) | _body(types.ref(ChatRequest))
    messages = {"application/json": {"schema": {"type": "array", "items": _OBJECT}}}
    load = operation("messages", "A page of the chat: the latest, unless `before` is given.", "UIMessages.", messages)
    cursor = {"schema": {"type": "integer", "minimum": 1}}
    load["parameters"] = [
        cursor | {"name": "before", "in": "query", "description": "The last page's Turnstream-Before."}
    ]
    load["responses"]["200"]["headers"] = {
        "Turnstream-Before": cursor | {"description": "There may be earlier messages."}
    }
    return {
        f"/{route}": {"post": send},
        f"/{route}/{{chat}}/stream": {"get": resume},
        f"/{route}/{{chat}}/messages": {"get": load},
        f"/{route}/{{chat}}/stop": {"post": operation("stop", "Stop the answer in progress.", "It stopped.", _JSON)},
    }


def _ag_ui() -> JsonObject:
    refusal = {"description": "A RUN_ERROR event.", "content": _JSON}
    run = _operation("ag_ui", "One run of AG-UI 1.0.", "Its events, or RUN_STARTED and RUN_ERROR.", _STREAM, refusal)
    given = {"description": "A RunAgentInput.", "required": ["threadId", "runId", "messages"]}
    return {"/ag-ui": {"post": run | _body(_OBJECT | given)}}


def _a2a() -> JsonObject:
    refusal = {"description": "An error, in the form of the binding.", "content": _JSON}
    rpc = _operation("a2a", "A2A 1.0 over JSON-RPC.", "A result or an error.", _JSON | _STREAM, refusal)
    card = _operation("a2a_card", "The agent's A2A card.", "An AgentCard.", _JSON, refusal)
    paths = {
        "/a2a": {"post": rpc | _body(_OBJECT) | {"parameters": [_A2A_VERSION]}},
        "/a2a/.well-known/agent-card.json": {"get": card},
    }
    for method, path, name, content in _A2A_OPERATIONS:
        operation = _operation(f"a2a_{name}", f"{name} of A2A 1.0 over HTTP+JSON.", "The reply.", content, refusal)
        body = _body(_OBJECT) if path.startswith("/message") else {}
        paths[f"/a2a{path}"] = {method: operation | body | {"parameters": [_A2A_VERSION]}}
    return paths


def _operation(name: str, what: str, reply: str, content: JsonObject, refusal: JsonObject) -> JsonObject:
    responses = {"200": {"description": reply, "content": content}, "default": refusal}
    return {"operationId": name, "summary": what, "tags": ["front ends"], "responses": responses}


def _body(schema: JsonObject) -> JsonObject:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _path_parameters(path: str) -> list[JsonObject]:
    names = [name for name in ("agent", "chat", "task") if f"{{{name}}}" in path]
    return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
