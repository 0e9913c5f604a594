"""Reading a conversation that another program has kept.

`libraries.py` turns each library's messages into chat messages, `blocks.py` reads their content, and `history.py`
pairs calls with results. Every form names its own types, so a history needs no label, and may mix them.

SDKs dump many fields that are null or of no use here, so unknown fields are ignored. Content is never dropped: what
has no place in a session is refused, with the index of its message.
"""
