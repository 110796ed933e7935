"""Files, streams and iterators: knowing one, and telling whether it has moved. Nothing here changes them."""

import dis
import inspect
import io
import itertools
import sys
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from anew.errors.readers.table import find

_MEANT_TO_ADVANCE = (itertools.cycle, itertools.count, itertools.repeat)

# These write to a file that they do not show.
_WRITERS = dict.fromkeys(
    ["_csv.writer", "csv.DictWriter", "zipfile.ZipFile", "tarfile.TarFile", "aiohttp.StreamResponse"], True
)
_WRITES = frozenset({"add", "addfile", "write", "writeheader", "writerow", "writerows", "writestr"})

# Code that calls one of these on a source first asks for what it then reads.
_REQUESTS = frozenset({"execute", "executemany", "send", "send_bytes", "send_json", "send_str", "write"})


def is_source(kind: type) -> bool:
    if issubclass(kind, _MEANT_TO_ADVANCE):
        return False
    is_file = hasattr(kind, "read") and (hasattr(kind, "seek") or hasattr(kind, "readline"))
    return is_file or hasattr(kind, "__next__") or hasattr(kind, "__anext__") or bool(find(_WRITERS, kind))


def is_file(value: object) -> bool:
    """tempfile's wrapper has a file's methods only on its instances."""
    kind = type(value)
    return hasattr(kind, "seek") or (kind.__module__ == "tempfile" and hasattr(kind, "__iter__"))


def files_within(source: Any) -> list[object] | None:
    """The files by which a source is judged that cannot tell its own position; or else `None`."""
    kind = type(source)
    if find({"django.HttpRequest": True}, kind):  # It keeps the body or the files that it has read.
        state = vars(source)
        is_whole = not state.get("_read_started") or "_body" in state or "_files" in state
        is_empty = getattr(state.get("_stream"), "limit", None) == 0
        return [state.get("_files")] if is_whole or is_empty else None
    if find({"django.FieldFile": True}, kind):  # Asking for its position would open it.
        return [vars(source).get("_file")]
    if issubclass(kind, io.IOBase) or not hasattr(kind, "seek"):
        return None
    return [value for value in getattr(source, "__dict__", {}).values() if is_file(value)] or None


def is_input(source: Any, names: frozenset[str], *, is_argument: bool) -> bool:
    """False for a log, a cursor or a connection. `names` are the attributes that the code uses."""
    kind = type(source)
    if any(source is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return False
    if find(_WRITERS, kind):
        return not names.isdisjoint(_WRITES)
    if issubclass(kind, io.IOBase):
        if source.closed:
            return True
        if kind is io.TextIOWrapper and not source.readable() and not is_argument:
            return not str(getattr(source, "name", "")).lower().endswith(".log")
        return not ("write" in names and source.readable() and source.writable() and not source.seekable())
    if find({"asyncio.StreamReader": True}, kind):
        return "drain" not in names
    is_asked = any(hasattr(kind, name) for name in names & _REQUESTS)
    return not is_asked or kind is GeneratorType or hasattr(kind, "seek")


def is_untouched(source: Any) -> bool:
    kind = type(source)
    if kind is GeneratorType:
        return inspect.getgeneratorstate(source) == inspect.GEN_CREATED
    if kind is AsyncGeneratorType:
        if sys.version_info >= (3, 12):
            return inspect.getasyncgenstate(source) == inspect.AGEN_CREATED
        frame = source.ag_frame
        return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RETURN_GENERATOR"]
    tell = getattr(kind, "tell", None)
    try:
        return callable(tell) and not inspect.iscoroutinefunction(tell) and tell(source) == 0
    except (OSError, ValueError):  # A pipe, or a file that has been closed.
        return False
