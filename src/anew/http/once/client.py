"""A once-only request in a wrapped client: its headers, what its responses mean, and its error."""

from collections.abc import Hashable
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

from anew.errors.reading import Reading
from anew.errors.sources import read_own
from anew.http.hop import SDK_RETRY_HEADER, Hop
from anew.http.io import FirstTry
from anew.http.plan import origin_label
from anew.once.call import KeyedCall, Next
from anew.once.keys import KEY, NO_STORE, STORE, TIME, VERDICT
from anew.once.ledger import Ledger
from anew.once.record import Verdict
from anew.retry.reporting.events import Reason
from anew.retry.reporting.logs import log_unknown_outcome
from anew.retry.safety import effects
from anew.retry.scope import Scope, of_this_attempt

_MOST_LEDGERS = 4096
_OF_THE_BODY = ("content-", "transfer-encoding", "expect", KEY, VERDICT)

# An SDK's own retry is a new request from the same task, which must have the key that we gave the first.
_sdk_key: ContextVar[str | None] = ContextVar("anew.sdk_key", default=None)


class OutcomeUnknownError(Exception):
    """A once-only request that may or may not have had its effect. It is also the library's `RequestError`.

    `key` is its idempotency key, and `response` is the last one, if the last attempt had one.
    """

    __module__ = "anew.http"

    key: str
    response: Any

    def __reduce__(self) -> tuple[object, ...]:
        return _unknown, (type(self).__mro__[2].__module__.partition(".")[0], self.key, None, None)


def _unknown(package: str, key: str, request: Any, response: Any) -> Exception:
    last = "" if response is None else f"; its last attempt got {response.status_code}"
    error = _class_in(package)(
        f"the request with the key {key!r} may or may not have run{last}", request=request
    )
    error.key, error.response = key, response
    return error  # type: ignore[no-any-return]


@cache
def _class_in(package: str) -> Any:
    bases = OutcomeUnknownError, import_module(package).RequestError
    return type(OutcomeUnknownError.__name__, bases, {"__module__": OutcomeUnknownError.__module__})


class Ledgers:
    """One for each origin, method and entry of `once=`."""

    def __init__(self) -> None:
        self._ledgers: dict[Hashable, Ledger] = {}

    def of(self, request: Any, entry: str) -> Ledger:
        url = request.url
        if (ledger := self._ledgers.get(place := (request.method, url.scheme, url.netloc, entry))) is None:
            if len(self._ledgers) >= _MOST_LEDGERS:
                self._ledgers.pop(next(iter(self._ledgers)), None)
            name = f"{request.method} {origin_label(request)}{entry}"
            ledger = self._ledgers.setdefault(place, Ledger(name))
        return ledger


class OnceHop(Hop):
    """Its request is a copy, so that one which the caller sends again is another call."""

    _step: Next | None = None
    _has_succeeded = False

    def __init__(self, ledger: Ledger, *arguments: Any) -> None:
        super().__init__(*arguments, is_safe=False)
        given, self._request = self._request, object.__new__(type(self._request))
        vars(self._request).update(vars(given), headers=given.headers.copy())
        count = given.headers.get(SDK_RETRY_HEADER)
        key = given.headers.get(KEY, None if count in (None, "0") else _sdk_key.get())
        self._ledger, self._call = ledger, KeyedCall(ledger, key, given.url.path)
        if KEY not in given.headers:
            self._request.headers[KEY] = self._call.key
            if count is not None:
                _sdk_key.set(self._call.key)

    async def send(self, first: FirstTry | None, with_effect: list[Any], **how: bool) -> Any:
        call = self._call
        if call.is_own and (earlier := effects.recall(self._ledger.method, call, self._gist)):
            call.continue_from(earlier)
        try:
            response = await super().send(first, with_effect, **how)
        except Exception as error:
            if not call.give_up():
                raise
            raise self._unknown(getattr(error, "response", None)) from error
        if not self._has_succeeded and call.give_up():
            await self._io.read(response)
            raise self._unknown(response)
        if response.next_request is not None:
            for name in STORE, TIME:
                response.next_request.headers.pop(name, None)
        return response

    def _gist(self) -> int:
        stream = self._request.stream  # After a redirect, a request has no `content`.
        return hash((self._request.url, *(stream if type(stream) is self._io.library.ByteStream else ())))

    async def _attempt(self, request: Any) -> Any:
        if not self._ledger.has_met or self._io.client.is_closed:  # httpx then raises its own error.
            await self._make_contact(request)
        while True:
            # The code around may run again with its own key, where the server is known to recognise that.
            self._has_effect = not (self._call.is_own and self._ledger.store != NO_STORE)
            try:
                response = await super()._attempt(request)
            except Exception:
                step, self._step = self._step, None
                if step is not Next.AGAIN or of_this_attempt().bar is not None:
                    raise
            else:
                break
        fields, first = _fields_of(response), (response.history or [response])[0].status_code
        if fields or first < 300:
            self._has_succeeded = True
            self._call.succeeded(fields)
        else:  # A redirect, as to a login page, from before the handler. It says nothing of earlier attempts.
            is_unapplied = response.status_code in (307, 308) and not response.history
            self._call.failed(Verdict.REFUSED if is_unapplied else None, {}, is_an_answer=not is_unapplied)
        if self._call.bars_repeat and not self._has_effect:
            effects.report_remote(self._ledger.method)
        return response

    async def _make_contact(self, request: Any) -> None:
        """Ask for the server's store with a request that runs nothing, and so is retried as a read is."""
        library = self._io.library
        headers = [item for item in request.headers.multi_items() if not item[0].startswith(_OF_THE_BODY)]
        question = library.Request(
            "OPTIONS", request.url, headers=[*headers, (STORE, NO_STORE)], extensions=request.extensions
        )
        try:
            response = await super()._exchange(question, False)
        except library.HTTPStatusError as error:
            if read_own(error).transient:
                raise
            response = error.response
        if STORE in response.headers:
            self._ledger.hear(response.headers)
        else:
            self._ledger.meet_stranger()

    async def _exchange(self, request: Any, streams: bool = True) -> Any:
        request.headers.update(self._call.stamp())
        return await super()._exchange(request, streams)

    def _shows_no_effect(self, error: BaseException, reading: Reading) -> bool:
        if (verdict := _fields_of(getattr(error, "response", None)).get(VERDICT)) is None:
            is_malformed = isinstance(error, self._io.library.LocalProtocolError)  # It never left whole.
            return is_malformed or super()._shows_no_effect(error, reading)
        return verdict in (Verdict.REFUSED, Verdict.STALE)

    def _weigh(self, scope: Scope, error: BaseException, reading: Reading, had_no_effect: bool) -> None:
        fields, status = _fields_of(getattr(error, "response", None)), reading.status or 500
        verdict = fields.get(VERDICT, Verdict.REFUSED if had_no_effect else None)
        is_an_answer = status == 422 if verdict else status < 500 and status != 408
        self._step = step = self._call.failed(verdict, fields, is_an_answer=is_an_answer)
        super()._weigh(scope, error, reading, had_no_effect)
        if step in (Next.ANSWERED, Next.STOP):
            scope.forbid_repeat(Reason.NOT_RETRYABLE if step is Next.ANSWERED else Reason.SEND_ONCE)

    def _unknown(self, response: Any) -> Exception:
        log_unknown_outcome(self._ledger.method)
        error = _unknown(self._io.library.__name__, self._call.key, self._request, response)
        effects.attach(error)
        return error


def _fields_of(response: Any) -> Any:
    """The headers with the server's verdict, which may be those of a redirect that httpx has followed."""
    responses = () if response is None else (*response.history, response)
    return next((each.headers for each in responses if VERDICT in each.headers), {})
