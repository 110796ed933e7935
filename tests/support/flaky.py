import anyio
import grpc

from anew import RetryableError
from tests.support.virtual import now


class Flaky:
    """An async callable that fails `failures` times and then returns "ok"."""

    def __init__(self, failures=float("inf"), error=RetryableError, takes=0):
        self.failures, self.error, self.takes = failures, error, takes
        self.times = []

    @property
    def calls(self):
        return len(self.times)

    @property
    def waits(self):
        return [round(b - a, 6) for a, b in zip(self.times, self.times[1:], strict=False)]

    async def __call__(self, *args, **kwargs):
        self.times.append(now())
        fails = self.calls <= self.failures
        if self.takes:
            await anyio.sleep(self.takes)
        if fails:
            raise self.error() if callable(self.error) else self.error
        return "ok"


def rpc_error(code="UNAVAILABLE", *trailers, details="down"):
    return grpc.aio.AioRpcError(
        grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details
    )


def pushback(value, code="UNAVAILABLE"):
    return rpc_error(code, ("grpc-retry-pushback-ms", value))


def note(error):
    (text,) = error.__notes__
    return text


def summary(events):
    return [(event.kind, event.attempt, event.reason) for event in events]


RECOVERY = [("retry", 1, "backoff"), ("retry", 2, "backoff"), ("recovered", 3, None)]

GIVE_UP = [*RECOVERY[:2], ("gave_up", 3, "attempts")]


async def hangs():
    await anyio.sleep(100)


async def converts():
    try:
        await anyio.sleep(100)
    finally:
        raise RetryableError
