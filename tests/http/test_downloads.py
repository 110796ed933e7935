"""A body that is cut is resumed, or else raises after a correct start."""

import gzip
import itertools
import random
import time
import tracemalloc
from contextlib import nullcontext

import pytest
from httpx import Response
from hypothesis import given
from hypothesis import strategies as st

from anew.http.bookmarks import EventStream
from tests.support.clients import driven
from tests.support.origin import Step, file

DATA, OTHER = (random.Random(seed).randbytes(5000) for seed in (1, 2))
EVENTS = {"content-type": "Text/Event-Stream; charset=utf-8"}

either_way = pytest.mark.parametrize("streamed", [False, True])


@either_way
@pytest.mark.parametrize("http2", [False, True])
def test_progress_resets_the_attempts_and_no_byte_comes_twice(kind, origin, streamed, http2):
    with driven(kind, http2=http2, auth=("me", "dummy")) as http:
        response = http.send(
            "GET", origin.play(*[file(DATA, cut=500)] * 9, 503, file(DATA)), streamed=streamed
        )
    assert http.got == DATA and response.status_code == 200 and response.elapsed
    asked = [
        (r.headers["range"], r.headers["if-range"], "authorization" in r.headers) for r in origin.requests[1:]
    ]
    assert asked == [(f"bytes={start}-", '"v1"', True) for start in [*range(500, 5000, 500), 4500]]


@either_way
def test_a_stored_gzip_resumes_beneath_the_decoder(http, origin, streamed):
    packed = gzip.compress(DATA)
    url = origin.play(then=file(packed, cut=len(packed) // 2 + 1, content_encoding="gzip"))
    http.send("GET", url, streamed=streamed)
    assert http.got == DATA and len(origin.requests) == 2


def part(start, end, size=5000, data=DATA, etag='"v1"'):
    return Step(206, {"etag": etag, "content-range": f"bytes {start}-{end - 1}/{size}"}, data[start:end])


def test_a_range_of_the_callers_own_short_parts_and_a_server_without_ranges_are_followed(http, origin):
    http.send("GET", origin.play(file(DATA, cut=50), file(DATA)), headers={"Range": "bytes=100-299"})
    assert http.got == DATA[100:300] and origin.requests[1].headers["range"] == "bytes=150-299"
    for steps in [part(100, 2000), part(2000, 5000)], [Step(200, {"etag": '"v1"'}, DATA)]:
        http.send("GET", origin.play(file(DATA, cut=100), *steps), streamed=True)
        assert http.got == DATA


UNRESUMABLE = {
    "a changed file": file(OTHER, '"v2"'),
    "If-Range is ignored": part(100, 5000, data=OTHER, etag='"v2"'),
    "no tag any more": file(DATA, None),
    "another encoding": file(DATA, content_encoding="gzip"),
    "a wrong offset": part(101, 5000),
    "a wrong size": part(100, 6000, 6000, DATA + OTHER),
    "a whole file of another size": Step(200, {"etag": '"v1"'}, OTHER + OTHER),
    "a whole file of no stated size": Step(200, {"etag": '"v1"'}, [OTHER]),
    "too many bytes": Step(206, part(100, 5000).headers, DATA[100:] + b"more"),
    "a broken Content-Range": Step(206, {"etag": '"v1"', "content-range": "bytes " + "9" * 5000}),
    "a redirect": Step(302, {"location": "/"}),
    "416": 416,
}


@pytest.mark.parametrize("fault", UNRESUMABLE)
def test_two_versions_are_never_spliced(http, origin, fault):
    steps = file(DATA, cut=100), UNRESUMABLE[fault], file(OTHER, '"v2"')
    with pytest.raises(http.library.RemoteProtocolError, match="cannot go on"):
        http.send("GET", origin.play(*steps), streamed=True)
    assert len(http.got) >= 100 and DATA.startswith(http.got) and len(origin.requests) == 2
    http.send("GET", origin.play(*steps))  # Nothing has been delivered, so it can start again.
    assert http.got == OTHER and "range" not in origin.requests[-1].headers


@pytest.mark.parametrize(("method", "etag"), [("GET", 'W/"v1"'), ("GET", None), ("POST", '"v1"')])
def test_without_a_strong_tag_or_a_get_a_stream_is_not_resumed(http, origin, method, etag):
    with pytest.raises(http.library.RemoteProtocolError):
        http.send(method, origin.play(file(DATA, etag, cut=100)), streamed=True)
    assert http.got == DATA[:100] and len(origin.requests) == 1


@either_way
def test_without_progress_the_attempts_run_out_once(http, origin, streamed):
    with pytest.raises(http.library.RemoteProtocolError) as caught:
        http.send("GET", origin.play(file(DATA, cut=100), then=file(DATA, cut=0)), streamed=streamed)
    assert len(origin.requests) == 5 and "5 attempts" in caught.value.__notes__[0]


def test_a_part_of_a_file_of_unknown_size_does_not_pass_for_its_end(http, origin):
    url = origin.play(Step(200, {"etag": '"v1"'}, [DATA], cut=100), part(100, 200, "*"))
    with pytest.raises(http.library.RemoteProtocolError, match="how long"):
        http.send("GET", url, streamed=True)


def test_memory_stays_flat(origin):
    size, chunk = 1 << 25, bytes(1 << 16)

    def serve(request):
        start = int(request.headers.get("range", "bytes=0-")[6:-1])
        headers = {"etag": '"v1"', "content-range": f"bytes {start}-{size - 1}/{size}"}
        return Step(206, headers, itertools.repeat(chunk, (size - start) >> 16), 1 << 23)

    with driven("httpx.Client") as http:
        tracemalloc.start()
        with http.client.stream("GET", origin.play(then=serve)) as response:
            got = sum(map(len, response.iter_bytes()))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert got == size and len(origin.requests) == 4 and peak < 1 << 21


def event(number, end=b"\n"):
    return b"id: %d%bdata: %d%b%b" % (number, end, number, end, end)


def events(upto, cut=None, end=b"\n", back=0, headers=EVENTS):
    def serve(request):
        start = max(0, int(request.headers.get("last-event-id", -1)) + 1 - back)
        return Step(200, headers, [event(number, end) for number in range(start, upto)], cut)

    return serve


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("headers", [EVENTS, EVENTS | {"connection": "close"}])
@pytest.mark.parametrize("back", [0, 1, 99])
def test_an_event_stream_delivers_whole_events_once_each(http, origin, end, headers, back):
    cuts = [events(10, cut, end, back, headers) for cut in (5, 42, 77, None)]
    http.send("GET", origin.play(*cuts), streamed=True)
    assert http.got == b"".join(event(number, end) for number in range(10)) and len(origin.requests) == 4


@pytest.mark.parametrize(
    ("tail", "resumes"),
    [(b"data: no id\n\n", False), (b": hi\n\n", True), (b"event: ping\ndata: 1\n\n", True)],
)
def test_an_event_without_an_id_cannot_be_resumed_after(http, origin, tail, resumes):
    url = origin.play(Step(200, EVENTS, [event(0) + tail + b"id: 1"], cut=99), Step(204, body=b""))
    with nullcontext() if resumes else pytest.raises(http.library.RemoteProtocolError):
        http.send("GET", url, streamed=True)
    assert http.got == event(0) + tail and len(origin.requests) == 1 + resumes


@pytest.mark.parametrize(
    ("first", "second", "is_passed_on"),
    [
        (b"retry: 1\n", b"retry: 2\n", False),
        (b": at 1\n", b": at 2\n", False),
        (b"data: hello\n\n", b"data: hello\n\n", False),
        (b"data: hello 1\n\n", b"data: hello 2\n\n", True),
        (b"", b"event: refresh\n\n", True),
    ],
)
def test_what_opens_each_connection_hides_no_repeat(http, origin, first, second, is_passed_on):
    steps = Step(200, EVENTS, [first + event(0)], cut=99), Step(200, EVENTS, [second + event(0) + event(1)])
    http.send("GET", origin.play(*steps), streamed=True)
    assert http.got == first + event(0) + second * is_passed_on + event(1)


def test_an_event_is_not_held_for_the_end_of_its_crlf():
    stream = EventStream(Response(200))
    assert [stream.take(part) for part in (b"data: a\r\n\r", b"\ndata")] == [b"data: a\r\n\r", b"\n"]


def test_the_servers_retry_field_is_a_hint(http, origin):
    began = time.monotonic()
    http.send("GET", origin.play(Step(200, EVENTS, [b"retry: 100\n\n"], cut=99), events(1)), streamed=True)
    assert time.monotonic() - began >= 0.1 and http.got.endswith(event(0))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([lambda _: Step(200, EVENTS, itertools.repeat(b"data: " + b"x" * 65536))], "longer than"),
        ([events(2000, 40_000), events(2000, back=9999)], "started the stream again"),
        ([events(9, 20), Step(200, {"content-type": "text/html"})], "no event stream"),
        ([Step(200, EVENTS, [b": hi\n\n"], cut=99)] * 9, "peer closed"),
    ],
)
def test_a_broken_event_stream_gets_a_bounded_failure(http, origin, steps, message):
    with pytest.raises(http.library.RemoteProtocolError, match=message):
        http.send("GET", origin.play(*steps), streamed=True)
    assert len(origin.requests) <= 5


@given(st.lists(st.sampled_from([b"\r", b"\n", b"id:", b"1", b"data: x", b":"])), st.integers(1, 9))
def test_an_uncut_event_stream_passes_unchanged_however_it_is_split(parts, size):
    data, stream = b"".join(parts), EventStream(Response(200, headers={"transfer-encoding": "chunked"}))
    taken = [stream.take(data[at : at + size]) for at in range(0, len(data), size)]
    assert b"".join(taken) + stream.finish() == data
