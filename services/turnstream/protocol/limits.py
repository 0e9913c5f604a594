"""The limits that callers can meet. Past one, a command is refused as `too_large`."""

MAX_REQUEST_BYTES = 32_000_000
MAX_TEXT_CHARS = 8_000_000
MAX_IMAGE_BYTES = 5_500_000
MAX_IMAGES = 20
MAX_RESULT_BYTES = 16_000_000
MAX_METADATA_BYTES = 16_384
MAX_NAME_CHARS = 512
MAX_NESTING = 64
MAX_JSON_VALUES = 500_000
MAX_QUEUED_INPUTS = 1_000
MAX_QUEUED_BYTES = 32_000_000
MAX_PAGE = 1_000
MAX_WAIT_S = 3_600

# Headers count toward the server's max_payload, and nats-py does not check them.
HEADER_ROOM_BYTES = 4_096
