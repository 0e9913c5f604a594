"""The fields of a message whose shape is not known yet."""

from turnstream.protocol.wire import JsonObject, encode


class Unusable(Exception):
    pass


def text_in(fields: JsonObject, *names: str, default: str | None = None) -> str:
    """The first of these fields that is set. Libraries, and their versions, name the same thing differently."""
    value = next((fields[name] for name in names if fields.get(name) not in (None, "")), default)
    if not isinstance(value, str):
        raise Unusable(f"`{names[0]}` must be text")
    return value


def object_in(fields: JsonObject, name: str) -> JsonObject:
    if not isinstance(value := fields.get(name), dict):
        raise Unusable(f"`{name}` must be an object")
    return value


def objects_in(fields: JsonObject, name: str) -> list[JsonObject]:
    values = fields.get(name) or []
    if not (isinstance(values, list) and all(isinstance(value, dict) for value in values)):
        raise Unusable(f"`{name}` must be a list of objects")
    return values


def parts_of(content: object) -> list[JsonObject]:
    items = [] if content is None else [content] if isinstance(content, str) else content
    if not (isinstance(items, list) and all(isinstance(item, dict | str) for item in items)):
        raise Unusable("`content` must be text, or a list of blocks")
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()
