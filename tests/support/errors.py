"""Errors that only look like a library's, and the parts of what is read from an error."""

from types import SimpleNamespace
from typing import NamedTuple

import grpc

from anew.errors.sources import read, read_own


def absl_like(code):
    error = Exception()
    error.status = SimpleNamespace(code_int=lambda: code)
    return error


class Hostile(grpc.RpcError):
    def __getattr__(self, name):
        raise RuntimeError(name)


class HostileStatus(Exception):
    @property
    def status(self):
        raise RuntimeError


class Hints(NamedTuple):
    timed_out: bool = False
    throttled: bool = False
    delay: float | None = None
    refused: bool = False
    restarts_schedule: bool = False


def hints_of(error):
    return Hints(*(getattr(read(error), name) for name in Hints._fields))


def code_of(error):
    return read_own(error).code
