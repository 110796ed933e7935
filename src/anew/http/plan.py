"""A policy's options, applied to one HTTP request."""

from collections.abc import Hashable, Mapping
from typing import Any

from anew.errors.predicates import is_retryable, is_transient
from anew.retry.gates.destination import address_of, origin_of
from anew.retry.gates.identity import Identity
from anew.retry.options import Default, Options
from anew.retry.plan import Plan


def for_requests(options: Options) -> Options:
    """Whether a request may be repeated is decided where it is sent, so the run need not ask."""
    on = is_transient if options.on is is_retryable else options.on
    return Options({"on": on, "idempotent": True}, options)


class RequestPlan(Plan):
    """Its function takes the request, which shows all that an error could."""

    __slots__ = ("request",)
    request: Any

    @property
    def name(self) -> str:
        method = self.request.method
        return self.options.name or f"{method if method.isalpha() else 'HTTP'} {origin_label(self.request)}"

    @property
    def infers_destinations(self) -> bool:
        return False

    def place_of(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        if self.options.per is None and self.options.budget is Default.BUDGET:
            return address_of(self.request)
        return Plan.place_of(self, args, kwargs)

    def shared_circuit(self) -> Hashable:
        return origin_label(self.request)

    def identity_of(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Identity:
        """An outer layer's next attempt makes the request anew, and perhaps the client too."""
        return Identity(RequestPlan, [self.request.method, self.request.url])


def origin_label(request: Any) -> str:
    url = request.url
    return origin_of(f"{url.scheme}://{url.netloc.decode()}") or "(no origin)"
