"""Everything that leans on grpcio's faults or private names. Each has a test in `tests/test_quirks.py`."""

import asyncio
import gc
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata, _call, _interceptor

LOCALLY_CANCELLED = "Locally cancelled by application!"

# Core's deadline overflows some centuries from now, and the call then expires at once.
LONGEST_TIMEOUT = 1e9

# How Core words the failure of a call that found no connection.
_UNCONNECTED = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "DNS resolution failed",
    "errors resolving",
    "empty address list",
)
_BODY_WITHOUT_STATUS = "Data frame with END_STREAM flag received"


# Statuses that do not mean what they say.


def is_false_internal(status: AioRpcError) -> bool:
    """A write that fails replaces the server's status with this, before or after it comes (grpc#36066)."""
    return status.code() is StatusCode.INTERNAL and status.details() == "Internal error from Core"


def is_transport_cancel(status: AioRpcError) -> bool:
    """Whether a CANCELLED is a server's own, for a call that it will not start, or a reset stream.

    Only the text tells. A handler's CANCELLED has the handler's message, or an empty one. A proxy may add
    any headers, so only trailers of gRPC's or ours show that a handler has forwarded this one.
    """
    details = status.details() or ""
    is_its_text = status.code() is StatusCode.CANCELLED and (
        details == "CANCELLED" or "RST_STREAM" in details
    )
    return is_its_text and not any(
        key.startswith(("grpc-", "anew-")) for key, _ in status.trailing_metadata() or ()
    )


def is_error_page(status: AioRpcError) -> bool:
    """A stream can meet the end of a proxy's 502 page before its headers, and then loses the HTTP status."""
    is_its_code = status.code() in (StatusCode.UNKNOWN, StatusCode.INTERNAL)  # INTERNAL if a reset follows.
    return is_its_code and _BODY_WITHOUT_STATUS in (status.details() or "")


def says_unconnected(error: BaseException) -> bool:
    """Whether the text is that of a call that found no connection. A relay may have forwarded it."""
    return (
        isinstance(error, AioRpcError)
        and error.code() is StatusCode.UNAVAILABLE
        and (error.details() or "").startswith(_UNCONNECTED)
        and not error.trailing_metadata()
    )


def comes_of_failed_write(cancellation: asyncio.CancelledError) -> bool:
    """grpcio raises CancelledError at a writer whose RPC was cancelled, though nobody cancelled its task."""
    return isinstance(cancellation.__context__, grpc.aio.InternalError)


# grpcio's call objects.


def peek(answer: Coroutine[Any, Any, Any]) -> Any:
    """What a call that is done answers, without yielding to the event loop. `None` if it has no answer."""
    try:
        answer.send(None)
    except StopIteration as stop:
        return stop.value
    except Exception:  # An interceptor failed; awaiting the call tells how.
        return None
    answer.close()
    return None


def snapshot(call: Any) -> AioRpcError:
    """The status that a call has at this moment, which a failed write may yet replace."""
    return AioRpcError(
        peek(call.code()) or StatusCode.UNKNOWN,
        peek(call.initial_metadata()) or Metadata(),
        peek(call.trailing_metadata()) or Metadata(),
        peek(call.details()),
        peek(call.debug_error_string()),
    )


def trailers_if_ok(call: Any) -> Any:
    """The trailers of a call that has ended OK, else `None`. The public way takes five times as long."""
    if (core := getattr(call, "_cython_call", None)) is not None:
        return core._status.trailing_metadata() or () if core.is_ok() else None
    return peek(call.trailing_metadata()) or () if peek(call.code()) is StatusCode.OK else None


def on_end(call: Any, callback: Callable[[], None]) -> None:
    """Call back, perhaps more than once, when awaiting `call` would give its outcome.

    `add_done_callback` never fires for a unary response that fails without a status, for bad metadata
    or a bad request, nor before grpcio 1.83 if an interceptor raises. Their tasks do end.
    """
    if (core := getattr(call, "_cython_call", None)) is not None:
        may_be_bad = call._metadata or type(getattr(call, "_request", None)) is not bytes
        if may_be_bad and (response := getattr(call, "_call_response", None)):
            response.add_done_callback(lambda _: callback())
        core.add_done_callback(callback)
    elif (interceptors := getattr(call, "_interceptors_task", None)) is not None:
        interceptors.add_done_callback(partial(_on_intercepted, callback))
    elif call.done():  # An interceptor's bare response takes no callback.
        callback()
    else:
        call.add_done_callback(lambda _: callback())


def _on_intercepted(callback: Callable[[], None], interceptors: "asyncio.Task[Any]") -> None:
    if interceptors.cancelled() or interceptors.exception():
        callback()
    else:
        on_end(interceptors.result(), callback)


def cancel(call: Any, *, even_if_done: bool = False) -> None:
    """Cancel the RPC in Core, and leave grpcio's tasks to collect what Core then hands back.

    `call.cancel()` cancels those tasks, and so leaks a kilobyte, or a whole response that has just
    come. It also ignores a call that a failed write has marked as done, and before grpcio 1.83 it
    raises what an interceptor raised.
    """
    if (interceptors := getattr(call, "_interceptors_task", None)) is not None:
        if not (interceptors.cancel() or interceptors.cancelled() or interceptors.exception()):
            cancel(interceptors.result(), even_if_done=even_if_done)
    elif (core := getattr(call, "_cython_call", None)) is None:
        call.cancel()
    elif even_if_done or not core.done():
        core.cancel(LOCALLY_CANCELLED)
        if poller := getattr(call, "_async_request_poller", None):
            poller.cancel()


def reading_call() -> Any:
    """Inside a request iterator: the native call that reads it, through whatever wraps it; or `None`.

    An interceptor that awaits the call hides it, until a failed write has replaced its status.
    """
    task = asyncio.current_task()
    frame = getattr(task and task.get_coro(), "cr_frame", None)
    reader = frame and frame.f_locals.get("self")
    return reader if isinstance(reader, grpc.aio.Call) else None


# The memory of streams. grpcio hands each operation to Core as a batch, awaits a future, and then frees the
# batch. If that await raises, because the batch failed or the task was cancelled, the batch is never freed:
# a few hundred bytes, or a message that has just come and the socket's buffer that it lies in.

_Operation = Coroutine[Any, Any, Any]


def plug_leaks(call: Any) -> None:
    """Make a stream free all of its batches from now on. Its errors and cancellations stay as they were."""
    if isinstance(call, _call.Call):
        call._cython_call = _TidyCore(call._cython_call)
    elif isinstance(call, _interceptor._StreamCallResponseIterator):
        plug_leaks(call._call)
    elif (interceptors := getattr(call, "_interceptors_task", None)) is not None:
        # Interceptors that never wait have made their call by then, and its task has yet to open it.
        interceptors.get_loop().call_soon(_plug_intercepted, interceptors)


def _plug_intercepted(interceptors: "asyncio.Task[Any]") -> None:
    if not interceptors.done():
        interceptors.add_done_callback(_plug_intercepted)
    elif not (interceptors.cancelled() or interceptors.exception()):
        plug_leaks(interceptors.result())


class _TidyCore:
    """Stands in for the Cython half of one call."""

    def __init__(self, core: Any) -> None:
        self._core, self.done = core, core.done  # Every write asks, and `__getattr__` is slow.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def __repr__(self) -> str:
        return repr(self._core)

    def receive_serialized_message(self) -> _Operation:
        return _step(self._core.receive_serialized_message(), [])  # A failure gives EOF, as in grpcio.

    def send_serialized_message(self, message: bytes) -> _Operation:
        return _step(self._core.send_serialized_message(message), [], raises=True)

    def send_receive_close(self) -> _Operation:
        return _step(self._core.send_receive_close(), [], raises=True)

    def initiate_unary_stream(self, *args: Any) -> _Operation:
        return self._open(lambda _: self._core.initiate_unary_stream(*args), bool)

    def initiate_stream_stream(self, metadata: Any, on_sent: Callable[[], None], *args: Any) -> _Operation:
        return self._open(lambda sent: self._core.initiate_stream_stream(metadata, sent, *args), on_sent)

    def stream_unary(self, metadata: Any, on_sent: Callable[[], None], *args: Any) -> _Operation:
        return self._open(lambda sent: self._core.stream_unary(metadata, sent, *args), on_sent)

    async def _open(self, begin: Callable[[Any], _Operation], on_sent: Callable[[], object]) -> Any:
        """A call that could not open must have its status before writers go on, or it seems connected."""
        failures: list[Exception] = []
        response = await _step(begin(lambda: failures or on_sent()), failures)
        if failures:
            await self._core.status()
            on_sent()
        return response


async def _step(operation: _Operation, failures: list[Exception], raises: bool = False) -> Any:
    """Await `operation`, which sees each of its batches succeed. If cancelled, leave it to end by itself."""
    while True:
        try:
            batch = operation.send(None)
        except StopIteration as stop:
            if not (raises and failures):
                return stop.value
            raise failures.pop() from None
        try:
            await _completion(batch, failures)
        except asyncio.CancelledError:
            batch.add_done_callback(partial(_step_unattended, operation))
            raise


def _step_unattended(operation: _Operation, _: object) -> None:
    with suppress(Exception):  # Its end, too.
        batch = operation.send(None)
        _completion(batch, [])
        batch.add_done_callback(partial(_step_unattended, operation))


def _completion(batch: Any, failures: list[Exception]) -> "asyncio.Future[Any]":
    """Like `shield(batch)`, but a failure goes to `failures`, and it costs no turn of the event loop."""
    if isinstance(batch, asyncio.Task):  # Core refused a batch, and grpcio waits for the status.
        return asyncio.shield(batch)
    completion: asyncio.Future[None] = batch.get_loop().create_future()

    def complete(failure: Exception | None) -> None:
        del batch.set_result, batch.set_exception
        batch.set_result(None)
        if failure is not None:
            failures.append(failure)
        if not completion.done():
            completion.set_result(None)

    batch.set_result = batch.set_exception = complete
    return completion


# What grpcio and Google's clients expect of objects that stand in for grpcio's.


class ForeignCall:
    """Before grpcio 1.83, closing any channel raises if a task waits in a call that has no `_channel`."""

    _channel = None


class ForeignWriter:
    """A call that an interceptor returns. grpcio's `write()` asks it whether the requests have ended."""

    def _has_stopped_writing(self) -> bool:
        raise NotImplementedError

    _done_writing_flag = property(lambda self: self._has_stopped_writing())


def pass_as_response_iterator(kind: type) -> None:
    """Under an interceptor that wraps the responses, `write()` refuses a call of any other class."""
    _interceptor.StreamStreamCallResponseIterator.register(kind)


class ForeignChannel:
    """Google Cloud's transports append an interceptor to this list, which must be the real channel's."""

    _channel: Any

    @property
    def _unary_unary_interceptors(self) -> Any:
        return self._channel._unary_unary_interceptors


class ForeignMultiCallable:
    """One that `retry.operation.stub_method` recognises."""

    def __init__(self, channel: object, method: str) -> None:
        self._references, self._method = [channel], method.encode()


def has_interceptors(channel: Any, shape: str) -> bool:
    """A channel that does not say is taken to have some."""
    return bool(getattr(channel, f"_{shape}_interceptors", True))


def interceptors_of(channel: Any) -> list[Any]:
    shapes = "unary_unary", "unary_stream", "stream_unary", "stream_stream"
    return [each for shape in shapes for each in getattr(channel, f"_{shape}_interceptors", None) or ()]


def loop_of(channel: Any) -> asyncio.AbstractEventLoop:
    """A channel belongs to one event loop, which need not be running yet."""
    return getattr(channel, "_loop", None) or asyncio.get_running_loop()


# What an interceptor can learn from its continuation.


def _intercepted_call(continuation: Any) -> Any:
    step = getattr(continuation, "func", None)  # A method of the call or, in older releases, a closure.
    cells = getattr(step, "__closure__", None) or ()
    owners = getattr(step, "__self__", None), *(cell.cell_contents for cell in cells)
    return next((owner for owner in owners if isinstance(owner, _interceptor.InterceptedCall)), None)


def channel_state_behind(continuation: Any) -> grpc.ChannelConnectivity | None:
    """The state of the intercepted channel, or `None` where it cannot be told."""
    core = getattr(_intercepted_call(continuation), "_channel", None)
    number = core and core.check_connectivity_state(False)
    return next((state for state in grpc.ChannelConnectivity if state.value[0] == number), None)


class _Writes(asyncio.Queue[Any]):
    def __init__(self, copy: Callable[[Any], Any], end: object) -> None:
        super().__init__(maxsize=1)
        self._copy, self._end, self._ended = copy, end, False

    def put_nowait(self, item: Any) -> None:
        self._ended = self._ended or item is self._end
        super().put_nowait(item if item is self._end else self._copy(item))

    def has_ended(self) -> bool:
        return self._ended


def copy_writes(continuation: Any, copy: Callable[[Any], Any]) -> Callable[[], bool]:
    """Replace the queue of an intercepted call's `write()`, before its first use. Gives a test of its end.

    grpcio's own queue holds the caller's object, which the caller may then change. And grpcio does not
    look whether `done_writing()` waits in it, so it accepts a `write()` after that, and drops it.
    """
    call, name = _intercepted_call(continuation), "_FINISH_ITERATOR_SENTINEL"
    end = getattr(call, name, None) or getattr(_interceptor, name, None)
    if end is None or getattr(call, "_write_to_iterator_queue", None) is None:
        return bool
    call._write_to_iterator_queue = writes = _Writes(copy, end)
    return writes.has_ended


# The server.


def async_contexts_behind(context: Any) -> list[Any]:
    """The async context that a sync handler's context stands for; none if a wrapper hides it.

    Only that one can read past the end of a request stream, and grpcio keeps it in a C field.
    """
    native = getattr(context.invocation_metadata, "__self__", None)  # Past wrappers that only forward.
    return [field for field in gc.get_referents(native) if type(field).__name__ == "_ServicerContext"]
