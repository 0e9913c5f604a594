"""Every command. Each is declared by `@command` in the file of its topic, and these tables are derived from that.

The star imports save a second list of them. None of these names is public.
"""

# ruff: noqa: F403, F405
from turnstream.protocol.commands.base import *
from turnstream.protocol.commands.files import *
from turnstream.protocol.commands.root import *
from turnstream.protocol.commands.runs import *
from turnstream.protocol.commands.session import *
from turnstream.protocol.commands.unlogged import *
from turnstream.protocol.commands.waits import *

ROOT_COMMANDS = {name: declared.kind for name, declared in COMMANDS.items() if declared.root}
SESSION_COMMANDS = {name: declared.kind for name, declared in COMMANDS.items() if not declared.root}
READ_ONLY_COMMANDS = frozenset(name for name, declared in COMMANDS.items() if declared.read_only)
REPLIES = {name: declared.replies for name, declared in COMMANDS.items()}
