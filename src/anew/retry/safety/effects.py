"""Effects that must not be repeated: how a send-once RPC or a POST tells every layer around it.

The RPC counts itself in each enclosing scope. A scope costs about as much as the rest of a first try,
so attempts get one only once a module that can send such RPCs has been imported.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from anew.errors.chain import related
from anew.retry.scope import Scope, current
from anew.retry.timing import clock

_ATTRIBUTE = "_anew_sent_once"

in_use = False  # Whether attempts need a scope.
_sent = 0

_MOST_KEYS = 1000  # A call that has made more once-only calls than this is not run again.


class Keyed(Protocol):
    name: str  # Stands for its key.

    @property
    def may_have_run(self) -> bool: ...


K = TypeVar("K", bound=Keyed)


class AlreadySentError(RuntimeError):
    """The RPC was not made, because another attempt of an enclosing call has made it."""


def announce() -> None:
    """A protocol's module calls this as it is imported. Attempts listen for its effects from then on."""
    global in_use
    in_use = True


def claim(method: str) -> Callable[[], None]:
    """Count an RPC that is about to be sent. Call the result, once, if it ends without having left.

    Raises `AlreadySentError` if a task that an earlier attempt left behind has sent the same method.
    """
    scopes = _chain()
    for scope in scopes:
        if any(n and name == method and by != scope.attempt for (name, by), n in scope.sends().items()):
            raise AlreadySentError(
                f"{method} was not sent, because another attempt of the retried code around it has sent it. "
                "End an attempt's tasks with it, as a TaskGroup does; start an unrelated task with "
                "context=contextvars.Context(); or pass idempotent=True if a repeat is safe"
            )
    _count(scopes, method, 1)
    return lambda: _count(scopes, method, -1)


def recall(method: str, call: K, gist: Callable[[], int]) -> K | None:
    """Note a once-only call with the caller's own key. Gives an earlier attempt's that it repeats.

    `gist` gives a hash of its request. Raises `AlreadySentError` if an earlier attempt has sent that request
    with another key: the code is making a key each time it runs, so the server cannot recognise the repeat.
    """
    if not (scopes := _chain()):
        return None
    repeated, place, request = None, (method, call.name), gist()
    for scope in scopes:
        keyed = scope.sends().keyed or {}
        if place in keyed:
            attempt, _, earlier = keyed[place]
            if attempt != scope.attempt and earlier.may_have_run:
                repeated = repeated or earlier
        elif any(
            its == request and attempt != scope.attempt and name == method and earlier.may_have_run
            for (name, _), (attempt, its, earlier) in keyed.items()
        ):
            raise AlreadySentError(
                f"{method} was not sent, because an earlier attempt of the retried code around it has sent "
                "the same request with another key. Make the key outside that code. If this is another "
                "operation with an equal request, pass idempotent=True"
            )
    for scope in scopes:
        if (sends := scope.sends()).keyed is None:
            sends.keyed = {}
        if len(sends.keyed) >= _MOST_KEYS:
            sends.keyed.clear()
            scope.count_send(method, 1)
        sends.keyed[place] = scope.attempt, request, call
    return repeated


def count_unscoped() -> None:
    """Like `claim`, where there is no scope to tell."""
    global _sent
    _sent += 1


def report_remote(method: str) -> None:
    """The server of `method` says that its handler sent a send-once method."""
    _count(_chain(), method, 1)


def any_sent() -> bool:
    """What an attempt without a scope must go by. It began before any protocol was imported."""
    return _sent > 0


def attach(error: BaseException) -> None:
    """Note the effect on the RPC's error too, for a layer that gets it from a task outside its scope."""
    vars(error)[_ATTRIBUTE] = clock.now()


def is_attached(error: BaseException, since: float) -> bool:
    """Whether `error`, or an error behind it that is no older than `since`, comes of such an RPC."""
    for other in related(error):
        if _ATTRIBUTE in other.__dict__ and (other is error or other.__dict__[_ATTRIBUTE] >= since):
            return True
    return False


def _count(scopes: list[Scope], method: str, change: int) -> None:
    global _sent
    _sent += change
    for scope in scopes:
        scope.count_send(method, change)


def _chain() -> list[Scope]:
    """The scopes around this code, with those that have ended: their call may be in its next attempt."""
    scopes, scope = [], current.get()
    while scope is not None:
        scopes.append(scope)
        scope = scope.parent
    return scopes
