"""`list`, from one projection of all sessions, which each api replica keeps in memory once it is needed.

The projection only proposes sessions. Each is then read from the store and matched, so a result is never wrong.
"""
