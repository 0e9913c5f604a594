"""What a log folds to. `session` has the `State`, and `run` and `tree` have its larger parts.

Each step works on a shallow copy, so every container here is replaced rather than changed. The context alone is
appended to, and copied with the state.
"""

# ruff: noqa: F403
from turnstream.engine.state.run import *
from turnstream.engine.state.session import *
from turnstream.engine.state.tree import *
