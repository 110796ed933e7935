"""The driver for a stream: a decorated async generator, or `policy.stream()`."""

from collections.abc import AsyncGenerator, Callable
from math import inf
from typing import Any

import grpc

from anew.retry import clock
from anew.retry.events import Reason, logger
from anew.retry.inputs import has_one_shot_input
from anew.retry.operation import operation_of
from anew.retry.options import Options
from anew.retry.run import Run
from anew.retry.runtime import current_task
from anew.retry.scope import INSTANT, Scope

_END = object()


def streaming(
    options: Options, function: Callable[..., Any], *, resume: bool
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """`function`'s items. With `resume` it is reopened with the last item; without, only until the first.

    Scopes cover the wait for one item, so none is open at a `yield`.
    """
    options.refuse_hedging("a stream")
    operation = operation_of(function)

    async def retried(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        deadline = clock.now() + options.timeout
        run = source = None
        items: Any = None
        sent = thrown = None
        try:
            while True:
                if resume or items is None:  # Each item may be awaited by another task.
                    started, task = clock.now(), current_task()
                    cancels = 0 if task is None else task.cancelling()
                try:
                    if items is None:
                        run = run or Run(options, operation, started, task, cancels)
                        run.deadline = deadline
                        with run.attempt(streaming=True):
                            source = function(*args, **kwargs)
                            if not hasattr(source, "__aiter__"):
                                source = await source
                            items = aiter(source)
                            item = await anext(items, _END)
                    elif deadline == inf and sent is None and thrown is None:
                        item = await items.__anext__()
                    else:
                        with Scope(deadline, deadline):
                            if thrown is not None:
                                item = await items.athrow(thrown)
                            else:
                                item = await (anext(items) if sent is None else items.asend(sent))
                except StopAsyncIteration:
                    return
                except Exception as error:
                    if error is thrown:
                        raise
                    if run is None:  # The attempt had made progress, so the count starts again.
                        run = Run(options, operation, started, task, cancels, 1)
                        run.deadline = deadline
                        if isinstance(error, TimeoutError) and clock.now() >= deadline - INSTANT:
                            run.stop = Reason.TIMEOUT
                        elif not resume:
                            run.stop = Reason.COMMITTED
                    if has_one_shot_input(function, () if resume else args, kwargs):
                        run.stop = run.stop or Reason.SPENT_INPUT
                    try:
                        await _close(source, items)
                    except Exception:
                        logger.exception("%s: closing the failed stream failed too", operation.name)
                    source = items = None
                    if not await run.failed(error):
                        raise
                else:
                    if run is not None:
                        hooks, run = run.succeeded(), None
                        if hooks:
                            await hooks
                        if item is _END:
                            return
                    if resume:
                        args = (item,)
                    try:
                        sent, thrown = (yield item), None
                    except BaseException as error:
                        if isinstance(error, GeneratorExit) or not hasattr(items, "athrow"):
                            raise
                        thrown = error
                    continue
                await run.rest()
        finally:
            if run is not None:
                run.abandon()
            await _close(source, items)

    return retried


async def _close(source: object, items: Any) -> None:
    if isinstance(source, grpc.aio.Call):
        source.cancel()  # grpcio does not cancel a stream that is merely dropped.
    if hasattr(items, "aclose"):
        await items.aclose()
