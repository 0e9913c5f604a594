import pytest

from turnstream.providers import ModelError
from turnstream.providers.http.sse import MAX_FRAME_BYTES, FrameSplitter


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_frames_are_the_same_wherever_the_network_cuts_them(end):
    stream = "\ufeffevent: a\ndata: é\u2028\u0085x\n\n: comment\n\nid: 1\ndata:1\ndata:2\n\n".replace(
        "\n", end
    ).encode()
    for size in range(1, len(stream) + 1):
        splitter = FrameSplitter()
        frames = [
            frame for start in range(0, len(stream), size) for frame in splitter.feed(stream[start : start + size])
        ]
        assert frames == [(b"a", "é\u2028\u0085x".encode()), (b"", b"1\n2")]


@pytest.mark.parametrize("piece", [b"x" * 1_000_000, b"data: " + b"x" * 1_000_000 + b"\n"], ids=["line", "lines"])
def test_an_endless_frame_is_refused(piece):
    splitter = FrameSplitter()
    with pytest.raises(ModelError, match="frame"):
        for _ in range(MAX_FRAME_BYTES // 1_000_000 + 1):
            splitter.feed(piece)
