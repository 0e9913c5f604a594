"""Server-sent events, split on bytes: as text, U+2028 and U+0085 inside JSON would count as line ends."""

from codecs import BOM_UTF8

from turnstream.providers.errors import ModelError

MAX_FRAME_BYTES = 16_000_000


class FrameSplitter:
    def __init__(self) -> None:
        self._unfinished_line = bytearray()
        self._after_cr = False
        self._event = b""
        self._data: list[bytes] = []
        self._data_bytes = 0

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """The event name and the data of each frame that this chunk completes."""
        lines = (chunk.removeprefix(b"\n") if self._after_cr else chunk).splitlines()
        self._after_cr = chunk.endswith(b"\r")
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest

        frames = []
        for line in lines:
            if not line:
                if self._data_bytes > MAX_FRAME_BYTES:
                    raise _too_large()
                if data := b"\n".join(self._data).strip():
                    frames.append((self._event, data))
                self._event, self._data, self._data_bytes = b"", [], 0
                continue
            name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if name in (b"data", b"error"):
                self._data.append(value)
                self._data_bytes += len(line)
                if name == b"error":  # Older llama.cpp builds report a failure in a field of this name.
                    self._event = name
            elif name == b"event":
                self._event = value.strip()
        if self._data_bytes + len(self._unfinished_line) > MAX_FRAME_BYTES:
            raise _too_large()
        return frames


def _too_large() -> ModelError:
    return ModelError(
        "final", f"The model server sent a frame of over {MAX_FRAME_BYTES:,} bytes. Check the model's base_url."
    )
