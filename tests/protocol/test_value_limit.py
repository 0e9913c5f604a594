import json
import random
import tracemalloc

import pytest

from turnstream import CommandError
from turnstream.protocol.wire import parse_object


def some_json(rng, depth=0):
    def text():
        return "".join(rng.choices('a,[]{}"\\é', k=rng.randrange(8)))

    size = range(rng.randrange(5))
    match rng.randrange(4 if depth < 3 else 2):
        case 0:
            return text()
        case 1:
            return 1
        case 2:
            return [some_json(rng, depth + 1) for _ in size]
    return {text(): some_json(rng, depth + 1) for _ in size}


def values_in(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(values_in, items))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_counted_exactly_whatever_the_strings_hold(monkeypatch, encoding):
    rng = random.Random(1)
    for _ in range(300):
        value = {"a": some_json(rng), "b": some_json(rng)}
        data = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(encoding)

        monkeypatch.setattr("turnstream.protocol.wire.MAX_JSON_VALUES", values_in(value))
        assert parse_object(data) == value
        monkeypatch.setattr("turnstream.protocol.wire.MAX_JSON_VALUES", values_in(value) - 1)
        with pytest.raises(CommandError, match="values"):
            parse_object(data)


@pytest.mark.parametrize("item", [b"[],", b"{},", b'"",', b"1,"])
def test_millions_of_values_are_refused_before_they_are_built(item):
    data = b'{"a":[' + item * 3_000_000 + b"1]}"
    tracemalloc.start()
    try:
        with pytest.raises(CommandError) as refusal:
            parse_object(data)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert refusal.value.code == "too_large"
    assert peak_bytes < 4 * len(data)
