"""A key that this process has claimed, from the start of its handler until its outcome is kept."""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, NamedTuple

from anew.errors.sources import read_own
from anew.once.answers import TRY_AGAIN, Answer, KeyedAttempt, in_doubt, unknown
from anew.once.record import EXACT, FAILED_CALL, Code, Result, Verdict, encode
from anew.once.store import WON, RolledBackError, Store
from anew.retry.reporting.logs import label, logger

Place = tuple[asyncio.AbstractEventLoop, str]  # To another thread's loop, a turn is another process's.


class Desk(NamedTuple):
    """What the turns of one `Once` share."""

    store: Store
    is_transactional: bool
    max_record: int
    unknown_life: float  # Whoever resolves an unknown key needs longer than a call does.
    turns: "dict[Place, Turn]"


class Turn:
    """Its holder runs the handler, and must call `finish()`. Other attempts `join()` it."""

    _task: "asyncio.Task[None] | None" = None

    def __init__(
        self, desk: Desk, place: Place, attempt: KeyedAttempt, claim: bytes, store: str, life: float
    ) -> None:
        self._desk, self._place, self._life = desk, place, life
        self.attempt, self.claim, self._store = attempt, claim, store
        self._waiters: list[asyncio.Future[Answer]] = []

    def launch(self, work: Coroutine[Any, Any, None]) -> Awaitable[Answer]:
        """Run the holder's work in a task of its own."""
        waiter = self.join()  # First, because an eager task can end before it is returned.
        if not (task := self._place[0].create_task(work)).done():
            self._task = task
        return waiter

    def join(self) -> Awaitable[Answer]:
        """An attempt that is cancelled stops only its own waiting."""
        self._waiters.append(self._place[0].create_future())
        return self._waiters[-1]

    def unknown(self, details: str) -> Result:
        return unknown(None, details, self.attempt.digest).result

    async def finish(
        self,
        result: Result,
        bug: BaseException | None = None,
        *,
        has_sent: bool = False,
        is_whole: bool = True,
    ) -> Answer:
        """Keep the outcome, and give the answer for the holder's own attempt.

        `has_sent` says that the handler may have had an effect through a wrapped client or channel.
        A result that is not whole is only the start of a response that is too large to keep.
        """
        answer = None
        try:
            if self._desk.is_transactional:
                answer = await self._end_transaction(result, bug, has_sent)
                return answer
            answer = Answer(result, self._store, bug)
            record = None if result.verdict is Verdict.REFUSED else self._record(result)
            life = self._desk.unknown_life if result.verdict is Verdict.UNKNOWN else self._life
            await settle(self._desk.store, self.attempt.name, self.claim, record, life)
            return answer
        finally:
            del self._desk.turns[self._place]
            self._task = None  # Its context refers to this turn.
            if answer is None:
                answer = _UNCONFIRMED
            elif not is_whole and answer.result.response:
                answer = unknown(self._store, _TOO_LARGE)
            for waiter in self._waiters:
                if not waiter.done():
                    waiter.set_result(answer)

    def _record(self, result: Result) -> bytes:
        record = self._encode(result)
        return record if len(record) <= self._desk.max_record else self._encode(self.unknown(_TOO_LARGE))

    def _encode(self, result: Result) -> bytes:
        exact = self.attempt.exact
        return encode(result if exact == result.digest else result.marked(EXACT, exact.hex()))

    async def _end_transaction(self, result: Result, bug: BaseException | None, has_sent: bool) -> Answer:
        """Commit a success. After a failure, all that the handler wrote is undone."""
        store, name = self._desk.store, self.attempt.name
        if result.code == Code.OK:
            try:
                await store.settle(name, self.claim, self._record(result), self._life)
                return Answer(result, self._store)
            except RolledBackError as error:
                cause, result = error.__cause__ or error, self.unknown("internal error")
                if read_own(cause).transient:
                    logger.warning("a once-only handler's transaction did not commit: %s", label(cause))
                    result = result if has_sent else TRY_AGAIN.result
                else:
                    logger.error("a once-only handler's transaction did not commit", exc_info=cause)
            except Exception as error:
                logger.warning("a once-only handler's COMMIT was not confirmed: %s", label(error))
                if not has_sent:
                    return _UNCONFIRMED
                result = self.unknown("the database did not confirm the commit")
        await settle(store, name, self.claim, None, 0)
        if has_sent:  # No rollback undoes that, so the key stays taken.
            is_kept = await self._keep_alone(result)
            return Answer(result if is_kept else self.unknown(result.details), self._store, bug)
        if bug is not None and read_own(bug).transient:
            result = TRY_AGAIN.result
        # An earlier attempt of this call may yet arrive, and must not succeed once the caller has its error.
        if result.code != Code.UNAVAILABLE and self.attempt.store is not None:
            result = result._replace(verdict=Verdict.DONE)
            if await self._keep_alone(result.marked(FAILED_CALL, repr(self.attempt.began))):
                return Answer(result, self._store, bug)
        return Answer(result._replace(verdict=Verdict.REFUSED), self._store, bug)

    async def _keep_alone(self, result: Result) -> bool:
        """Keep a result in a transaction of its own, unless another attempt has taken the key meanwhile."""
        store, name = self._desk.store, self.attempt.name
        try:
            if is_won := (await store.claim(name, self.claim, self._store, self._life))[1] == WON:
                await store.settle(name, self.claim, self._record(result), self._life)
        except Exception:
            logger.debug("a once-only handler's failure was not kept", exc_info=True)
            return False
        return is_won


async def settle(store: Store, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
    """A store's fault must not cost an attempt its answer. The key is then left unknown."""
    try:
        await store.settle(name, claim, record, seconds)
    except Exception as error:
        logger.error("the store did not take the end of a once-only call: %s", label(error))


_TOO_LARGE = "the handler has run, and its response was too large to keep"
_UNCONFIRMED = in_doubt("the database did not confirm the commit; send the call again with its key")
