"""The server interceptor."""

from functools import partial
from typing import Any

import grpc

from anew.grpc.once.protocol import FIRST_CONTACT
from anew.grpc.once.rpc import refuse_if_expected
from anew.grpc.once.server import Once, first_contact
from anew.grpc.server.handlers import rebuild
from anew.grpc.server.uploads import Upload
from anew.grpc.server.wrappers import wrap_handler


def server_interceptor(*, once: Once | None = None) -> grpc.aio.ServerInterceptor:
    """Turns handlers' exceptions into statuses, and makes the caller's deadline the handler's.

    With `once`, the methods that it names start at most once for each idempotency key.
    """
    if not isinstance(once, Once | None):
        raise TypeError(f"once must be a Once([...], caller=..., store=...), not {once!r}")
    return _Interceptor(once)


class _Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self, once: Once | None) -> None:
        self._once = once
        # Each method's latest handler, ours for it, and whether it is once-only.
        self._known: dict[str, tuple[Any, Any, bool | None]] = {}

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method = handler_call_details.method
        if method.endswith(FIRST_CONTACT):
            return first_contact(self._once, method.removesuffix(FIRST_CONTACT))
        if (handler := await continuation(handler_call_details)) is None:
            return None
        known, ours, is_once = self._known.get(method, (None, None, None))
        if known is not handler:
            if len(self._known) >= 4096:
                self._known.clear()
            ours = (
                None if handler.request_streaming else rebuild(handler, partial(wrap_handler, method, None))
            )
            if is_once is None:
                is_once = self._once is not None and self._once.covers(method, handler)
            self._known[method] = handler, ours, is_once
        metadata = handler_call_details.invocation_metadata
        special = (
            self._once.intercept(method, handler, metadata)
            if is_once and self._once
            else refuse_if_expected(metadata)
        )
        return special or ours or rebuild(handler, partial(wrap_handler, method, Upload()))
