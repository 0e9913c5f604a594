"""What a log folds to. `session` has the `State`, and `run` and `tree` have its larger parts.

Each step works on a shallow copy, so every container here is replaced rather than changed. The context alone is
appended to, and copied with the state.
"""

from turnstream.engine.state.run import NO_USAGE as NO_USAGE
from turnstream.engine.state.run import Call as Call
from turnstream.engine.state.run import EndedCall as EndedCall
from turnstream.engine.state.run import EndedCalls as EndedCalls
from turnstream.engine.state.run import Input as Input
from turnstream.engine.state.run import Meaning as Meaning
from turnstream.engine.state.run import MemoryChange as MemoryChange
from turnstream.engine.state.run import MemoryLook as MemoryLook
from turnstream.engine.state.run import Resolution as Resolution
from turnstream.engine.state.run import Run as Run
from turnstream.engine.state.run import ValueForm as ValueForm
from turnstream.engine.state.run import wait_id_of as wait_id_of
from turnstream.engine.state.session import EndedWait as EndedWait
from turnstream.engine.state.session import Entry as Entry
from turnstream.engine.state.session import Hook as Hook
from turnstream.engine.state.session import Lane as Lane
from turnstream.engine.state.session import PendingHook as PendingHook
from turnstream.engine.state.session import Remembered as Remembered
from turnstream.engine.state.session import RequestPart as RequestPart
from turnstream.engine.state.session import Search as Search
from turnstream.engine.state.session import Shell as Shell
from turnstream.engine.state.session import State as State
from turnstream.engine.state.session import Summary as Summary
from turnstream.engine.state.tree import Child as Child
from turnstream.engine.state.tree import Effect as Effect
from turnstream.engine.state.tree import EffectBody as EffectBody
from turnstream.engine.state.tree import Limits as Limits
from turnstream.engine.state.tree import Permit as Permit
from turnstream.engine.state.tree import PermitStatus as PermitStatus
from turnstream.engine.state.tree import PlannedCall as PlannedCall
from turnstream.engine.state.tree import Report as Report
from turnstream.engine.state.tree import SendCommand as SendCommand
from turnstream.engine.state.tree import Spawn as Spawn
from turnstream.engine.state.tree import Task as Task
from turnstream.engine.state.tree import Verdict as Verdict
