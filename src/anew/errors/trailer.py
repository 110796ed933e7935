"""The `grpc-status-details-bin` trailer, in Google's encoding and in TensorFlow's."""

from collections.abc import Iterable

from anew.errors.messages import load_messages
from anew.errors.retryable import COORDINATION_ERROR_PAYLOAD_KEY, DETAILS_KEY
from anew.errors.status import Status, payload_key

PUSHBACK_KEY = "grpc-retry-pushback-ms"

# Above 8 KiB of trailers, gRPC clients replace the status with RESOURCE_EXHAUSTED at random.
TRAILER_LIMIT = 7000

_FRAMING = 200  # Names and HPACK overhead of the status, message and details entries.
_MESSAGE_RESERVE = 600  # Payloads leave this much for the start of the message.
_CUT = "... [cut]"
_UNESCAPED = bytes(byte for byte in range(0x20, 0x7F) if byte != ord("%"))

Trailers = Iterable[tuple[str, str | bytes]]


def read_payloads(trailers: Trailers) -> dict[str, bytes]:
    """Every payload that can be read. Damaged parts are skipped."""
    payloads: dict[str, bytes] = {}
    for key, data in trailers:
        if key == DETAILS_KEY and isinstance(data, bytes):
            messages = load_messages()
            try:  # Not suppress(), which would cost as much as the parsing.
                for detail in messages.RpcStatus.FromString(data).details:
                    payloads[detail.type_url] = detail.value
            except (messages.DecodeError, UnicodeDecodeError):
                pass
            try:
                for entry in messages.PayloadMap.FromString(data).entries:
                    payloads[entry.key.decode(errors="replace")] = entry.value
            except messages.DecodeError:
                pass
    return payloads


def write_status(status: Status, room: int = TRAILER_LIMIT) -> tuple[str, bytes]:
    """The message and the details trailer for `status`, which take at most `room` bytes on the wire.

    Small payloads go first, the message takes what is left, and the coordination mark always stays.
    """
    messages = load_messages()
    mark = payload_key(status, COORDINATION_ERROR_PAYLOAD_KEY)
    copies = 2 if mark else 1  # Concatenated, both encodings are read by both kinds of client.
    room -= _FRAMING

    def cost(url: str, value: bytes) -> int:
        return copies * _base64_size(len(url.encode(errors="replace")) + len(value) + 9)

    kept = {mark: b""} if mark else {}
    room -= sum(cost(*payload) for payload in kept.items())
    for url, value in sorted(status.payloads.items(), key=lambda item: (item[0] not in kept, cost(*item))):
        size = cost("" if url in kept else url, value)
        if size <= room - _MESSAGE_RESERVE:
            kept[url] = value
            room -= size

    rich = messages.RpcStatus(code=status.code.value[0], message=_shorten(status.message, room))
    plain = messages.PayloadMap()
    for url in status.payloads:
        if url in kept:
            key = url.encode(errors="replace")
            rich.details.add(type_url=key.decode(), value=kept[url])
            if mark:
                plain.entries.add(key=key, value=kept[url])
    return rich.message, plain.SerializeToString() + rich.SerializeToString()


def wire_size(trailers: Trailers) -> int:
    """An upper bound on what `trailers` count towards the limit."""
    return sum(len(key) + _base64_size(len(value)) + 32 for key, value in trailers)


def _base64_size(size: int) -> int:
    return (size + 2) // 3 * 4


def _shorten(message: str, room: int) -> str:
    """Cut a message to `room`. It travels twice: percent-encoded, and in the base64 trailer."""

    def size(data: bytes) -> int:
        return len(data) + 2 * len(data.translate(None, _UNESCAPED)) + _base64_size(len(data))

    # grpcio never sends a status whose message has a lone surrogate: the RPC hangs.
    data = message[:room].encode(errors="replace")
    if size(data) <= room:
        return data.decode()
    room = max(0, room - size(_CUT.encode()))
    while size(data) > room:
        data = data[: len(data) * room // size(data)]
    return data.decode(errors="ignore") + _CUT
