"""How work reaches a worker, and how workers keep out of each other's way.

The store writes down that a session needs a look: as an item of a queue, a ticket in the tenants' line, or a reminder.
This package reads those, and decides who looks and when. What there is to do is always read from the session's log.

    fair_turns, shares, run_counts   whose ticket is next, within each tenant's limit
    late_ticket                      the ticket of work that started at once, written only if it lasts
    consumer                         takes the items of one queue
    slots                            how much work a process has at once
    alarm                            makes an item of each reminder when its time comes
    claims, suspects, stand_in       which worker holds a session, and when another may take it over
    agent_requests                   questions that only a worker of the agent can answer
"""
