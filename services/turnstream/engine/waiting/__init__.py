"""What outlasts a call: waits, approvals, timers and sub-agents, and what sessions owe each other."""
