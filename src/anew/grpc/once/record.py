"""What a store keeps for a key. `docs/once-protocol.md` gives the format, which has a version."""

import json
import struct
from typing import NamedTuple
from zlib import crc32

from grpc import StatusCode

from anew.errors.status import CODES_BY_NUMBER
from anew.grpc.once.protocol import Pairs, Verdict

DIGEST_SIZE = 16

_CLAIM, _DONE, _UNKNOWN = b"1C", b"1D", b"1U"  # The version, and the kind.
_CLAIM_BODY = struct.Struct(">Qd")
_BODY = 2 + DIGEST_SIZE
_PLAIN = Verdict.DONE, StatusCode.OK, "", (), ()  # The usual outcome, which is stored without its status.


class Claim(NamedTuple):
    """A handler that has been started."""

    digest: bytes  # Of the request.
    serial: int  # Tells this claim from the others of its process.
    until: float  # The Unix time of its timeout.


class Outcome(NamedTuple):
    digest: bytes
    verdict: Verdict
    code: StatusCode
    details: str = ""
    headers: Pairs = ()
    trailers: Pairs = ()
    response: bytes = b""


def encode(record: Claim | Outcome) -> bytes:
    if isinstance(record, Claim):
        data = _CLAIM + record.digest + _CLAIM_BODY.pack(record.serial, record.until)
    elif record[1:-1] == _PLAIN:
        data = b"".join((_DONE, record.digest, b"\n", record.response))
    else:
        status = [record.code.value[0], record.details, _as_text(record.headers), _as_text(record.trailers)]
        kind = _DONE if record.verdict is Verdict.DONE else _UNKNOWN
        data = b"".join((kind, record.digest, json.dumps(status).encode(), b"\n", record.response))
    return data + crc32(data).to_bytes(4)


def decode(stored: bytes) -> Claim | Outcome | None:
    """`None` for a record that is damaged, or of another version."""
    data = stored[:-4]
    if crc32(data).to_bytes(4) != stored[-4:]:
        return None
    kind, digest, body = data[:2], data[2:_BODY], data[_BODY:]
    try:
        if kind == _CLAIM:
            return Claim(digest, *_CLAIM_BODY.unpack(body))
        if kind == _DONE and body.startswith(b"\n"):
            return Outcome(digest, *_PLAIN, body[1:])
        verdict = {_DONE: Verdict.DONE, _UNKNOWN: Verdict.UNKNOWN}[kind]
        status, response = body.split(b"\n", 1)
        code, details, headers, trailers = json.loads(status.decode())
        return Outcome(
            digest, verdict, CODES_BY_NUMBER[code], details, _as_pairs(headers), _as_pairs(trailers), response
        )
    except (KeyError, TypeError, ValueError, struct.error):
        return None


def _as_text(pairs: Pairs) -> list[tuple[str, str]]:
    return [(key, value.decode("latin-1") if isinstance(value, bytes) else value) for key, value in pairs]


def _as_pairs(text: list[list[str]]) -> Pairs:
    return tuple([(key, value.encode("latin-1") if key.endswith("-bin") else value) for key, value in text])
