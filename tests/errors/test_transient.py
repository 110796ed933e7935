import asyncio
import concurrent.futures
import errno
import socket
import subprocess
import sys

import anyio
import grpc
import pytest
from grpc import StatusCode

from anew import (
    RetryableError,
    Status,
    StatusError,
    caused_by,
    is_retryable,
    is_transient,
    make_coordination_error,
    retrying,
    status_of,
)
from anew.errors.readers import plain
from anew.errors.retryable import DETAILS_KEY
from anew.errors.sources import read
from anew.errors.trailer import write_status
from tests.support.errors import absl_like, code_of
from tests.support.flaky import Flaky, note, rpc_error
from tests.support.service import free_address
from tests.support.virtual import on_asyncio, on_both


@pytest.mark.parametrize("code", [code for code in StatusCode if code is not StatusCode.OK])
def test_of_the_codes_only_unavailable_is_transient(code):
    for error in (rpc_error(code.name), absl_like(code.value[0]), StatusError(Status(code, "secret"))):
        assert is_transient(error) is (code is StatusCode.UNAVAILABLE) and code_of(error) == code.name


def test_a_retryable_error_is_transient_whatever_else_it_is_and_a_verdict_is_not():
    class Missing(RetryableError, FileNotFoundError):
        pass

    assert is_transient(RetryableError()) and is_transient(Missing(errno.ENOENT, "not yet"))
    assert not is_transient(StatusError(make_coordination_error(Status("UNAVAILABLE"))))


@pytest.mark.parametrize(
    ("error", "transient", "code"),
    [
        (ConnectionError("secret"), True, None),
        (OSError(errno.ECONNRESET, ""), True, "ECONNRESET"),
        (OSError(errno.EPIPE, ""), True, "EPIPE"),
        (OSError(errno.EHOSTUNREACH, ""), True, "EHOSTUNREACH"),
        (TimeoutError(), True, None),
        (socket.gaierror(socket.EAI_AGAIN, ""), True, "EAI_AGAIN"),
        (socket.gaierror(socket.EAI_NONAME, ""), False, "EAI_NONAME"),
        (OSError(errno.ENOENT, ""), False, "ENOENT"),
        (OSError(errno.ENOSPC, ""), False, "ENOSPC"),
        (OSError("secret", "secret"), False, None),
        (OSError([], ""), False, None),
        (ValueError(), False, None),
    ],
    ids=repr,
)
def test_the_standard_librarys_errors(error, transient, code):
    assert (is_transient(error), code_of(error)) == (transient, code)


def test_a_group_is_transient_when_every_leaf_is():
    assert is_transient(ExceptionGroup("", [TimeoutError(), ExceptionGroup("", [rpc_error()])]))
    assert not is_transient(ExceptionGroup("", [TimeoutError(), rpc_error("FAILED_PRECONDITION")]))


def test_an_error_that_was_put_in_other_words_is_judged_by_those():
    error = LookupError()
    error.__cause__ = ConnectionResetError()
    assert not is_transient(error)


@pytest.mark.parametrize("connect", [asyncio.open_connection, anyio.connect_tcp])
def test_a_refusal_at_each_of_a_hosts_addresses_is_transient(connect, monkeypatch):
    ports = [int(free_address().partition(":")[2]) for _ in "12"]
    addresses = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *arguments, **options: addresses)
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner, pytest.raises(OSError) as caught:
        runner.run(connect("localhost", ports[0]))
    assert is_transient(caught.value) and code_of(caught.value) == "ECONNREFUSED"


def test_a_class_that_only_shares_a_librarys_name_says_nothing():
    impostor = type("HTTPStatusError", (Exception,), {"__module__": "httpx"})()
    assert not is_transient(impostor) and code_of(impostor) is None


def test_no_library_is_imported_to_read_its_errors():
    libraries = "aiohttp anthropic asyncpg httpx httpx2 openai psycopg redis requests sqlalchemy"
    code = "import anew, sys; anew.is_transient(OSError()); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "anew" in loaded.split() and not set(libraries.split()) & set(loaded.split())


def test_an_rpc_error_that_has_only_a_code_is_read():
    class Bare(grpc.RpcError):
        def code(self):
            return StatusCode.UNAVAILABLE

    assert is_transient(Bare()) and is_retryable(Bare()) and status_of(Bare()) == Status(14)


@pytest.mark.parametrize("code", [code for code in StatusCode if code is not StatusCode.OK])
def test_the_shortcut_of_is_retryable_agrees_with_the_reading(code):
    marked = rpc_error(code.name, (DETAILS_KEY, write_status(make_coordination_error(Status(code)))[1]))
    for error in (rpc_error(code.name), rpc_error(code.name, ("a", "b")), marked, absl_like(code.value[0])):
        assert (
            is_retryable(error) is read(error).retryable is (code.value[0] in (9, 14) and error is not marked)
        )


@pytest.mark.parametrize("on", [is_transient, (KeyError, is_transient), lambda error: is_transient(error)])
@on_asyncio
async def test_a_policy_reads_each_error_once(on, monkeypatch):
    readings, original = [], plain.read_os_error
    monkeypatch.setattr(plain, "read_os_error", lambda error: readings.append(1) or original(error))
    assert await retrying(on=on).call(Flaky(3, ConnectionResetError)) == "ok" and len(readings) == 3


@pytest.mark.parametrize(
    "on", [is_transient, caused_by(is_transient), lambda error: is_transient(error), OSError]
)
@pytest.mark.parametrize("idempotent", [False, True])
@on_both
async def test_a_cut_of_something_unknown_is_retried_if_vouched_for_or_not_asked_about(on, idempotent):
    slow = Flaky(takes=9)
    with pytest.raises(TimeoutError) as caught:
        await retrying(on=on, attempt_timeout=1, idempotent=idempotent).call(slow)
    assert slow.calls == (5 if idempotent or on is OSError else 1)
    assert ("does not show what was under way" in note(caught.value)) is (slow.calls == 1)


def test_waiting_in_vain_for_a_thread_shows_nothing():
    with pytest.raises(TimeoutError) as caught:
        concurrent.futures.Future().result(0)
    assert not is_transient(caught.value)
