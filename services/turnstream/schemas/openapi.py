"""The OpenAPI document of the HTTP gateway."""

import msgspec

from turnstream.protocol.commands import (
    REPLIES,
    SESSION_COMMANDS,
    Command,
    Create,
    GetTenant,
    ListAgents,
    ListFiles,
    ListSessions,
    OpenMemory,
    SetTenant,
)
from turnstream.protocol.errors import STATUS
from turnstream.protocol.http import (
    OWN_MEMORY_COMMANDS,
    DeleteFileAt,
    DescribeToken,
    GetFile,
    LogRestored,
    MessagePartial,
    Minted,
    MintToken,
    MintUserToken,
    PutFile,
    TokenInfo,
    Watch,
)
from turnstream.protocol.replies import ErrorReply
from turnstream.protocol.wire import JsonObject, Wire
from turnstream.schemas.definitions import PROTOCOL_VERSION, Definitions, summary
from turnstream.schemas.front_ends import front_end_paths

_SESSION_ID = {"$ref": "#/components/parameters/SessionId"}
_REFUSAL = {"$ref": "#/components/responses/Refusal"}


def openapi() -> JsonObject:
    types = Definitions("#/components/schemas/")
    paths: JsonObject = {
        "/v1/token": {"get": _operation("describe_token", DescribeToken, "The reply.", _json(types.ref(TokenInfo)))},
        "/v1/agents": {"get": _get(types, "agents", ListAgents)},
        "/v1/tokens": {"post": _post(types, "mint_user_token", MintUserToken, (Minted,))},
        "/v1/tenants/{tenant}": _tenant(types),
        "/v1/memories": {"post": _post(types, "open_memory", OpenMemory, REPLIES["open_memory"])},
        "/v1/sessions": {
            "get": _get(types, "list", ListSessions),
            "post": _post(types, "create", Create, REPLIES["create"]),
        },
    }
    of_session = {"events": {"get": _events(types)}, "tokens": {"post": _post(types, "mint", MintToken, (Minted,))}}
    of_session |= {name: {"post": _post(types, name, kind, REPLIES[name])} for name, kind in SESSION_COMMANDS.items()}
    paths |= {f"/v1/sessions/{{id}}/{name}": {"parameters": [_SESSION_ID], **item} for name, item in of_session.items()}
    paths |= {
        f"/v1/memory/{name}": {"post": _post(types, f"own_memory_{name}", SESSION_COMMANDS[name], REPLIES[name])}
        for name in OWN_MEMORY_COMMANDS
    }
    paths |= _files(types)
    paths |= front_end_paths(types)
    statuses = ", ".join(f"`{code}` {status}" for code, status in STATUS.items())
    refusal = _json(types.ref(ErrorReply))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "turnstream",
            "version": PROTOCOL_VERSION,
            "description": "The NATS commands over HTTP. A token is needed once TURNSTREAM_HTTP_TOKEN is set.",
        },
        "servers": [{"url": "http://127.0.0.1:8080"}],
        "security": [{"bearer": []}, {"query": []}, {}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "bearer": {
                    "type": "http",
                    "scheme": "bearer",
                    "description": "The main token, a session token, or for front ends and files a user token.",
                },
                "query": {
                    "type": "apiKey",
                    "in": "query",
                    "name": "token",
                    "description": "The same, for EventSource.",
                },
            },
            "parameters": {"SessionId": {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}},
            "responses": {
                "Refusal": {
                    "description": f"The status follows the code: {statuses}. With no valid token it is 401.",
                    "content": refusal,
                }
            },
            "schemas": types.all(),
        },
    }


def _get(types: Definitions, name: str, kind: type[Command]) -> JsonObject:
    return _operation(name, kind, "The reply.", _json(types.ref(*REPLIES[name]))) | {"parameters": _query(types, kind)}


def _post(types: Definitions, name: str, kind: type[Command], replies: tuple[type[Wire], ...]) -> JsonObject:
    required = any(field.required for field in msgspec.structs.fields(kind))
    body = {"required": required, "content": _json(types.ref(kind))}
    return _operation(name, kind, "The reply.", _json(types.ref(*replies))) | {"requestBody": body}


def _tenant(types: Definitions) -> JsonObject:
    """The path gives the `tenant`."""
    get, post = _get(types, "get_tenant", GetTenant), _post(types, "set_tenant", SetTenant, REPLIES["set_tenant"])
    get["parameters"] = [parameter for parameter in get["parameters"] if parameter["name"] != "tenant"]
    fields = {name: schema for name, schema in types.fields(SetTenant).items() if name != "tenant"}
    post["requestBody"]["content"] = _json({"type": "object", "properties": fields, "additionalProperties": False})
    name = {"name": "tenant", "in": "path", "required": True, "schema": {"type": "string"}}
    return {"parameters": [name], "get": get, "post": post}


def _files(types: Definitions) -> JsonObject:
    def header(name: str) -> JsonObject:
        return {"name": name, "in": "header", "schema": {"type": "string"}}

    def on_file(name: str, kind: type[Command], description: str, content: JsonObject) -> JsonObject:
        operation = _operation(name, kind, description, content)
        operation["responses"]["412"] = _REFUSAL
        return operation | {"parameters": [*_query(types, kind), header("If-Match"), header("If-None-Match")]}

    raw = {"*/*": {"schema": {"type": "string", "format": "binary"}}}
    etag = {"ETag": {"description": "The file's hash, in quotes.", "schema": {"type": "string"}}}
    get = on_file("get_file", GetFile, "The bytes, as an attachment.", raw)
    get["parameters"] += [header("Range"), header("If-Range")]
    get["responses"]["206"] = {"description": "The range that was asked for.", "content": raw}
    get["responses"]["304"] = {"description": "The caller has this version."}
    put = on_file("put_file", PutFile, "The reply.", _json(types.ref(*REPLIES["write_file"])))
    get["responses"]["200"]["headers"] = put["responses"]["200"]["headers"] = etag
    path = {"name": "path", "in": "path", "required": True, "schema": {"type": "string"}}
    listing = _get(types, "list_files", ListFiles) | {"operationId": "get_files"}
    return {
        "/v1/sessions/{id}/files": {"parameters": [_SESSION_ID], "get": listing},
        "/v1/sessions/{id}/files/{path}": {
            "parameters": [_SESSION_ID, path | {"description": "Without its first `/`."}],
            "get": get,
            "put": put | {"requestBody": {"required": True, "content": raw}},
            "delete": on_file("delete_file_at", DeleteFileAt, "It is deleted.", _json({"type": "object"})),
        },
    }


def _events(types: Definitions) -> JsonObject:
    data = {"anyOf": [types.logged_event(), types.live_event(), types.ref(MessagePartial), types.ref(LogRestored)]}
    description = "Unnamed server-sent events. The schema is that of each one's `data`; logged ones have `id: seq`."
    resume = {
        "name": "Last-Event-ID",
        "in": "header",
        "description": "Outranks `after`.",
        "schema": {"type": "integer"},
    }
    operation = _operation("watch", Watch, description, {"text/event-stream": {"schema": data}})
    return operation | {"parameters": [*_query(types, Watch), resume]}


def _operation(name: str, kind: type[Command], description: str, content: JsonObject) -> JsonObject:
    responses = {"200": {"description": description, "content": content}, "default": _REFUSAL}
    return {"operationId": name, "summary": summary(kind), "responses": responses}


def _query(types: Definitions, kind: type[Command]) -> list[JsonObject]:
    return [
        {"name": name, "in": "query"} | ({"content": _json(schema)} if name == "metadata" else {"schema": schema})
        for name, schema in types.fields(kind).items()
    ]


def _json(schema: JsonObject) -> JsonObject:
    return {"application/json": {"schema": schema}}
