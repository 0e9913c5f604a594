"""Uploads that `before_log` has yet to see are encrypted, with a key that only their sender has.

The key is a part of the name that the sender is given for the upload. So any api replica can go on with it, and the
store never holds what would make it readable.
"""

from hashlib import sha256

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from turnstream.protocol.errors import CommandError
from turnstream.store.names import nonce

EXTRA_BYTES = SecretBox.NONCE_SIZE + SecretBox.MACBYTES
_KEY_CHARS = 26  # 130 bits.


def with_new_key(name: str) -> str:
    return f"{name}_{nonce(_KEY_CHARS)}"


class Seal:
    """Made from an upload's name as its sender knows it. If the name has no key, the bytes are stored as they are."""

    def __init__(self, given_name: str) -> None:
        self.name, _, key = given_name.partition("_")
        self._box = SecretBox(sha256(key.encode()).digest()) if key else None

    def __bool__(self) -> bool:
        return self._box is not None

    def close(self, data: bytes) -> bytes:
        return bytes(self._box.encrypt(data)) if self._box else data

    def open(self, data: bytes) -> bytes:
        try:
            return self._box.decrypt(data) if self._box else data
        except CryptoError:
            raise CommandError("not_found", "No upload has this name. Give it exactly as it was answered.") from None
