"""A rehearsal from start to end. Each log is read twice: to count its answers, and then to fold it, once."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from os import PathLike
from pathlib import Path
from typing import TypeVar

from turnstream.agents import Agent, Config
from turnstream.agents.definition.config import CHOSEN_MODEL
from turnstream.client import Session
from turnstream.engine.fold import run_of
from turnstream.engine.state import State
from turnstream.protocol.commands import ListAgents
from turnstream.protocol.errors import ConfigError
from turnstream.protocol.messages import AssistantMessage
from turnstream.protocol.replies import AgentInfo, AgentList
from turnstream.providers import AnyModel, Providers, as_model
from turnstream.rehearsal import comparison
from turnstream.rehearsal.calling import Calls
from turnstream.rehearsal.comparison import Difference, Schemas
from turnstream.rehearsal.judge import judged
from turnstream.rehearsal.logs import Skipped, Source, label, reading, records_in
from turnstream.rehearsal.report import Change, Decision, RehearsalReport, Repeat, Skip
from turnstream.rehearsal.survey import Survey, drop_copies, survey
from turnstream.rehearsal.understudy import Understudy, open_wait, set_up, waiting_calls
from turnstream.secrecy import SECRETS
from turnstream.store.log.session_log import fold_records
from turnstream.turns.prepare import PreparedCall
from turnstream.turns.runtime import AgentSetup
from turnstream.turns.service import open_scripts

logger = logging.getLogger(__name__)

T = TypeVar("T")

SESSIONS_AT_ONCE = 8
MAX_CAUSES = 50

Given = Session | str | PathLike[str]


async def rehearse(
    agent: Agent | Iterable[Agent],
    sessions: Given | Iterable[Given],
    *,
    models: Mapping[str, AnyModel] | None = None,
    judge: str | AnyModel | None = None,
    twice: bool = False,
    max_cost: float | None = None,
) -> RehearsalReport:
    """Ask the agent for each answer that the agent of its name once gave, and report what it would do otherwise.

    A session is a `Session`, an exported file, or a folder of those. No tool or hook runs, and nothing is written.
    With a `judge`, that model compares texts too. `twice` asks two times, to tell noise from change.
    """
    config = Config.of([agent] if isinstance(agent, Agent) else agent, models)
    rehearsal = Rehearsal(config, judge=judge, twice=twice, max_cost=max_cost)
    several = sessions if isinstance(sessions, Iterable) and not isinstance(sessions, str) else [sessions]
    await rehearsal.read(sources_of(several))
    await rehearsal.run()
    return rehearsal.finish()


def sources_of(given: Iterable[Given]) -> list[Source]:
    sources: list[Source] = []
    for one in given:
        if isinstance(one, Session):
            sources.append(one)
        elif not isinstance(one, str | PathLike):
            raise ConfigError(f"Give Sessions from `open_session`, or paths of exports, not a {type(one).__name__}.")
        else:
            sources += sorted(Path(one).rglob("*.jsonl")) if Path(one).is_dir() else [Path(one)]
    return sources


class Rehearsal:
    """Call `read`, `run` and `finish`. If either of the first two is cancelled, `finish` gives what there is."""

    def __init__(self, config: Config, *, judge: str | AnyModel | None, twice: bool, max_cost: float | None) -> None:
        if max_cost is not None and not (math.isfinite(max_cost) and max_cost > 0):
            raise ConfigError("The limit on cost must be a number above 0.")
        self._config, self._times = config, 2 if twice else 1
        self._judge = config.model(judge) if isinstance(judge, str) else as_model(judge) if judge else None
        if judge and not self._judge:
            raise ConfigError(f"The judge {judge!r} is no model. Use one of: {', '.join(config.model_names)}.")
        self._providers = Providers()
        self._calls = Calls(self._providers, max_cost)
        self._report, self._skips = RehearsalReport(), dict[str, Skip]()
        self._surveys: list[Survey] = []
        self._setups: dict[str, AgentSetup] = {}
        self._registered: dict[str, AgentInfo] = {}
        SECRETS.add(config.secrets())

    @property
    def planned_calls(self) -> int:
        """Besides the judge's, and retries."""
        agents = self._config.agents
        return self._times * sum(answer.agent in agents for one in self._surveys for answer in one.answers.values())

    async def read(
        self, sources: Iterable[Source], waiting: Iterable[Source] = (), progress: Callable[[int], None] | None = None
    ) -> None:
        """Of the sessions in `waiting`, only the open waits are looked at."""

        async def take(source: Source) -> None:
            try:
                self._surveys.append(await survey(source))
            except Skipped as cause:
                self._skip(str(cause), source)
            if progress:
                progress(len(self._surveys))

        order = {source: place for place, source in enumerate(sources)}
        try:
            await _each(order, take)
        finally:
            self._surveys.sort(key=lambda one: order[one.source])
            drop_copies(self._surveys)
        self._surveys += map(Survey, waiting)
        self._check_models()

    def _check_models(self) -> None:
        """Refuse now what would fail every call."""
        used = {answer.agent for one in self._surveys for answer in one.answers.values()}
        names = [self._config.model_name(agent) for agent in self._config.agents.values() if agent.name in used]
        for model in filter(None, [*(self._config.model(name) for name in names if name != CHOSEN_MODEL), self._judge]):
            if problem := model.missing_key():
                raise ConfigError(problem)
            try:
                self._calls.check_priced(model)
            except Skipped as unpriced:
                raise ConfigError(str(unpriced)) from None

    async def run(self, progress: Callable[[int, int], None] | None = None) -> None:
        left = total = sum(len(one.answers) for one in self._surveys)

        def count_one() -> None:
            nonlocal left
            left -= 1
            if progress:
                progress(total - left, total)

        async with self._agents():
            await _each(self._surveys, lambda one: self._replay(one, count_one))

    def finish(self) -> RehearsalReport:
        report = self._report
        for one in self._surveys:
            self._skip_rest(one, "The rehearsal was interrupted.")
        report.skips = sorted(self._skips.values(), key=lambda skip: -skip.count)
        report.skipped = sum(skip.count for skip in report.skips)
        report.answers, report.cost = report.compared + report.skipped, self._calls.usage.cost
        report.incomplete = _why_incomplete(report)
        for found in (report.changed, report.noise, report.repeated, report.broken, report.affected):
            found.sort(key=lambda one: (one.session_id, one.seq))
        return report

    @asynccontextmanager
    async def _agents(self) -> AsyncIterator[None]:
        async def registry(name: str) -> AgentInfo | None:
            return self._registered.get(name)

        live = next((one.source for one in self._surveys if isinstance(one.source, Session)), None)
        if live and any(agent.subagents for agent in self._config.agents.values()):
            self._registered = {one.name: one for one in (await live._requester.send(ListAgents(), AgentList)).agents}
        async with self._providers, AsyncExitStack() as stack:
            scripts = await open_scripts(self._config, stack)
            for name, agent in self._config.agents.items():
                self._setups[name] = await stack.enter_async_context(set_up(self._config, agent, registry, scripts))
            yield

    async def _replay(self, surveyed: Survey, count_one: Callable[[], None]) -> None:
        cast: dict[str, Understudy] = {}

        def understudy(name: str) -> Understudy:
            if name not in self._setups:
                raise Skipped(f"No agent named {name} is being rehearsed. Add it, or choose other sessions.")
            if name not in cast:
                cast[name] = Understudy(self._setups[name], self._calls)
            return cast[name]

        state = State()
        try:
            async for moment, seq, message in _moments(surveyed, state):
                try:
                    self._calls.check_not_stopped()
                    await self._compare(understudy(message.agent), moment, message, surveyed, seq)
                except Skipped as cause:
                    self._skip(str(cause), surveyed.source)
                except Exception as error:  # What has been paid for is still reported.
                    logger.warning("An answer could not be compared.", exc_info=True)
                    self._skip(f"The comparison raised {type(error).__name__}.", surveyed.source)
                del surveyed.answers[seq]
                count_one()
        except Skipped as cause:
            if not surveyed.answers:
                self._skip(str(cause), surveyed.source)
            self._skip_rest(surveyed, str(cause))
            return
        self._skip_rest(surveyed, "The session's log changed between two readings.")
        if calls := waiting_calls(state):
            try:
                broken, affected = await understudy(run_of(state).agent).check_waits(state)
            except Skipped as cause:
                broken, affected = [open_wait(state, call, str(cause)) for call in calls], []
            self._report.broken += broken
            self._report.affected += affected

    async def _compare(
        self, understudy: Understudy, moment: State, message: AssistantMessage, surveyed: Survey, seq: int
    ) -> None:
        past, report = surveyed.answers[seq], self._report
        before = comparison.decision_in(message, past)
        call = await understudy.prepare(moment, before)
        tools = call.tools
        answers = [await understudy.answer(call) for _ in range(self._times)]
        afters = [decision for decision, _ in answers]
        named = {one.name for decision in (before, *afters) for one in decision.calls} & tools.by_name.keys()
        schemas = Schemas(
            {name: tools.by_name[name].spec.schema for name in named}, tools.output.schema if tools.output else None
        )
        pairings = [comparison.pair(before, after, schemas) for after in afters]
        still_run = [old for pairing in pairings for old, new in pairing.kept if not new.problem]
        for old in before.calls:
            if old.verdict in ("denied", "edited") and any(old is one for one in still_run):
                report.repeated.append(Repeat(session_id=surveyed.session_id, seq=seq, call=old))
        differences = [await self._difference(before, after, schemas, call) for after in afters]

        report.usage_before += message.usage
        report.usage_after += answers[0][1]
        index, found = next(((index, one) for index, one in enumerate(differences) if one), (0, None))
        if not found:
            report.same += 1
            return
        drops_approved = all(any(old.verdict == "approved" for old in pairing.dropped) for pairing in pairings)
        change = Change(
            session_id=surveyed.session_id,
            seq=seq,
            kind=found.kind,
            before=before,
            after=afters[index],
            verdict=comparison.verdict_on(pairings[index].dropped, before, past),
            tool=found.tool,
            drops_approved=drops_approved,
            judge_says=found.judge_says,
        )
        is_noise = (
            len(afters) == 2
            and not drops_approved
            and comparison.is_noise(
                differences[0], differences[1], comparison.difference(afters[0], afters[1], schemas)
            )
        )
        (report.noise if is_noise else report.changed).append(change)

    async def _difference(
        self, before: Decision, after: Decision, schemas: Schemas, call: PreparedCall
    ) -> Difference | None:
        found = comparison.difference(before, after, schemas)
        is_typed_output = schemas.output and not before.calls
        if found or not self._judge or is_typed_output:
            return found
        return await judged(self._calls, self._judge, call.policy, run_of(call.state).request, before.text, after.text)

    def _skip_rest(self, surveyed: Survey, cause: str) -> None:
        for _ in surveyed.answers:
            self._skip(cause, surveyed.source)
        surveyed.answers.clear()

    def _skip(self, cause: str, source: Source) -> None:
        # A provider's errors may each have an id of their own. The causes that stop a rehearsal are always named.
        if cause not in self._skips and len(self._skips) >= MAX_CAUSES and not _is_a_stop(cause):
            cause = "Other causes."
        self._skips.setdefault(cause, Skip(cause, 0, label(source))).count += 1


def _is_a_stop(cause: str) -> bool:
    return cause.startswith("The rehearsal")


def _why_incomplete(report: RehearsalReport) -> str | None:
    """One session's trouble is only a skip. But the answers that a stop leaves out were never tried."""
    if not report.compared:
        return "Nothing was compared, so this says nothing of the new agent."
    if any(_is_a_stop(skip.cause) for skip in report.skips):
        return "It stopped early. Deal with the cause, or choose fewer sessions."
    if report.skipped > max(1, report.answers // 10):
        return "Over a tenth of the answers were skipped. Deal with the causes, or choose other sessions."
    return None


async def _moments(surveyed: Survey, state: State) -> AsyncIterator[tuple[State, int, AssistantMessage]]:
    """Folds the log into `state`. Yields each surveyed answer, with the state from which a worker asked for it."""
    moment = state
    with reading():
        async for record in records_in(surveyed.source):
            fold_records(state, [record])
            begins = record["type"] == "message_start" and record["message"]["role"] == "assistant"
            if begins or record["type"] == "memory_shown":  # A worker shows the memory once the answer has begun.
                moment = state.copy()
            elif record["type"] == "message_end" and record["seq"] in surveyed.answers:
                message = run_of(state).answer
                assert message
                yield moment, record["seq"], message


async def _each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    async def worker() -> None:
        for item in shared:
            await work(item)

    shared = iter(items)
    async with asyncio.TaskGroup() as group:
        for _ in range(SESSIONS_AT_ONCE):
            group.create_task(worker())
