"""The rules of a session. No I/O, no clock, no randomness.

A log is a list of *records*: public events, which have a `seq`, and private notes, which do not. `fold` turns records
into a `State`, and is the only code that changes one.

Every decision is a function of a `Step`: the state, the time and a nonce. It emits records, which are folded at once,
so decisions compose. The store writes a step's records as one commit, or throws the step away and decides again.

- `commands` decides what a caller's command does, with `validation`, `input_commands` and `queued_inputs`.
- `lifecycle` says how a log begins and ends, and `inputs` how an input does.
- `loop` moves a run on until it needs the outside world, and returns that need as an action.
- `answers`, `calls`, `outputs`, `summaries` and `shell` take the world's results back in.
- `policy` is what the engine knows of an agent, and `budgets` what a run may still use.
- `waits`, `approvals`, `timers` and `children` are what outlasts a call, and `effects` what sessions owe each other.
- `work` says what is due and who holds it.
- `prompt/` says what a model is sent; `views`, `history`, `search` and `outcomes`, what a caller is told.
"""
