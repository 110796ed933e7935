import copy
import itertools
import json
import re

import grpc
import pytest

from anew import retrying
from anew.grpc import client_interceptors
from anew.testing import Fault
from tests.support.rpcs import DOWN, failure
from tests.support.service import Note, Stub, finish, free_address, start

RETRY = {
    "maxAttempts": 3,
    "initialBackoff": "0.001s",
    "maxBackoff": "0.01s",
    "backoffMultiplier": 4,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
CONFIG = {"methodConfig": [{"name": [{"service": "test.Notes"}], "retryPolicy": RETRY}]}
TEXT = json.dumps(CONFIG)


def entry(**fields):
    return {"methodConfig": [{"name": [{}], **fields}]}


async def attempts(server, stub, shape="Get", code=DOWN):
    server.faults.script("/test.Notes/", itertools.repeat(code))
    before = server.calls
    await failure(start(stub, shape))
    return server.calls - before


@pytest.mark.parametrize(
    "config",
    [
        CONFIG,
        TEXT,
        "\ufeff" + TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace('"UNAVAILABLE"', "14"),
        TEXT.replace("UNAVAILABLE", "unavailable").replace("test.Notes", "TEST.notes"),
        TEXT.replace('"maxAttempts": 3', '"MaxAttempts": "3"').replace("0.001s", ".001s"),
        {**CONFIG, "loadBalancingConfig": [{"round_robin": {}}], "retryThrottling": None, "future": 1},
    ],
)
@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
async def test_every_spelling_gives_the_same_policy(serve, via, config):
    server = await serve()
    stub = server.stub(via, None, service_config=config)
    assert [await attempts(server, stub), await attempts(server, stub, code="FAILED_PRECONDITION")] == [3, 1]


async def test_grpcio_itself_makes_as_many_attempts(serve):
    server = await serve()
    text = TEXT.replace("0.001s", "0.01s")  # grpcio 1.86 can hang on a backoff of 1 ms.
    async with grpc.aio.insecure_channel(server.address, options=[("grpc.service_config", text)]) as native:
        assert await attempts(server, Stub(native)) == 3


async def test_the_most_specific_name_wins(serve):
    server = await serve()
    names = [{"service": "test.Notes", "method": "Get"}, {"service": "test.Notes"}, {}]
    entries = [
        {"name": [name], "retryPolicy": {**RETRY, "maxAttempts": n}}
        for name, n in zip(names, (2, 3, 99), strict=True)
    ]
    entries.append({"name": [{"service": "test.Notes", "method": "Put"}]})
    stub = server.stub("wrapper", None, service_config={"methodConfig": entries})
    assert [await attempts(server, stub, shape) for shape in ("Get", "List", "Put")] == [2, 3, 1]
    assert (
        await attempts(server, server.stub("wrapper", None, service_config={"methodConfig": entries[2:]}))
        == 5
    )
    unlisted = server.stub("wrapper", None, service_config="{}")
    assert await attempts(server, unlisted) == 1
    server.fail(DOWN)
    assert await retrying(wait=0).call(unlisted.Get, Note()) == Note()


async def test_the_schedule_follows_the_gRFC(serve, caplog):
    server = await serve()
    await attempts(
        server, server.stub("wrapper", None, service_config=entry(retryPolicy={**RETRY, "maxAttempts": 5}))
    )
    assert [record.anew_wait for record in caplog.records if record.anew_kind == "retry"] == pytest.approx(
        [0.001, 0.004, 0.01, 0.01], rel=0.2
    )


async def test_timeout_and_wait_for_ready(serve):
    server = await serve()
    server.address = free_address()
    stub = server.stub("wrapper", None, service_config=entry(timeout="0.1s", waitForReady=True))
    assert await stub.Get(Note(), timeout=600).code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert await stub.Get(Note(), wait_for_ready=False).code() is grpc.StatusCode.UNAVAILABLE


async def test_hedging_policy(serve):
    server = await serve()
    hedging = {"maxAttempts": 3, "hedgingDelay": "0.1s", "nonFatalStatusCodes": [DOWN]}
    stub = server.stub("wrapper", None, service_config=entry(hedgingPolicy=hedging))
    server.fail(Fault(delay=600), DOWN)
    assert await stub.Get(Note()) == Note() and server.calls == 3
    server.fail(Fault(delay=600), "NOT_FOUND")
    assert await stub.Get(Note()).code() is grpc.StatusCode.NOT_FOUND
    server.fail(DOWN)
    assert await finish(start(stub, "List")) == [0, 1, 2]


async def test_retry_throttling(serve):
    server = await serve()
    config = {**CONFIG, "retryThrottling": {"maxTokens": 10, "tokenRatio": 0.5}}
    stub = server.stub("wrapper", None, service_config=config)
    assert [await attempts(server, stub) for _ in range(3)] == [3, 2, 1]  # 10 tokens, then 7, 5 and 4.
    server.fail()
    for _ in range(5):
        await stub.Get(Note())
    assert await attempts(server, stub) == 2


@pytest.mark.parametrize("code", [DOWN, "INTERNAL"])
async def test_only_an_rpc_that_ends_ok_earns_a_token(serve, code):
    server = await serve()
    config = {**CONFIG, "retryThrottling": {"maxTokens": 10, "tokenRatio": 1}}
    stub = server.stub("wrapper", None, service_config=config)
    assert [await attempts(server, stub) for _ in range(2)] == [3, 2]
    for _ in range(5):
        await attempts(server, stub, "List", Fault(code, after=1))
    assert await attempts(server, stub) == 1
    server.fail()
    for _ in range(10):
        await finish(start(stub, "List"))
    assert await attempts(server, stub) == 3


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"retryPolicy": {key: RETRY[key] for key in RETRY if key != "maxAttempts"}}, 5),
        ({"retryPolicy": {**RETRY, "retryableStatusCodes": []}}, 1),
        ({"retryPolicy": RETRY, "name": [{"service": "test.Notes", "method": "Get"}] * 2}, 3),
        ({"retryPolicy": RETRY, "timeout": "315576000000s"}, 3),
    ],
)
async def test_what_googles_own_configs_do(serve, fields, expected):
    server = await serve()
    assert await attempts(server, server.stub("wrapper", None, service_config=entry(**fields))) == expected


def with_retry(**fields):
    config = copy.deepcopy(CONFIG)
    config["methodConfig"][0]["retryPolicy"].update(fields)
    return config


@pytest.mark.parametrize(
    ("config", "path"),
    [
        ("config.json", "$"),
        (b"\xff", "$"),
        ("[" * 100_000, "$"),
        ("[]", "$"),
        ({"methodConfig": {}}, "$.methodConfig"),
        ({"methodConfig": [1]}, "$.methodConfig[0]"),
        ({"methodConfig": CONFIG["methodConfig"] * 2}, "$.methodConfig[1].name[0]"),
        (entry(name=[{"method": "Get"}]), "$.methodConfig[0].name[0].service"),
        (entry(timeout=5), "$.methodConfig[0].timeout"),
        (entry(waitForReady="yes"), "$.methodConfig[0].waitForReady"),
        (entry(retryPolicy=RETRY, hedgingPolicy={"maxAttempts": 2}), "$.methodConfig[0]"),
        ({"retryThrottling": {"maxTokens": 1001, "tokenRatio": 1}}, "$.retryThrottling.maxTokens"),
        (
            with_retry(retryableStatusCodes=[14, "UNAVALABLE"]),
            "$.methodConfig[0].retryPolicy.retryableStatusCodes[1]",
        ),
        *[
            (with_retry(**{name: value}), f"$.methodConfig[0].retryPolicy.{name}")
            for name, values in {
                "maxAttempts": [1, 2.5, True],
                "initialBackoff": ["0s", "100ms", "-1s", 0.1],
                "backoffMultiplier": [0, "nan", []],
                "retryableStatusCodes": [None, "UNAVAILABLE"],
            }.items()
            for value in values
        ],
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_malformed_config_names_the_path(config, path):
    with pytest.raises(ValueError, match=re.escape(f"service_config: {path} ")):
        client_interceptors(service_config=config)
