"""One RPC of a once-only method: from its headers and requests to the keeper, and back to the wire."""

import inspect
from hashlib import blake2b
from typing import Any

import grpc
from grpc import StatusCode

from anew.errors.status import CODES_BY_NUMBER, Status, StatusError
from anew.grpc.once.context import copy_peer
from anew.grpc.once.handler import Job, play
from anew.grpc.once.protocol import without_verdict
from anew.grpc.server.replies import abort, reply_to, with_pushback
from anew.grpc.server.uploads import Upload
from anew.once.answers import Answer, refusal, stale
from anew.once.keeper import Keeper, attempt_of
from anew.once.keys import NO_STORE, REQUEST_LIMIT, STORE
from anew.once.record import DIGEST_SIZE, Pairs, Verdict
from anew.once.turn import Turn
from anew.retry.scope import Scope

_MESSAGE_COST = 64  # Without one, a stream of empty messages would have no limit.


class KeyedRpc:
    """It is its own deserializer, since only there can a request be seen as bytes."""

    _exact: Any = None  # A hash of the bytes as they came, once that differs from the other.
    _size = 0
    _unreadable = False

    def __init__(
        self, keeper: Keeper, caller: Any, method: str, handler: Any, headers: dict[str, str]
    ) -> None:
        self._keeper, self._caller = keeper, caller
        self._method, self._handler, self._headers = method, handler, headers
        self._upload = Upload() if handler.request_streaming else None
        self._digest = blake2b(digest_size=DIGEST_SIZE)

    def parse(self, data: bytes) -> Any:
        self._size += len(data) + _MESSAGE_COST
        deserialize = self._handler.request_deserializer
        try:
            request: Any = deserialize(data) if deserialize else data
        except Exception:  # grpcio would answer UNKNOWN with the error's text, though nothing has run.
            self._unreadable = True
            return data
        # Each process encodes a protobuf map in an order of its own. A proto-plus message wraps a plain one.
        message, ordered = type(request).pb(request) if hasattr(type(request), "pb") else request, data
        if hasattr(message, "SerializePartialToString"):
            ordered = message.SerializePartialToString(deterministic=True)
        # But that puts last the fields that this server does not know, which another replica may know.
        if self._exact is not None or ordered != data:
            self._exact = self._exact or self._digest.copy()
            self._exact.update(len(data).to_bytes(4) + data)
        self._digest.update(len(ordered).to_bytes(4) + ordered)
        return request

    async def serve(self, request: Any, context: Any) -> bytes:
        keeper, peer = self._keeper, copy_peer(context)
        try:
            caller = None if self._caller is None else await self._identify(context)
            requests = [request] if self._upload is None else await self._read(self._upload, request, context)
            if self._unreadable:
                raise StatusError(Status(StatusCode.INVALID_ARGUMENT, "the request cannot be parsed"))
            digest = self._digest.digest()
            exact = digest if self._exact is None else self._exact.digest()
            attempt = attempt_of(self._method, caller, self._headers, digest, exact)
        except grpc.aio.BaseError:
            raise
        except Exception as error:
            reply = reply_to(error, context, self._method, Scope())
            context.set_trailing_metadata(())  # The reply has them now.
            result = refused(reply.code, reply.message).result._replace(trailers=reply.trailers)
            return await send(Answer(result, bug=error if reply.is_bug else None), context)
        answer = await keeper.enter(attempt)
        if isinstance(answer, Turn):
            job = Job(self._method, self._handler, requests, digest, context, peer, keeper.consequence)
            answer = await answer.launch(play(answer, job, keeper.timeout))
        return await send(answer, context)

    async def _identify(self, context: Any) -> object:
        given = self._caller(context)
        who = await given if inspect.isawaitable(given) else given
        if who is None or who in ("", b""):
            raise StatusError(
                Status(StatusCode.UNAUTHENTICATED, "the caller of a once-only method must be known")
            )
        if isinstance(who, str) and who.startswith(("ipv4:", "ipv6:")):
            raise TypeError("caller must not return context.peer(), which changes with every connection")
        return who

    async def _read(self, upload: Upload, stream: Any, context: Any) -> list[Any]:
        requests = []
        async for request in upload.checked(stream, context):
            if self._size > REQUEST_LIMIT:
                problem = f"a once-only request stream may have at most {REQUEST_LIMIT} bytes"
                raise StatusError(Status(StatusCode.RESOURCE_EXHAUSTED, problem))
            requests.append(request)
        return requests


def refuse_if_expected(metadata: Any) -> Any:
    """For a method that is not once-only: a handler that refuses, if the client believes that it is."""
    for name, value in metadata or ():
        if name == STORE and value != NO_STORE:
            return answering(stale(NO_STORE, "this server does not de-duplicate the method"))
    return None


def refused(code: StatusCode, details: str) -> Answer:
    return refusal(code.value[0], details)


def answering(answer: Answer) -> Any:
    """A handler that fits a call of any shape, and reads none of it."""

    async def refuse(requests: Any, context: Any) -> bytes:
        return await send(answer, context)

    return grpc.stream_unary_rpc_method_handler(refuse)


async def send(answer: Answer, context: Any) -> bytes:
    result = answer.result
    code = CODES_BY_NUMBER[result.code]
    trailers: Pairs = tuple(answer.fields())
    if (given := context.trailing_metadata()) or result.trailers:
        trailers = *without_verdict((*(given or ()), *result.trailers)), *trailers
    if result.headers and result.verdict is not Verdict.REFUSED:
        await context.send_initial_metadata(result.headers)
    if not result.code:
        context.set_trailing_metadata(trailers)
        if result.details:
            context.set_details(result.details)
        return result.response
    is_final = result.verdict in (Verdict.DONE, Verdict.UNKNOWN) or code is not StatusCode.UNAVAILABLE
    await abort(
        context, code, result.details, with_pushback(trailers, -1) if is_final else trailers, answer.bug
    )
