"""Reading a gRPC service config (gRFC A6).

Like grpc-go, this matches field names in any case. Like grpcio, it takes numbers in quotes.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import inf
from operator import mul
from typing import Any, NoReturn

import backoff
from grpc import StatusCode

from anew.errors.status import parse_code
from anew.grpc.client.throttle import Throttle
from anew.retry.matching import never
from anew.retry.policy import Policy, retrying

ServiceConfig = str | bytes | Mapping[str, Any]

_MOST_ATTEMPTS = 5


@dataclass(frozen=True)
class MethodConfig:
    policy: Policy | None = None
    timeout: float = inf
    wait_for_ready: bool | None = None


def parse(config: ServiceConfig) -> tuple[dict[str, MethodConfig], Throttle | None]:
    """The entries by `/service/method` or `/service/` in lower case, or `""` for all; and the throttle."""
    if isinstance(config, str | bytes | bytearray):
        try:
            config = json.loads(config.removeprefix("\ufeff") if isinstance(config, str) else config)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"service_config: $ is not JSON ({error}); it must be the JSON itself, not a file name"
            ) from None
    elif not isinstance(config, Mapping):
        raise TypeError(f"service_config must be JSON text, bytes or a mapping, not {type(config).__name__}")
    root = _Node(config, "$")
    entries: dict[str, MethodConfig] = {}
    for entry in root["methodConfig"].items():
        parsed = _method_config(entry)
        for name in entry["name"].items():
            service, method = name["service"].text(), name["method"].text()
            if method and not service:
                name["service"].fail("is required where there is a method")
            key = f"/{service}/{method}".lower() if service else ""
            if entries.setdefault(key, parsed) is not parsed:
                name.fail("repeats a name of an earlier entry")
    if throttling := root["retryThrottling"]:
        return entries, Throttle(throttling["maxTokens"].number(most=1000), throttling["tokenRatio"].number())
    return entries, None


def _method_config(entry: "_Node") -> MethodConfig:
    retry, hedging, timeout, ready = (
        entry[key] for key in ("retryPolicy", "hedgingPolicy", "timeout", "waitForReady")
    )
    if retry and hedging:
        entry.fail("has both retryPolicy and hedgingPolicy; keep one")
    if ready and not isinstance(ready.value, bool):
        ready.expected("true or false")
    policy = _retry_policy(retry) if retry else _hedging_policy(hedging) if hedging else None
    return MethodConfig(policy, (timeout and timeout.duration()) or inf, ready.value)  # grpcio: 0s is none.


def _retry_policy(node: "_Node") -> Policy:
    codes = node["retryableStatusCodes"]
    if not codes:
        codes.expected("a list of status codes")
    if not codes.items():  # Google's own configs say "no retries" in this way.
        return retrying(on=never, attempts=1)
    attempts = _attempts(node)
    first, longest = (
        node["initialBackoff"].duration(positive=True),
        node["maxBackoff"].duration(positive=True),
    )
    waits = list(accumulate([node["backoffMultiplier"].number()] * attempts, mul, initial=first))
    return retrying(
        on=_matching(codes), attempts=attempts, wait=partial(backoff.constant, waits), max_wait=longest
    )


def _hedging_policy(node: "_Node") -> Policy:
    delay = node["hedgingDelay"].duration() if node["hedgingDelay"] else 0.0
    return retrying(
        on=_matching(node["nonFatalStatusCodes"]), attempts=_attempts(node), wait=0, hedge_after=delay
    )


def _attempts(policy: "_Node") -> int:
    node = policy["maxAttempts"]
    if not node:
        return _MOST_ATTEMPTS
    wanted = "a whole number above 1"
    attempts = node.number(wanted=wanted)
    if attempts < 2 or attempts % 1:
        node.expected(wanted)
    return min(int(attempts), _MOST_ATTEMPTS)


def _matching(codes: "_Node") -> Any:
    return [code for node in codes.items() if (code := node.code()) is not StatusCode.OK] or never


@dataclass(frozen=True)
class _Node:
    """A JSON value and its path. An absent or null one is false."""

    value: Any
    path: str

    def __bool__(self) -> bool:
        return self.value is not None

    def __getitem__(self, name: str) -> "_Node":
        if not isinstance(self.value, Mapping):
            self.expected("an object")
        found = [
            value for key, value in self.value.items() if str(key).replace("_", "").lower() == name.lower()
        ]
        node = _Node(found[0] if found else None, f"{self.path}.{name}")
        if len(found) > 1:
            node.fail("is given twice, in different spellings")
        return node

    def items(self) -> list["_Node"]:
        if self and not isinstance(self.value, list | tuple):
            self.expected("a list")
        return [_Node(item, f"{self.path}[{index}]") for index, item in enumerate(self.value or ())]

    def text(self) -> str:
        if self and not isinstance(self.value, str):
            self.expected("text")
        return str(self.value or "").strip()

    def number(self, most: float = 1e18, wanted: str = "") -> float:
        try:
            number = float(self.value)
        except (TypeError, ValueError, OverflowError):
            number = 0.0
        if isinstance(self.value, bool) or not 0 < number <= most:
            self.expected(wanted or f"a number above 0 and at most {most:g}")
        return number

    def duration(self, positive: bool = False) -> float:
        match = isinstance(self.value, str) and re.fullmatch(
            r"([0-9]{1,12}\.?[0-9]*|\.[0-9]+) ?[sS]", self.value.strip()
        )
        if not match or (positive and not float(match[1])):
            self.expected(f'seconds {"above zero " if positive else ""}in the form "0.1s"')
        return float(match[1])

    def code(self) -> StatusCode:
        try:
            return parse_code(self.value)
        except (TypeError, ValueError):
            self.expected("a status code's name or number")

    def expected(self, what: str) -> NoReturn:
        self.fail(f"must be {what}, not {self.value!r:.80}" if self else f"is missing; it must be {what}")

    def fail(self, problem: str) -> NoReturn:
        raise ValueError(f"service_config: {self.path} {problem}")
