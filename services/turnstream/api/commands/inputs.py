"""Whether a session has ever had an input."""

from contextlib import aclosing

from turnstream.protocol.messages import UserMessage
from turnstream.store.log.session_log import SessionLog


async def has_input(log: SessionLog, input_id: str) -> bool:
    """The log is read only for an input that is not in the context, as after a compaction or a rewind."""
    messages = (entry.message for entry in log.state.context)
    if any(isinstance(message, UserMessage) and message.input_id == input_id for message in messages):
        return True
    async with aclosing(log.chain.batches(1, log.length)) as batches:
        async for batch in batches:
            records = (record for commit in await log.chain.unpack(batch) for record in commit.records)
            inputs = (record["message"] for record in records if record["type"] in _BRING_INPUTS)
            if any(message.get("inputId") == input_id for message in inputs):
                return True
    return False


_BRING_INPUTS = ("input_accepted", "message_imported")
