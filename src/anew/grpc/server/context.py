"""The context that an ordinary handler gets: grpcio's, watched for the ways in which the handler can fail."""

from functools import partial
from typing import Any

import grpc

from anew.errors.status import parse_code
from anew.grpc.once.protocol import without_verdict
from anew.grpc.server.replies import with_sent_once
from anew.grpc.server.uploads import Upload
from anew.retry.scope import Scope


class Context:
    def __init__(self, context: Any, scope: Scope, upload: Upload | None) -> None:
        self._context, self._scope, self._upload = context, scope, upload

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def read(self) -> Any:
        request = await self._context.read()
        if request is grpc.aio.EOF and self._upload is not None:
            await self._upload.confirm_end(self._context)
        return request

    def abort(self, code: Any, details: str = "", trailing_metadata: Any = ()) -> Any:
        """Returns what grpcio's does, which an async handler awaits."""
        if self._scope.has_sent_once():
            trailing_metadata = with_sent_once(trailing_metadata or self.trailing_metadata(), failed=True)
        return self._context.abort(code, details, without_verdict(trailing_metadata))

    def set_trailing_metadata(self, trailers: Any) -> None:
        self._context.set_trailing_metadata(without_verdict(trailers))

    def abort_with_status(self, status: grpc.Status) -> Any:
        return self.abort(status.code, status.details, status.trailing_metadata)


class SyncContext(Context):
    """Adds the getters that grpcio gives only to async handlers."""

    def __init__(self, context: Any, scope: Scope, upload: Upload | None) -> None:
        super().__init__(context, scope, upload)
        self._set: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("code", "details", "trailing_metadata"):
            return partial(self._set.get, name)
        return getattr(self._context, name)

    def set_code(self, code: Any) -> None:
        self._context.set_code(self._keep("code", code))

    def set_details(self, details: str) -> None:
        self._context.set_details(self._keep("details", details))

    def set_trailing_metadata(self, trailers: Any) -> None:
        super().set_trailing_metadata(self._keep("trailing_metadata", trailers))

    def _keep(self, name: str, value: Any) -> Any:
        self._set[name] = value
        return value


def mark_sent_once(context: Context, *, raised: bool) -> None:
    """For a status that grpcio is going to send from what the context holds."""
    failed = raised or parse_code(context.code() or 0) is not grpc.StatusCode.OK
    context.set_trailing_metadata(with_sent_once(context.trailing_metadata(), failed=failed))
