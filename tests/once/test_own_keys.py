"""A caller's own key, which later calls and outer layers bring again."""

import asyncio
from uuid import uuid4

import pytest

from anew import RetryableError, retrying
from anew.grpc import MemoryStore, OutcomeUnknownError
from anew.once import ledger
from anew.retry.safety import effects
from anew.retry.timing import clock
from tests.support.once import METHODS, failure, key
from tests.support.service import QUICK, Note, eventually


@pytest.mark.parametrize("end", ["timeout", "cancel"])
async def test_no_number_of_successes_makes_a_channel_forget_a_key_in_doubt(own_shop, monkeypatch, end):
    monkeypatch.setattr(ledger, "_SETTLED_KEYS", 5)
    stub = (await own_shop.replica(store=(store := MemoryStore()))).stub(once=METHODS)
    await stub.Get(Note())
    own_shop.gate.clear()
    call = stub.Get(Note(), metadata=key("a"), timeout=0.3 if end == "timeout" else None)
    await eventually(lambda: own_shop.charges == 2)
    call.cancel() if end == "cancel" else await failure(call)
    await own_shop.drain()
    vars(store).update(vars(MemoryStore()), _id="restarted")
    for number in range(20):
        await stub.Get(Note(), metadata=key(str(number)))
    assert isinstance(await failure(stub.Get(Note(), metadata=key("a"))), OutcomeUnknownError)
    assert own_shop.charges == 22


def test_a_key_in_doubt_is_forgotten_after_the_servers_keep(monkeypatch):
    book, time = ledger.Ledger("/a.B/C"), [0.0]
    monkeypatch.setattr(clock, "now", lambda: time[0])
    book.hear({"anew-once-store": "one", "anew-once-keep": "1000000"})
    book.file("a", ledger.Trace("one", doubts=1), is_open=True)
    for time[0], is_remembered in (1_100_000, True), (1_300_000, False):
        book.file("a random key", ledger.Trace("one", doubts=1), is_open=True)
        assert ("a" in book._open) is book.trace_of("a").may_have_run is is_remembered


@pytest.mark.parametrize("step", ["UNAVAILABLE", "UNAUTHENTICATED"])
@pytest.mark.parametrize("first", ["succeeds", "is lost"])
async def test_an_error_for_a_key_that_may_have_run_is_never_a_plain_one(own_shop, first, step):
    server = await own_shop.replica(max_running=1)
    stub = server.stub(policy=retrying(attempts=1), once=METHODS)
    server.fail("UNAVAILABLE" if first == "is lost" else None, step)
    await stub.Get(Note(), metadata=key("a")).code()
    assert isinstance(await failure(stub.Get(Note(), metadata=key("a"))), OutcomeUnknownError)


async def test_a_key_that_cannot_have_run_this_request_has_a_plain_error(own_shop):
    server = await own_shop.replica()
    stub = server.stub(once=METHODS)
    server.fail("UNAUTHENTICATED", "UNAUTHENTICATED")
    errors = [await failure(stub.Get(Note(), metadata=key("a"))) for _ in range(2)]
    await stub.Get(Note(), metadata=key("a"))
    errors.append(await failure(stub.Get(Note(number=1), metadata=key("a"))))
    assert not any(isinstance(error, OutcomeUnknownError) for error in errors)


@pytest.mark.parametrize("is_shared", [True, False], ids=["one store", "a new store"])
async def test_a_function_that_makes_its_channel_takes_no_key_to_another_store(own_shop, is_shared):
    store = MemoryStore() if is_shared else None
    servers = [await own_shop.replica(store=store) for _ in range(2)]

    async def checkout():
        note = await servers.pop().stub(once=METHODS).Get(Note(), metadata=key("a"))
        if servers:
            raise RetryableError
        return note

    (result,) = await asyncio.gather(QUICK.call(checkout), return_exceptions=True)
    assert result == Note(number=1) if is_shared else isinstance(result, OutcomeUnknownError)
    assert own_shop.charges == 1


async def test_a_function_that_comes_back_after_keep_does_not_charge_again(own_shop):
    stub = (await own_shop.replica(keep=0.3)).stub(once=METHODS)

    async def checkout():
        await stub.Get(Note(), metadata=key("a"))
        raise RetryableError(retry_after=0.4)

    assert isinstance(await failure(QUICK.call(checkout)), OutcomeUnknownError) and own_shop.charges == 1


async def test_a_function_that_makes_a_key_each_time_does_not_charge_again(own_shop):
    stub = (await own_shop.replica()).stub(once=METHODS)

    async def checkout():
        await stub.Get(Note(), metadata=key(uuid4().hex))
        raise RetryableError

    with pytest.raises(RuntimeError, match="with another key"):
        await QUICK.call(checkout)
    assert own_shop.charges == 1
    with pytest.raises(RetryableError):
        await QUICK.replace(idempotent=True).call(checkout)
    assert own_shop.charges == 6


async def test_a_job_that_resumes_where_it_failed_goes_on_with_new_keys(own_shop):
    stub, unpaid = (await own_shop.replica()).stub(once=METHODS), [3, 2, 1]

    async def pay_all():
        while unpaid:
            await stub.Get(Note(number=unpaid[-1]), metadata=key(f"order-{unpaid[-1]}"))
            if unpaid.pop() == 1:
                raise RetryableError

    await QUICK.call(pay_all)
    assert own_shop.charges == 3


async def test_a_function_goes_on_to_new_keys_once_it_has_repeated_the_old_ones(own_shop, monkeypatch):
    stub, goals = (await own_shop.replica()).stub(once=METHODS), [4, 2, 1]

    async def pay_all():
        notes = [await stub.Get(Note(), metadata=key(str(number))) for number in range(goals.pop())]
        if goals:
            raise RetryableError
        return [note.number for note in notes]

    assert await QUICK.call(pay_all) == [1, 2, 3, 4]
    monkeypatch.setattr(effects, "_MOST_KEYS", 3)
    goals += 4, 4
    with pytest.raises(RetryableError):
        await QUICK.call(pay_all)
    assert goals == [4]
