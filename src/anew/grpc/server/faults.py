"""A server interceptor that fails RPCs by a script. Users import it from `anew.testing`."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from typing import Any

import grpc
from grpc import StatusCode

from anew import checks
from anew.errors.status import parse_code
from anew.errors.trailer import PUSHBACK_KEY
from anew.grpc.names import method_key
from anew.grpc.once.protocol import FIRST_CONTACT
from anew.grpc.server.handlers import rebuild

Code = StatusCode | int | str


@dataclass(frozen=True)
class Fault:
    """What happens to one RPC.

    Args:
        code: The status with which it fails. `None` only delays it.
        delay: Seconds before anything else happens.
        pushback: Seconds that the client is asked to wait. A negative number refuses retries.
        after: How many messages get through first: the responses of a response stream, or else
            the requests. For a unary RPC, 1 runs the handler and loses its response.
    """

    __module__ = "anew.testing"

    code: Code | None = None
    message: str = "injected fault"
    _: KW_ONLY
    delay: float = 0.0
    pushback: float | None = None
    after: int = 0

    def __post_init__(self) -> None:
        code = StatusCode.OK if self.code is None else parse_code(self.code)
        if code is StatusCode.OK and (self.after or self.pushback is not None):
            raise ValueError("a Fault with `after` or `pushback` needs the code with which to fail")
        vars(self).update(
            code=None if code is StatusCode.OK else code,
            delay=checks.seconds("delay", self.delay),
            after=checks.count("after", self.after, least=0),
        )


Step = Fault | Code | None


class FaultInjector(grpc.aio.ServerInterceptor):
    """`calls` counts the RPCs that have arrived, by full method name."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self._scripts: dict[str, Iterator[Fault]] = {}

    def script(self, method: str, steps: Iterable[Step]) -> None:
        """Replace the script of a method, or of a whole service."""
        if isinstance(steps, str) or not isinstance(steps, Iterable):
            raise TypeError(
                f"the script of {method} must be a list of steps, one for each RPC; got {steps!r}"
            )
        faults = (step if isinstance(step, Fault) else Fault(step) for step in steps)
        self._scripts[method_key(method).lower()] = (
            iter(list(faults)) if isinstance(steps, list | tuple) else faults
        )

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if method.endswith(FIRST_CONTACT):  # A channel's own RPC, which is no attempt of a call.
            return await continuation(handler_call_details)
        self.calls[method] += 1
        script = self._scripts.get(method.lower()) or self._scripts.get(
            method.lower().rpartition("/")[0] + "/"
        )
        fault = next(script, None) if script else None
        if fault and fault.delay:
            await asyncio.sleep(fault.delay)
        handler = await continuation(handler_call_details)
        if handler is None or fault is None or fault.code is None:
            return handler
        return rebuild(handler, partial(_failing, fault, handler.request_streaming))


def inject_faults(scripts: Mapping[str, Iterable[Step]] = {}) -> FaultInjector:
    """A server interceptor. Each RPC of a method takes the next step of that method's script.

    A step is a `Fault`, a status code, or `None` to let the RPC pass, as all do once the script ends.
    """
    injector = FaultInjector()
    for method, steps in scripts.items():
        injector.script(method, steps)
    return injector


def _failing(fault: Fault, streams_requests: bool, handler: Any, streams: bool) -> Any:
    trailers = ()
    if fault.pushback is not None:
        # Never 0, which hangs a grpcio client that has a native retry policy.
        milliseconds = -1 if fault.pushback < 0 else max(1, round(fault.pushback * 1000))
        trailers = ((PUSHBACK_KEY, str(milliseconds)),)  # type: ignore[assignment]
    status = fault.code, fault.message, trailers

    async def fail(request: Any, context: Any) -> None:
        if fault.after:
            counted = _Countdown(context, fault.after, status, streams)
            if inspect.isasyncgenfunction(handler):
                async with aclosing(handler(request, context)) as responses:
                    async for response in responses:
                        await counted.write(response)
            else:
                await handler(counted.requests() if streams_requests and not streams else request, counted)
        await context.abort(*status)

    def fail_sync_stream(request: Any, context: Any) -> Iterator[Any]:
        yield from islice(handler(request, context), fault.after)
        context.set_code(fault.code)
        context.set_details(fault.message)
        context.set_trailing_metadata(trailers)

    def fail_sync(request: Any, context: Any) -> None:
        def requests() -> Iterator[Any]:
            yield from islice(request, fault.after)
            context.abort(*status)
            raise grpc.aio.AbortError  # Older grpcio's abort() returns, and the handler must not see an end.

        handler(requests() if streams_requests else request, context)
        context.abort(*status)

    if not fault.after or inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler):
        return fail
    return fail_sync_stream if streams else fail_sync


class _Countdown:
    """A handler's context that aborts the RPC once enough messages have passed."""

    def __init__(self, context: Any, left: int, status: tuple[Any, ...], counts_responses: bool) -> None:
        self._context, self._left, self._status, self._counts_responses = (
            context,
            left,
            status,
            counts_responses,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def write(self, response: Any) -> None:
        await self._context.write(response)
        self._left -= 1
        if not self._left:
            await self._context.abort(*self._status)

    async def read(self) -> Any:
        if not self._counts_responses and not self._left:
            await self._context.abort(*self._status)
        request = await self._context.read()
        if not self._counts_responses and request is not grpc.aio.EOF:
            self._left -= 1
        return request

    async def requests(self) -> AsyncIterator[Any]:
        while (request := await self.read()) is not grpc.aio.EOF:
            yield request
