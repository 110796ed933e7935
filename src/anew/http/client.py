"""The client wrapper."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

from anew import checks
from anew.errors.readers.http_requests import SAFE_METHODS
from anew.http import uploads
from anew.http.bookmarks import has_tag, is_event_stream
from anew.http.hop import Hop
from anew.http.io import Body, FirstTry, Io, io_of
from anew.http.once.client import Ledgers, OnceHop
from anew.http.paths import Paths
from anew.http.plan import for_requests
from anew.once.keys import REQUEST_LIMIT
from anew.retry.drivers.choose import check_for_blocking
from anew.retry.operation import Operation
from anew.retry.options import Options
from anew.retry.plan import Plan
from anew.retry.policy import Policy, retrying
from anew.retry.safety import effects
from anew.retry.scope import current, enclosing

C = TypeVar("C")

_BUFFER_LIMIT = 256 * 1024


def wrap_client(
    client: C,
    policy: Policy | None = None,
    *,
    idempotent: str | Iterable[str] | bool = (),
    once: str | Iterable[str] = (),
    buffer_limit: int = _BUFFER_LIMIT,
) -> C:
    """Give an httpx or httpx2 client retries, and return that same client.

    Args:
        policy: By default `retrying()`. One that names no `on` retries what `is_transient` accepts. No
            policy's `on` makes it repeat a POST that may have run.
        idempotent: The paths whose POSTs and PATCHes are safe to repeat, or `True` for all. In a path,
            `*` or `{name}` stands for one segment.
        once: Paths, named in the same way, whose POSTs and PATCHes the server runs at most once for each
            key. They get a key, and are retried safely.
        buffer_limit: The bytes of a one-shot body that are kept for replay. Past it, the request commits.
    """
    io = io_of(client)
    if getattr(vars(client).get("send"), "__module__", None) == Io.__module__:
        raise ValueError("this client has anew's retries already; wrap it once, with all the options")
    if not isinstance(policy, Policy | None):
        raise TypeError(f"policy must be what retrying() returns, not {policy!r}")
    options = (policy or retrying())._options
    options.only_for_calls("a client", "until")
    if io.blocking:
        check_for_blocking(options)
    paths = Paths("idempotent", () if isinstance(idempotent, bool) else idempotent)
    safe = None if idempotent is True or (options.idempotent and not paths.entries) else paths
    _install(io, options, safe, Paths("once", once), checks.count("buffer_limit", buffer_limit, least=0))
    return client


def _install(io: Io, *settings: Any) -> None:
    def reduce(protocol: int) -> tuple[object, ...]:
        state = {name: value for name, value in vars(io.client).items() if name not in ours}
        return _copy, (type(io.client), state, settings)

    # A plain copy would keep this `send`, and so send with the original's credentials.
    ours = {"send": io.shell(_Requester(io, *settings)), "__reduce_ex__": reduce}
    vars(io.client).update(ours)


def _copy(kind: type[C], state: dict[str, Any], settings: tuple[Any, ...]) -> C:
    vars(client := kind.__new__(kind)).update(state)
    _install(io_of(client), *settings)
    return client


class _Requester:
    """`safe` is `None` if every path is."""

    def __init__(self, io: Io, options: Options, safe: Paths | None, once: Paths, buffer_limit: int) -> None:
        self._io, self._safe, self._once, self._buffer_limit = io, safe, once, buffer_limit
        self._ledgers = Ledgers()
        self._options, self._operation = for_requests(options), Operation("HTTP")
        self._default, self._bytes = io.library.USE_CLIENT_DEFAULT, io.library.ByteStream
        plan = Plan(options, self._operation)
        self._budget = plan.budget
        self._needs_a_driver = plan.is_timed or options.breaker is not None or options.hedge_after is not None
        self._needs_a_driver |= io.has_own_send
        self._client = io.client

    def is_plain(self, request: Any, auth: Any, follows: Any) -> bool:
        if self._needs_a_driver or current.get() is not None or type(request.stream) is not self._bytes:
            return False
        if (self._client.follow_redirects if follows is self._default else follows) and self._has_flow(auth):
            return False
        if request.method not in SAFE_METHODS:
            if self._once.entries and self._once.entry_for(request, self._client):
                return False
            effects.count_unscoped()
        return True

    def is_final(self, response: Any, request: Any, streamed: bool, auth: Any) -> bool:
        if response.status_code >= 300 or self._budget.listening:
            return False
        if request.method != "GET" or response.is_closed:
            return True
        if streamed and is_event_stream(response):
            return False
        if has_tag(response):
            on_cut = partial(self._rest_of, response, request, auth)
            response.stream = self._io.stream_of(None, response.stream, on_cut)
        return True

    def _rest_of(self, response: Any, request: Any, auth: Any, error: Exception, size: int) -> Body | None:
        hop = Hop(self._io, self._operation, self._options, request, auth, is_safe=True)
        return hop.rest_of(response, error, size)

    async def send(
        self, request: Any, streamed: bool, auth: Any, follows: Any, first: FirstTry | None
    ) -> Any:
        """Send a request, and those to which it is redirected, as httpx does."""
        io = self._io
        history: list[Any] = []
        if follows is self._default:
            follows = io.client.follow_redirects
        scope = current.get()
        block: Any = scope and next((outer.options for outer in enclosing(scope) if outer.options), None)
        options = self._options if block is None else self._adapted(block)
        entry = self._once_entry(request, None)
        if type(request.stream) is not self._bytes:
            await uploads.keep_body(io, request, max(self._buffer_limit, REQUEST_LIMIT if entry else 0))
        is_whole = io.has_own_send or (follows and self._has_flow(auth))
        with_effect: list[Any] = []
        while True:
            parts = io, self._operation, options, request, auth
            hop = (
                OnceHop(self._ledgers.of(request, entry), *parts)
                if entry
                else Hop(*parts, is_safe=self._is_safe(request))
            )
            response = await hop.send(
                first, with_effect, streamed=streamed, follows=follows, is_whole=is_whole
            )
            first = None
            response.history = [*history, *response.history]
            if not (follows and response.has_redirect_location):
                return response
            history, earlier, request = [*response.history, response], request, response.next_request
            if request is None:
                await io.close(response)
                raise io.library.RemoteProtocolError("the redirect's Location is not a URL", request=earlier)
            if len(history) > io.client.max_redirects:
                raise io.library.TooManyRedirects("Exceeded maximum allowed redirects.", request=request)
            response.next_request, entry = None, self._once_entry(request, entry)
            if (request.url.scheme, request.url.netloc) != (earlier.url.scheme, earlier.url.netloc):
                auth = io.library.Auth()  # It adds nothing, so only what httpx has copied goes elsewhere.

    def _has_flow(self, auth: Any) -> bool:
        """Whether the auth may look at responses. httpx shows it only the last of a chain of redirects."""
        auth, library = self._client.auth if auth is self._default else auth, self._io.library
        return isinstance(auth, library.Auth) and type(auth) is not library.BasicAuth

    def _adapted(self, block: Options) -> Options:
        """The policy of an enclosing `async with` block, whose own scope keeps its deadline."""
        uncut = {"attempt_timeout": None, "hedge_after": None} if self._io.blocking else {}
        return for_requests(Options({"timeout": None, "per": self._options.per, **uncut}, block))

    def _is_safe(self, request: Any) -> bool:
        safe = self._safe
        return request.method in SAFE_METHODS or safe is None or bool(safe.entry_for(request, self._client))

    def _once_entry(self, request: Any, earlier: str | None) -> str | None:
        """A redirect that keeps the method keeps the key, and a key alone would look safe to repeat."""
        return (
            None if request.method in SAFE_METHODS else self._once.entry_for(request, self._client) or earlier
        )
