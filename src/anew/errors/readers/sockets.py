"""The standard library's network errors, on their own and beneath another library's."""

import errno
import re
import socket
import ssl

from anew.errors.readers.trail import beneath
from anew.errors.reading import Reading

NEVER_CONNECTED = frozenset({"ECONNREFUSED", "EAI_AGAIN"})

_NO_ROUTE = frozenset({"EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETRESET", "ENETUNREACH"})
_PASSING = NEVER_CONNECTED | _NO_ROUTE | {"SSL_ERROR_EOF"}
_DNS_CODES = {number: name for name, number in vars(socket).items() if name.startswith("EAI_")}
# The errno of an ssl.SSLError is OpenSSL's. Its other values say nothing about what went wrong.
_TLS_CODES: dict[int | None, str] = {code: code.name for code in (ssl.SSL_ERROR_SSL, ssl.SSL_ERROR_EOF)}
_LASTING = frozenset({"SSL_ERROR_SSL", *_DNS_CODES.values()}) - _PASSING
_MERGED = re.compile(r"Multiple exceptions: \[Errno (\d+)\]")


def read_os_error(error: OSError) -> Reading:
    code = _code(error)
    if isinstance(error, TimeoutError):
        return Reading(True, code, timed_out=True)
    if code is None and type(error) is OSError and error.__cause__:  # anyio's, when no address connects.
        code = _first_code(error)
    return Reading(isinstance(error, ConnectionError) or code in _PASSING, code)


def read_broken_connection(error: BaseException) -> Reading:
    """A library's connection error, which passes unless TLS failed or the host name does not exist."""
    code = _first_code(error)
    return Reading(code not in _LASTING, code)


def _first_code(error: BaseException) -> str | None:
    for other in beneath(error):
        if isinstance(other, OSError) and (code := _code(other)):
            return code
    return None


def _code(error: OSError) -> str | None:
    if isinstance(error, ssl.SSLError):
        return "SSL_ERROR_SSL" if isinstance(error, ssl.CertificateError) else _TLS_CODES.get(error.errno)
    if error.errno is not None:
        return (_DNS_CODES if isinstance(error, socket.gaierror) else errno.errorcode).get(error.errno)
    # asyncio keeps only the text of the errors where a host has several addresses, as localhost does.
    merged = _MERGED.match(str(error)) if type(error) is OSError else None
    return errno.errorcode.get(int(merged[1])) if merged else None
