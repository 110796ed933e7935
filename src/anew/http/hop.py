"""One request with its retries. Each hop of a redirect is another."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from anew.errors.chain import raise_again
from anew.errors.readers.http import GAVE_UP_HEADER
from anew.errors.readers.http_requests import has_key, requests_on
from anew.errors.readers.trail import Trail
from anew.errors.reading import Doubt, Reading
from anew.errors.sources import read_own
from anew.http import uploads
from anew.http.bookmarks import CannotResumeError, EventStream, has_tag, is_event_stream, range_of
from anew.http.downloads import Download, read_ahead
from anew.http.io import FirstTry, Io
from anew.http.plan import RequestPlan
from anew.retry.operation import Operation
from anew.retry.options import Options
from anew.retry.reporting import give_up
from anew.retry.reporting.events import Reason
from anew.retry.safety import effects
from anew.retry.scope import Scope, of_this_attempt, time_left
from anew.retry.timing import cancellation

# Besides the refusals that pass, these say that the request has not been applied (RFC 9110, section 15).
_NOT_APPLIED = (307, 308, 401, 407, 421)
SDK_RETRY_HEADER = "x-stainless-retry-count"  # The SDKs of openai and anthropic send it.
_OURS = "_anew_stands_for_response"  # On an error that takes a response through a driver.


class Hop:
    """`is_safe` says that the request has no effect, or the same one however often it is sent."""

    _first: FirstTry | None = None
    _client_follows = False
    _streamed = True
    _may_have_run = False
    _response: Any = None  # That of the attempt that has succeeded.

    def __init__(
        self, io: Io, operation: Operation, options: Options, request: Any, auth: Any, *, is_safe: bool
    ) -> None:
        self._io, self._operation, self._options = io, operation, options
        self._request, self._auth, self._is_safe = request, auth, is_safe
        self._has_effect = not is_safe  # One that the layers around must not repeat.

    async def send(
        self, first: FirstTry | None, with_effect: list[Any], *, streamed: bool, follows: bool, is_whole: bool
    ) -> Any:
        """The last response, with its body read unless it is `streamed`.

        `with_effect` has the requests that led to this one and may have had an effect, and gets this one
        if it may. With `is_whole`, the client itself follows redirects, within each attempt.
        """
        self._first, self._with_effect = first, with_effect
        self._streamed, self._follows, self._client_follows = streamed, follows, is_whole and follows
        # Two attempts cannot share a body, and a loser's open response would have nobody to close it.
        may_hedge = (
            self._is_safe and not streamed and type(self._request.stream) is self._io.library.ByteStream
        )
        try:
            return await self._retry(self._attempt, may_hedge)
        except BaseException as error:
            if not vars(error).pop(_OURS, False):
                if self._with_effect:
                    effects.attach(error)
                if self._response is not None:  # The call was cancelled while a hook ran.
                    await self._io.close(self._response)
                raise
            response = vars(error)["response"]
            self._mark_as_last(response, error)
        if not streamed:
            await self._io.read(response)
        return response

    def rest_of(self, response: Any, error: Exception, size: int) -> Download | None:
        """What follows the `size` bytes of `response` that came before `error`, if it can be asked for."""
        if not isinstance(error, self._io.library.TransportError) or (bookmark := range_of(response)) is None:
            return None
        bookmark.advance(size)
        return Download(self._io, response, bookmark, self._ask_for_the_rest, self._retry, error)

    def _retry(self, attempt: Any, may_hedge: bool = False) -> Awaitable[Any]:
        options = self._options
        if options.hedge_after is not None and not may_hedge:
            options = Options({"hedge_after": None}, options)
        plan = RequestPlan(options, self._operation, self._io.as_attempt(attempt), self._io.blocking)
        plan.request = self._request
        return self._io.retry(plan, self._request)

    async def _attempt(self, request: Any) -> Any:
        withdraw = (
            effects.claim(f"{request.method} {request.url.host}{request.url.path}")
            if self._has_effect
            else None
        )
        response, scope = None, of_this_attempt()
        try:
            response = await self._exchange(request, self._streamed or not self._io.has_own_send)
            await self._take_body(response)
        except BaseException as error:
            reading = read_own(error)
            had_no_effect = response is None and self._shows_no_effect(error, reading)
            self._weigh(scope, error, reading, had_no_effect)
            if withdraw and had_no_effect:
                withdraw()
            if response is not None:
                await self._io.close(response)
            raise
        if withdraw and response.status_code in _NOT_APPLIED:
            withdraw()
        elif withdraw:
            self._with_effect.append(request)
        self._response = response
        return response

    async def _exchange(self, request: Any, streams: bool = True) -> Any:
        """Send the request once. An error status is raised, so that the policy can judge it."""
        if self._first is None:
            response = await self._transmit(request, streams)
        else:
            (response, task, cancels), self._first = self._first, None
            if isinstance(response, Exception):
                if not self._io.blocking:  # The driver began too late to see a cancellation of that try.
                    await cancellation.raise_if_behind(response, task, cancels)
                raise_again(response)
        if response.status_code >= 400:
            await read_ahead(self._io, response)
            _take_cookies(self._io, request, response)
            raise self._status_error(response)
        return response

    async def _transmit(self, request: Any, streams: bool) -> Any:
        io, extensions, follows = self._io, request.extensions, self._client_follows
        send = partial(io.send, request, stream=streams, auth=self._auth, follow_redirects=follows)
        if not io.blocking or (left := time_left()) is None:
            return await send()
        # Nothing but httpx's own timeouts can end a blocking attempt in time.
        own = extensions.get("timeout") or io.client.timeout.as_dict()
        limits = {
            name: max(0.001, left if limit is None else min(limit, left)) for name, limit in own.items()
        }
        request.extensions = {**extensions, "timeout": limits}
        try:
            response = await send()
        finally:
            request.extensions = extensions
        if self._streamed and response.is_success:
            limits.update(own)  # httpcore reads the body by this dict.
        return response

    async def _take_body(self, response: Any) -> None:
        io = self._io
        is_passed = self._follows and response.next_request is not None
        if is_passed:
            await read_ahead(io, response)
        elif self._request.method == "GET" and not response.is_closed:
            if self._streamed and is_event_stream(response):
                download = Download(io, response, EventStream(response), self._ask_for_the_rest, self._retry)
                response.stream = io.stream_of(download, response.stream)
            elif has_tag(response):
                response.stream = io.stream_of(None, response.stream, partial(self.rest_of, response))
        if is_passed or not self._streamed:
            await io.read(response)

    async def _ask_for_the_rest(self, headers: Any) -> Any:
        first = self._request
        request = self._io.library.Request(
            "GET", first.url, headers=first.headers, stream=first.stream, extensions=first.extensions
        )
        request.headers.update(headers)
        try:
            return await self._exchange(request)
        except self._io.library.HTTPStatusError as error:
            if (status := error.response.status_code) >= 500 or read_own(error).transient:
                raise
        raise CannotResumeError(f"the server answered {status}")

    def _shows_no_effect(self, error: BaseException, reading: Reading) -> bool:
        """Whether `error` is about this very request, and not a hook's, and shows that it has not run."""
        if not isinstance(error, Exception):
            trail = Trail(error)
            return trail.was_connecting() and requests_on(trail)[-1:] == [self._request]
        is_turned_away = reading.had_no_effect or reading.status in _NOT_APPLIED
        return is_turned_away and _is_same(reading.request, self._request)

    def _weigh(self, scope: Scope, error: BaseException, reading: Reading, had_no_effect: bool) -> None:
        """Forbid the retry that the policy might allow, if it would be unsafe or of no use."""
        request, record = self._request, give_up.record_on(error)
        # An auth flow or a hook may have sent a POST of its own.
        is_anothers = reading.doubt is Doubt.REQUEST and not _is_same(reading.request, request)
        if is_anothers or not (had_no_effect or self._is_safe or has_key(request)):
            scope.forbid_repeat(Reason.UNSAFE_REQUEST)
        elif uploads.is_spent(request):
            scope.forbid_repeat(Reason.COMMITTED)
        elif record and record.ran_out:  # In resuming the download.
            scope.forbid_repeat(Reason.ATTEMPTS)
        elif reading.status == 409 and reading.transient and not self._may_have_run:
            scope.forbid_repeat(Reason.NOT_RETRYABLE)  # The conflict is not with an attempt of ours.
        self._may_have_run = self._may_have_run or not had_no_effect
        if self._has_effect and not (had_no_effect or self._with_effect[-1:] == [request]):
            self._with_effect.append(request)

    def _status_error(self, response: Any) -> Any:
        error = self._io.library.HTTPStatusError(
            f"the server answered {response.status_code}", request=response.request, response=response
        )
        vars(error)[_OURS] = True
        return error

    def _mark_as_last(self, response: Any, error: BaseException) -> None:
        """Tell the layers around that this response has had its retries, or must have none."""
        record = give_up.pass_record(error, response)
        is_in_doubt = not all(map(has_key, self._with_effect))
        is_for_an_sdk = SDK_RETRY_HEADER in self._request.headers  # These obey the header that is set here.
        if is_for_an_sdk and (is_in_doubt or (record and record.ran_out)) and not read_own(error).refused:
            response.headers.update({"x-should-retry": "false", GAVE_UP_HEADER: "1"})


def _is_same(sent: Any, request: Any) -> bool:
    """An auth flow may send a signed copy in place of the request."""
    return sent is request or (
        type(sent) is type(request)
        and (sent.method, sent.url.netloc, sent.url.path)
        == (request.method, request.url.netloc, request.url.path)
    )


def _take_cookies(io: Io, request: Any, response: Any) -> None:
    """A load balancer may fail a request, and name a better server for the next in a cookie."""
    if "set-cookie" in response.headers:
        response.cookies.set_cookie_header(fresh := io.library.Request("GET", request.url))
        pairs = [
            pair.strip() for each in (request, fresh) for pair in each.headers.get("cookie", "").split(";")
        ]
        if merged := {pair.partition("=")[0]: pair for pair in pairs if pair}:
            request.headers["Cookie"] = "; ".join(merged.values())
