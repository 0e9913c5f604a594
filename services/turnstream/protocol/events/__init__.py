"""Every event, and reading one from JSON. The events are those of the pi coding agent's protocol, and turnstream's own.

An event is declared in the file of its topic: its type, its format (`formats.py`) and what customers are shown of it
(`views.py`). The union that ends each file names it for type checkers, and all else is derived from that.
The star imports save a second list. They make nothing public: `turnstream/events.py` does that.
"""

# ruff: noqa: F403, F405
from typing import cast, get_args

import msgspec

from turnstream.protocol.events.base import *
from turnstream.protocol.events.context import *
from turnstream.protocol.events.files import *
from turnstream.protocol.events.inputs import *
from turnstream.protocol.events.runs import *
from turnstream.protocol.events.session import *
from turnstream.protocol.events.waits import *
from turnstream.protocol.tolerant import read, read_unknown
from turnstream.protocol.wire import JsonObject

# The unknown events are left out of these unions, so that a program that tells the known ones apart keeps its types.
AnyLoggedEvent = AnyContextEvent | AnyFileEvent | AnyInputEvent | AnyRunEvent | AnySessionEvent | AnyWaitEvent
AnyEvent = AnyLoggedEvent | AnyLiveEvent

EVENT_TYPES: dict[str, type[AnyEvent]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}


def typed_event(fields: JsonObject) -> AnyEvent:
    """The event that a JSON object holds. It is an unknown one if this version lacks its type, or cannot read it."""
    if kind := EVENT_TYPES.get(fields["type"]):
        try:
            return read(fields, kind)
        except msgspec.ValidationError:
            pass
    return cast(AnyEvent, read_unknown(fields, UnknownEvent if "seq" in fields else UnknownLiveEvent))
