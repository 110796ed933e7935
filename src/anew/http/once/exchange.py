"""A request with a key. The app runs in a task of its own, which outlives the client once it has claimed."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from math import inf

from anew.http.once import django, wire
from anew.http.once.intake import Intake, TooLargeError
from anew.http.once.visit import AnsweredError, Visit
from anew.http.once.wire import App, Message, Receive, Send
from anew.once import keys
from anew.once.answers import TRY_AGAIN, NotAppliedError, frees_key
from anew.once.keeper import Keeper, attempt_of
from anew.once.store import holder
from anew.once.turn import Turn
from anew.retry.reporting.logs import label, log_limit, logger
from anew.retry.scope import Scope
from anew.retry.timing import clock
from anew.retry.timing.runtime import Task

# With these, a response has parts that are not in its body's messages, and so could not be kept.
_UNKEPT = frozenset({"http.response.pathsend", "http.response.zerocopysend", "http.response.trailers"})
_GRACE_TURNS, _GRACE_TURN = 20, 0.001  # For an app to raise what it has sent a response for.
_UNCLAIMED = "a client has this route in once=, but it did not call claim(), so a retry runs it again"
_UNSET = object()


class _HandlerScope(Scope):
    def begin(self, deadline: float) -> None:
        """What the app has sent before its claim, as to check a token, is not the handler's effect."""
        self.deadline, self._sends = deadline, None


class Exchange(Visit):
    _turn: Turn | None = None  # From the claim until the outcome is being kept.
    _entered: tuple[str, str] | None = None  # The name that was claimed, and the key to pass on.
    _timer: asyncio.TimerHandle | None = None  # From the claim until the response has ended.
    _is_late = False
    _start: Message | None = None  # The response's, once the app has sent it.
    _size = 0
    _is_whole = False
    _error: BaseException | None = None
    _late_response: Task | None = None

    def __init__(
        self, keeper: Keeper, request: Message, receive: Receive, send: Send, ours: wire.Headers
    ) -> None:
        super().__init__(keeper, send)
        if (extensions := request.get("extensions")) and not _UNKEPT.isdisjoint(extensions):
            request["extensions"] = {name: value for name, value in extensions.items() if name not in _UNKEPT}
        self._request, self._ours = request, ours
        self._method = wire.route_of(request)  # Before any router has changed it.
        self._intake, self._scope = Intake(request, receive), _HandlerScope()
        self._chunks: list[bytes] = []

    @property
    def claim(self) -> bytes | None:
        return super().claim if self._turn is None else self._turn.claim

    async def serve(self, app: App) -> None:
        self._loop = loop = asyncio.get_running_loop()
        ended: asyncio.Future[BaseException | None] = loop.create_future()
        task = loop.create_task(self._play(app, ended), context=(context := copy_context()))
        try:
            error = await ended
        except asyncio.CancelledError:
            if self._timer is None:  # No handler has a promise to keep, so it ends as it would without us.
                task.cancel()
                await asyncio.wait([task])
            raise
        for variable, value in context.items():  # Middleware around us may read what the app has set.
            if variable.get(_UNSET) is not value:
                variable.set(value)
        if error is not None:
            try:
                raise error
            finally:
                del error, ended

    async def enter(self, caller: object) -> str:
        fields = {wire.FIELDS[name]: value.decode("latin-1").strip() for name, value in self._ours}
        if keys.KEY not in fields:
            return await super().enter(caller)
        fields[keys.KEY] = wire.key_in(fields[keys.KEY])
        if self._entered and self._entered[0] == keys.name_of(self._method, caller, fields[keys.KEY]):
            return self._entered[1]
        if self.has_left:
            await self._leave(())
        if self._entered or self._start is not None:
            raise RuntimeError("claim() must come before the response begins, and be for one caller")
        try:
            if fault := keys.fault_in(fields, len(self._ours)):
                await self._leave(wire.bad_request(400, fault))
            if (body := await self._intake.body()) is None:
                await self._leave(wire.bad_request(400, "the request was cut off"))
            digest = wire.digest_of(self._request, body)
            attempt = attempt_of(self._method, caller, fields, digest, digest)
            if not isinstance(answer := await self.keeper.enter(attempt), Turn):
                await self._leave(wire.replay(answer, self._request))
        except TooLargeError:
            limit = f"the body of a once-only request may have at most {keys.REQUEST_LIMIT} bytes"
            await self._leave(wire.bad_request(413, limit))
        self._turn, self._entered = answer, (attempt.name, keys.key_for(attempt.name, attempt.is_random))
        self._scope.begin(clock.now() + self.keeper.timeout)
        self._timer = self._loop.call_later(self.keeper.timeout, self._ring, asyncio.current_task(self._loop))
        return self._entered[1]

    def note(self, error: BaseException) -> None:
        self._error = error

    async def _play(self, app: App, ended: "asyncio.Future[BaseException | None]") -> None:
        self._task, error = asyncio.current_task(self._loop), None
        token = holder.set(self)
        try:
            with self._scope:
                await app(self._request, self._intake.receive, self._send)
        except BaseException as raised:
            error = None if self.excuses(raised) else raised
        try:
            if self._turn is not None:
                error = await self._end(self._turn, error)
            elif self._late_response is not None:
                await self._late_response
        except BaseException as raised:
            error = None if self.excuses(raised) else raised
        self._stand_down()
        self._intake.close()
        self.close()
        holder.reset(token)
        if not ended.done():
            ended.set_result(error)
        elif isinstance(error, Exception):
            logger.error("a once-only handler failed after its client had gone", exc_info=error)
        self._task = None
        del error, ended

    def excuses(self, error: BaseException) -> bool:
        return self.has_left and not isinstance(error, KeyboardInterrupt | SystemExit)

    async def _warn_the_app(self) -> None:
        if django.is_in_use() and self._intake.hang_up():
            await asyncio.sleep(django.TIME_TO_CANCEL)
        # A middleware that runs the handler in another task would miss its response, and log an error.
        if self._task is not None and self._task is not asyncio.current_task():
            self._task.cancel()

    def _ring(self, claimant: Task | None) -> None:
        self._is_late = True
        if django.is_in_use() and self._intake.hang_up():
            return
        if task := self._task if claimant is None or claimant.done() else claimant:
            task.cancel()

    def _stand_down(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._scope.begin(inf)  # Background tasks have no deadline.
        self._intake.release()

    async def _send(self, message: Message) -> None:
        kind, turn = message["type"], self._turn
        if self.has_left:
            return
        if kind == "http.response.start":
            self._start = message
            if self._entered is None and message["status"] < 300 and wire.names_a_store(self._ours):
                log_limit(wire.label_of(self._request), None, _UNCLAIMED)
        if self._timer is None or kind not in ("http.response.start", "http.response.body"):
            await self._outer_send(message)
        elif turn is None:  # The rest of a response that is too large to keep.
            await self._deliver([message])
            if not message.get("more_body"):
                self._stand_down()
        elif kind == "http.response.body" and self._start is not None:
            if chunk := message.get("body"):
                self._chunks.append(bytes(chunk))
                self._size += len(chunk)
            self._is_whole = not message.get("more_body")
            if self._size > self.keeper.max_response or (
                self._is_whole and wire.is_sure(self._start, self._size)
            ):
                await self._respond(turn, self._start)
            elif self._is_whole:
                self._late_response = asyncio.create_task(self._respond_late(turn, self._start))

    async def _respond_late(self, turn: Turn, start: Message) -> None:
        """The app's end will settle such a response, unless a background task puts that off."""
        for _ in range(_GRACE_TURNS):
            await asyncio.sleep(_GRACE_TURN)
        if not self._is_late:
            with suppress(AnsweredError):
                await self._respond(turn, start)

    async def _respond(self, turn: Turn, start: Message) -> None:
        """Keep the response, and only then let the client have it."""
        self._turn, is_whole = None, self._is_whole
        body, self._chunks = b"".join(self._chunks), []
        result = wire.result_of(turn.attempt.digest, start, body)
        if is_whole and self._timer is not None:
            self._timer.cancel()
        answer = await turn.finish(result, has_sent=self._scope.has_sent_once(), is_whole=is_whole)
        if answer.result.headers:
            first = wire.with_fields(answer, start["status"], start.get("headers", ()))
            await self._deliver(
                [first, {"type": "http.response.body", "body": body, "more_body": not is_whole}]
            )
        if is_whole:
            self._stand_down()
        if not answer.result.headers:  # It did not commit, so the app must not go on as if it had.
            await self._leave(wire.problem(answer))

    async def _end(self, turn: Turn, raised: BaseException | None) -> BaseException | None:
        """The app has ended with its outcome yet to be kept. Gives what the server should be told."""
        error = raised or self._error
        if self._late_response is not None:
            self._late_response.cancel()
        if error is None and self._is_whole and self._start is not None and not self._is_late:
            await self._respond(turn, self._start)
            return None
        self._turn, has_sent = None, self._scope.has_sent_once()
        if self._timer is not None:
            self._timer.cancel()
        if isinstance(error, NotAppliedError) and frees_key(error, self._scope):
            answer = await turn.finish(TRY_AGAIN.result)
            await self._deliver(wire.problem(answer, delay=error.retry_after))
            return None
        how = f"ended with {label(error)}" if error else "ended without a whole response"
        if isinstance(error, NotAppliedError):
            how = "raised NotAppliedError after a call that must not be repeated"
        if self._is_late:
            how, error, raised = f"passed Once's timeout of {self.keeper.timeout:g} s", None, None
        logger.warning("%s %s, so %s", wire.label_of(self._request), how, self.keeper.consequence)
        result = turn.unknown("the handler passed its timeout" if self._is_late else "internal error")
        await self._deliver(wire.problem(await turn.finish(result, error, has_sent=has_sent)))
        return raised
