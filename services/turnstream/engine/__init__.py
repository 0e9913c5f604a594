"""The rules of a session. No I/O, no clock, no randomness.

A log is a list of *records*: public events, which have a `seq`, and private notes, which do not. `fold` turns records
into a `State`, and is the only code that changes one.

Every decision is a function of a `Step`: the state, the time and a nonce. It emits records, which are folded at once,
so decisions compose. The store writes a step's records as one commit, or throws the step away and decides again.

Imports point down this list:

- `commands/` decides what a caller's command does, and how a log begins and ends.
- `views/` says what a caller is told.
- `loop` moves a run on until it needs the outside world, and returns that need as an action.
- `waiting/` has what outlasts a call: waits, approvals, timers and sub-agents.
- `run/` has the parts of a run, and takes the world's results back in. `run/work` says what is due and who holds it.
- `step` collects the records of one commit, and `fold/` applies them to the `state/`.
- `prompt/` says what a model is sent, and `policy` is what the engine knows of an agent.
"""
