"""Sessions that owe each other effects, with no I/O. The test plays the api service that delivers them."""

from contextlib import suppress

from tests.engine.story import Story
from turnstream.engine.commands import lifecycle
from turnstream.engine.state import Report, SendCommand, Spawn, Verdict
from turnstream.engine.waiting import children, effects, permits
from turnstream.protocol.errors import CommandError


class Family:
    """`child_policy` has the keywords of each child's `Policy`, and the others are the parent's."""

    def __init__(self, child_policy=None, **policy):
        self.child_policy = child_policy or {}
        self.parent = Story(**policy)
        self.members = {"s": self.parent}

    def deliver_one(self, sender, effect):
        match effect.body:
            case Spawn() if effect.target not in self.members:
                self.members[effect.target] = child = Story(
                    lambda step: lifecycle.spawn(step, effect.target, effect.body, sender.state, sender.host),
                    **self.child_policy,
                )
                child.now_ms = sender.now_ms
                child.work()
            case Report():
                progress, child_id = children.progress_of(sender.state), sender.state.session_id
                self.members[effect.target].commit(lambda step: children.hear(step, child_id, progress, reported=True))
            case Verdict():
                self.members[effect.target].commit(lambda step: permits.receive(step, effect.body))
            case SendCommand():
                with suppress(CommandError):
                    self.send(effect.target, effects.command_of(effect))

    def send(self, session_id, command):
        member = self.members[session_id]
        return self.send(*routed) if (routed := children.route(member.state, command)) else member.send(command)

    def deliver(self):
        """Deliver all that is owed, each effect twice, as after a crash."""
        while sender := self._next_sender():
            effect = sender.state.effects[0]
            for _ in range(2):
                self.deliver_one(sender, effect)
            sender.commit(lambda step, effect=effect: effects.delivered(step, [effect.id]))

    def _next_sender(self):
        """When nothing is owed, workers take up what is due, which may leave more to deliver."""
        if not any(member.state.effects for member in self.members.values()):
            for member in self.members.values():
                member.work()
        return next((member for member in self.members.values() if member.state.effects), None)

    def hand_over(self, parent, call_id, **args):
        """Carry out a call of a sub-agent, and return the child, if there is one."""
        before = parent.state.child_ids
        parent.advance(lambda step: children.spawn(step, call_id, {"task": "Look."} | args, parent.policy, None))
        self.deliver()
        return self.members[parent.state.child_ids[-1]] if parent.state.child_ids != before else None
