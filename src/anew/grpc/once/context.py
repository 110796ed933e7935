"""The context of a handler that outlives its RPC. It records what the handler says, to be sent later."""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import grpc
from grpc import StatusCode

from anew.errors.status import parse_code
from anew.once.record import Pairs
from anew.retry.timing import clock


class Peer(NamedTuple):
    address: Any
    auth_context: Any
    identities: Any
    identity_key: Any
    metadata: Any


def copy_peer(context: Any) -> Peer:
    """Ask while the RPC is alive. Afterwards these methods read freed memory, which may be another call's."""
    identities = context.peer_identities()
    key = identities and context.peer_identity_key()
    return Peer(context.peer(), context.auth_context(), identities, key, context.invocation_metadata())


class Recorder:
    def __init__(self, context: Any, peer: Peer, requests: list[Any], deadline: float) -> None:
        self._context, self._peer, self._deadline = context, peer, deadline
        self._requests = iter(requests)
        self._code = StatusCode.OK
        self._details = ""
        self._trailers: Pairs = ()
        self._callbacks: list[Callable[[], object]] = []
        self._done = False
        self.headers: Pairs = ()
        self.aborted: tuple[StatusCode, str, Pairs] | None = None

    def __getattr__(self, name: str) -> Any:
        """Whatever an interceptor around us has added."""
        return getattr(self._context, name)

    def peer(self) -> Any:
        return self._peer.address

    def auth_context(self) -> Any:
        return self._peer.auth_context

    def peer_identities(self) -> Any:
        return self._peer.identities

    def peer_identity_key(self) -> Any:
        return self._peer.identity_key

    def invocation_metadata(self) -> Any:
        return self._peer.metadata

    def time_remaining(self) -> float:
        return max(0.0, self._deadline - clock.now())

    def cancelled(self) -> bool:
        return False

    def done(self) -> bool:
        return self._done

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks.append(lambda: callback(self))

    def finish(self) -> list[Callable[[], object]]:
        """The handler has ended. Returns the callbacks that are due."""
        self._done = True
        return self._callbacks

    async def read(self) -> Any:
        return next(self._requests, grpc.aio.EOF)

    def requests(self) -> AsyncIterator[Any] | Iterator[Any]:
        async def stream() -> AsyncIterator[Any]:
            for request in self._requests:
                yield request

        return stream()

    def code(self) -> StatusCode:
        return self._code

    def set_code(self, code: Any) -> None:
        self._code = parse_code(code)

    def details(self) -> str:
        return self._details

    def set_details(self, details: str) -> None:
        if not isinstance(details, str):
            raise TypeError(f"details must be text, not {type(details).__name__}")
        self._details = details

    def trailing_metadata(self) -> Pairs:
        return self._trailers

    def set_trailing_metadata(self, trailing_metadata: Any) -> None:
        self._trailers = _pairs(trailing_metadata)

    def set_compression(self, compression: Any) -> None:
        """A record has no compression of its own. The server's applies."""

    def disable_next_message_compression(self) -> None:
        """As `set_compression`."""

    async def send_initial_metadata(self, initial_metadata: Any) -> None:
        self.headers = _pairs(initial_metadata)

    async def abort(self, code: Any, details: str = "", trailing_metadata: Any = ()) -> NoReturn:
        self._abort(code, details, trailing_metadata)

    async def abort_with_status(self, status: grpc.Status) -> NoReturn:
        self._abort(status.code, status.details, status.trailing_metadata)

    def _abort(self, code: Any, details: str, trailers: Any) -> NoReturn:
        code = parse_code(code)
        code = StatusCode.UNKNOWN if code is StatusCode.OK else code
        self.aborted = self.aborted or (code, details or self._details, _pairs(trailers) or self._trailers)
        raise grpc.aio.AbortError("Locally aborted.")


class SyncRecorder(Recorder):
    """For a handler that runs in a thread."""

    def requests(self) -> Iterator[Any]:
        return self._requests

    def add_callback(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def send_initial_metadata(self, initial_metadata: Any) -> None:  # type: ignore[override]
        self.headers = _pairs(initial_metadata)

    def abort(self, code: Any, details: str = "", trailing_metadata: Any = ()) -> NoReturn:
        self._abort(code, details, trailing_metadata)

    def abort_with_status(self, status: grpc.Status) -> NoReturn:
        self._abort(status.code, status.details, status.trailing_metadata)


def _pairs(metadata: Any) -> Pairs:
    """Checked now, since grpcio would find a fault only in sending, and again in every replay."""
    pairs = tuple([(key, value) for key, value in metadata or ()])
    for key, value in pairs:
        if not re.fullmatch(r"[0-9a-z_.-]+", key):
            raise ValueError(f"the metadata key {key!r} may have only a-z, 0-9, '_', '.' and '-'")
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if not (isinstance(value, bytes) if key.endswith("-bin") else re.fullmatch(r"[ -~]*", text)):
            raise ValueError(
                f"the metadata {key!r} must be ASCII text, or bytes under a key that ends in -bin"
            )
    return pairs
