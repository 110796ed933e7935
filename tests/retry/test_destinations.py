"""Limits belong to a destination: what tells calls apart, and what that costs."""

import asyncio
import gc
import weakref
from functools import partial

import httpx
import pytest

from anew import Breaker, BreakerOpenError, Budget, RetryableError, is_transient, retrying
from anew.retry.gates.destination import address_of, origin_among, origin_of
from anew.retry.operation import operation_of
from tests.support.flaky import Flaky, note
from tests.support.virtual import now, on_asyncio
from tests.support.web import Web


@pytest.mark.parametrize(
    ("url", "origin"),
    [
        ("https://API.example.com:443/a?key=1#b", "https://api.example.com"),
        (" HTTP://example.com:8080 ", "http://example.com:8080"),
        ("postgresql+asyncpg://me:p@ss@db_1:5432/shop", "postgresql+asyncpg://db_1:5432"),
        ("http://[::1]:81/@me", None),
        ("http://[::1]:81/", "http://[::1]:81"),
        ("https://example.com/@me", "https://example.com"),
        ("redis://me:123/456@cache", None),
        ("redis://me:123456?x@cache", None),
        ("postgres://app:p@ssw0rd#1@db/x", None),
        ("amqp://me:a@secret/z@queue/", None),
        ("http://localhost:81/users?email=a@b.test", "http://localhost:81"),
        ("see https://example.com", None),
        ("http://a\nb/", None),
        ("x" * 10**6, None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_origin_has_no_path_query_or_password(url, origin):
    assert origin_of(url) == origin == origin_among([1, "text", url])


def test_a_credential_is_known_by_a_hash_of_its_header_or_parameter():
    def address(url="http://a.test/", **headers):
        return address_of(
            httpx.Request("GET", url, headers={k.replace("_", "-"): v for k, v in headers.items()})
        )

    others = [
        address(authorization="secret"),
        address(x_api_key="other"),
        address("http://a.test/?key=third"),
    ]
    assert len({address(), address("http://b.test/"), *others}) == 5 and "secret" not in repr(others)
    assert address() == address("http://a.test/b?page=2", idempotency_key="1", accept="*/*")
    signed = [
        address(authorization=f"AWS4 Credential={who}/s3, Signature={n}") for who, n in ("a1", "a2", "b2")
    ]
    assert signed[0] == signed[1] != signed[2]


def test_a_url_is_found_in_the_objects_that_hold_one_and_a_broken_one_is_passed_over():
    class ShortUrl:
        def __str__(self):
            raise RuntimeError("detached")

    for holder in httpx.URL("http://a.test/b"), httpx.Request("GET", "http://a.test/b"):
        assert origin_among([ShortUrl(), holder]) == "http://a.test"


def own_waits():
    yield from [1, 10, 60, 300]


def refused(host="api", key=""):
    request = httpx.Request("GET", f"http://me:secret@{host}.test/path?q=1", headers={"Authorization": key})
    return httpx.ConnectError("", request=request)


class Device:
    def __init__(self, name):
        self.name = name

    def __eq__(self, other):
        return True

    async def call(self, serve):
        return await serve(self.name, ConnectionError)


class Slotted:
    __slots__ = ("name",)
    __init__, call = Device.__init__, Device.call


DEVICES = {(kind, name): kind(name) for kind in (Device, Slotted) for name in ("dead", "live")}


async def by_url(serve, url):
    return await serve(url.split(".")[0][7:], ConnectionError)


async def by_name(serve, name):
    return await serve(name, ConnectionError)


def per(policy):
    return policy.replace(per=lambda serve, name: name)


async def in_a_lambda(policy, serve, to):
    url = f"http://{to}.test/"
    await policy.call(lambda: by_url(serve, url))


async def in_a_block(policy, serve, to):
    url = f"http://{to}.test/"
    async for attempt in policy:
        async with attempt:
            await by_url(serve, url)


SHARED = Budget()

# Each way to call, and whether it tells the two destinations apart.
WAYS = {
    "origin": (lambda policy, serve, to: policy.call(lambda: serve(to, partial(refused, to))), True),
    "credential": (lambda policy, serve, to: policy.call(lambda: serve(to, partial(refused, key=to))), True),
    "url": (lambda policy, serve, to: policy.call(by_url, serve, f"http://{to}.test/{now()}"), True),
    "url keyword": (
        lambda policy, serve, to: policy.call(partial(by_url, url=f"http://{to}.test"), serve),
        True,
    ),
    "url in a lambda": (in_a_lambda, True),
    "url in a block": (in_a_block, True),
    "bound method": (lambda policy, serve, to: policy.call(DEVICES[Device, to].call, serve), True),
    "self": (lambda policy, serve, to: policy(Device.call)(DEVICES[Device, to], serve), True),
    "slots": (lambda policy, serve, to: policy.call(DEVICES[Slotted, to].call, serve), True),
    "per": (lambda policy, serve, to: per(policy).call(by_name, serve, to), True),
    "per and a Budget": (
        lambda policy, serve, to: per(policy.replace(budget=SHARED)).call(by_name, serve, to),
        True,
    ),
    "nothing": (lambda policy, serve, to: policy.call(by_name, serve, to), False),
    "a Budget": (
        lambda policy, serve, to: policy.replace(budget=SHARED).call(lambda: serve(to, partial(refused, to))),
        False,
    ),
}


@pytest.mark.parametrize("way", WAYS)
@on_asyncio
async def test_a_dead_destination_is_limited_and_its_neighbour_is_not(way, monkeypatch):
    monkeypatch.setitem(globals(), "SHARED", Budget())
    (call, apart), calls = WAYS[way], {"dead": 0, "live": 0}

    async def serve(name, error):
        calls[name] += 1
        if name == "dead" or calls[name] < 5:
            raise error()

    dead = partial(call, retrying(on=is_transient), serve, "dead")
    await asyncio.gather(*(dead() for _ in range(20)), return_exceptions=True)
    live = call(retrying(on=is_transient), serve, "live")
    *_, result = await asyncio.gather(*(dead() for _ in range(20)), live, return_exceptions=True)
    assert (result is None) is apart and calls["dead"] < 20 * 5 + 30


@pytest.mark.parametrize(
    ("url", "limited"), [("http://dead.test/", False), ("http://live.test/", True), (1, False)]
)
@on_asyncio
async def test_a_success_lifts_the_limit_of_each_destination_that_it_may_have_reached(url, limited):
    flaky = Flaky(error=partial(refused, "dead"))

    @retrying(on=is_transient)
    async def fetch(url, fails=True):
        return fails and await flaky()

    async def burst():
        before = flaky.calls
        await asyncio.gather(
            *(fetch("http://dead.test/" if url != 1 else 1) for _ in range(20)), return_exceptions=True
        )
        return flaky.calls - before

    assert await burst() == 100
    await fetch(url, fails=False)
    assert (await burst() < 100) is limited


@on_asyncio
async def test_a_credential_that_changes_with_each_attempt_does_not_turn_the_budget_off():
    flaky, policy = Flaky(error=lambda: refused(key=str(flaky.calls))), retrying(on=is_transient)
    for _ in range(10):
        await asyncio.gather(*(policy.call(flaky) for _ in range(30)), return_exceptions=True)
    assert flaky.calls < 300 * 3


@pytest.mark.parametrize("wait", [[1, 10, 60, 300], own_waits])
@on_asyncio
async def test_a_queued_call_lasts_as_long_as_its_own_schedule(wait):
    @retrying(on=TimeoutError, wait=wait)
    async def fetch():
        if now() < began + 30:
            raise TimeoutError

    began = now()
    async with asyncio.TaskGroup() as group:
        calls = [group.create_task(fetch()) for _ in range(150) if not await asyncio.sleep(0.2)]
    assert [call.result() for call in calls] == [None] * 150


@on_asyncio
async def test_a_url_that_is_not_where_the_call_goes_hides_no_success():
    @retrying(on=is_transient)
    async def describe(image, flaky):
        return await flaky()

    failing = [describe("http://image.test/", Flaky(error=refused)) for _ in range(20)]
    await asyncio.gather(*failing, return_exceptions=True)
    await describe("http://other.test/", Flaky(0))
    assert set(await asyncio.gather(*(describe("http://image.test/", Flaky(4, refused)) for _ in "abc"))) == {
        "ok"
    }


@on_asyncio
async def test_the_table_is_bounded_and_empties_and_keeps_no_instance_alive(caplog):
    caplog.set_level("ERROR", "anew")

    async def serve(name, error):
        if name:
            raise error

    policy, budget = retrying(on=OSError, attempts=2), operation_of(Device.call).budget
    devices = [Device("dead") for _ in range(4500)]
    await asyncio.gather(*(policy.call(each.call, serve) for each in devices), return_exceptions=True)
    alive, devices = weakref.ref(devices[-1]), None
    await asyncio.sleep(11)
    gc.collect()
    assert len(budget._accounts) == len(budget._places) == 4096 and alive() is None
    for _ in range(2048):
        await policy.call(Device("").call, serve)
    assert not (budget.listening or budget._places or budget._destinations)


@on_asyncio
async def test_a_call_that_fails_at_one_place_and_then_at_another_leaves_both_at_rest():
    errors = [httpx.ReadTimeout("", request=refused(host).request) for host in "abab"]
    flaky = Flaky(4, errors.pop)
    assert await retrying(on=is_transient).call(flaky) == "ok"
    assert not any(account.rationing.has_calls() for account in operation_of(flaky).budget._accounts.values())


@pytest.mark.parametrize("per", [lambda: 1, lambda host: 1 / 0, lambda host: [host]])
@on_asyncio
async def test_a_per_function_that_fails_is_logged_and_costs_no_retry(per, caplog):
    assert await retrying(on=TimeoutError, per=per).call(Flaky(4, TimeoutError), "a") == "ok"
    assert caplog.text.count("the `per` function failed") == 1


@on_asyncio
async def test_per_gives_a_breaker_a_count_for_each_value():
    policy = retrying(attempts=1, breaker=(breaker := Breaker(2)), per=lambda host: host)
    for error in (RetryableError, RetryableError, BreakerOpenError):
        with pytest.raises(error):
            await policy.call(Flaky(), "dead")
        assert await policy.call(Flaky(0), "live") == "ok"
    assert breaker.state == "open"


@on_asyncio
async def test_where_per_fails_a_breaker_has_one_count():
    policy = retrying(attempts=1, breaker=Breaker(2), per=lambda host: host)
    for error in (RetryableError, RetryableError, BreakerOpenError):
        with pytest.raises(error):
            await policy.call(Flaky())


@pytest.mark.parametrize("args", [(), ("http://me:secret@api.test/path?q=1",)])
@on_asyncio
async def test_events_the_log_and_the_note_have_the_name_and_the_origin(args, caplog):
    events = []
    with pytest.raises((httpx.ConnectError, OSError)) as caught:
        await retrying(on=is_transient, name=" billing ", hooks=events.append).call(
            Flaky(error=ConnectionError if args else refused), *args
        )
    assert {(event.operation, event.origin) for event in events} == {("billing", "http://api.test")}
    assert all(line.startswith("billing at http://api.test: ") for line in caplog.messages)
    assert len(caplog.messages) == 5 and "gave up on billing" in note(caught.value)


@on_asyncio
async def test_a_pool_of_workers_is_not_tied_up_by_a_key_that_is_out_of_quota():
    async def serve(job):
        await asyncio.sleep(0.05)
        if job % 5 == 0:
            raise httpx.HTTPStatusError(
                "", request=refused(key="spent").request, response=httpx.Response(429)
            )

    async def took(policy):
        async def work():
            for job in jobs:
                await asyncio.gather(policy.call(serve, job), return_exceptions=True)

        began, jobs = now(), iter(range(1500))
        await asyncio.gather(*(work() for _ in range(8)))
        return now() - began

    assert await took(retrying(on=is_transient)) < 1.2 * await took(retrying(on=is_transient, budget=None))


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("apart_by", ["origin", "credential"])
async def test_over_real_http_a_sick_tenant_costs_another_no_retry(status, apart_by):
    @retrying(on=is_transient, wait=0.01)
    async def fetch(job):
        url, key = job
        (await client.get(url, headers={"Authorization": key})).raise_for_status()

    with Web() as one, Web() as two:
        sick, healthy = (one.url, "a"), (two.url, "a") if apart_by == "origin" else (one.url, "b")
        seen = []

        def answer(handler):
            job = handler.server.url, handler.headers["Authorization"]
            seen.append(job)
            return status if job == sick or seen.count(job) < 5 else 200

        one.answer = two.answer = answer
        async with httpx.AsyncClient(trust_env=False) as client:
            await asyncio.gather(*(fetch(sick) for _ in range(20)), return_exceptions=True)
            before = seen.count(sick)
            results = await asyncio.gather(*map(fetch, [sick] * 20 + [healthy]), return_exceptions=True)
    assert results[-1] is None and seen.count(sick) - before < 100
