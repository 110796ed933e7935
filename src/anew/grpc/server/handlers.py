"""Rebuilding a server's method handler around its function."""

from collections.abc import Callable
from typing import Any

import grpc


def rebuild(handler: Any, wrap: Callable[[Any, bool], Any]) -> Any:
    """`handler`, with its function replaced by `wrap(function, streams_responses)`."""
    shape = "_".join(
        "stream" if flag else "unary" for flag in (handler.request_streaming, handler.response_streaming)
    )
    return getattr(grpc, f"{shape}_rpc_method_handler")(
        wrap(getattr(handler, shape), handler.response_streaming),
        handler.request_deserializer,
        handler.response_serializer,
    )
