import json
from collections import Counter
from pathlib import Path

import pytest
from google.rpc.error_details_pb2 import ErrorInfo

from anew import (
    DebuggerCategory,
    DebuggerError,
    DebuggerErrorMsg,
    DebuggerErrors,
    Status,
    debugger_error,
    is_retryable,
)

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "debugger.json").read_text())["codes"]


@pytest.mark.parametrize("record", RECORDED, ids=lambda record: record["name"])
def test_each_code_agrees_with_mindinsight(record):
    code = DebuggerErrors[record["name"]]
    assert (code.value, code.error_code, code.http_code) == (
        record["value"],
        record["error_code"],
        record["http_code"],
    )
    assert code.category == record["category"] << 7
    assert getattr(DebuggerErrorMsg.__members__.get(code.name), "value", None) == record["template"]
    error = DebuggerError(code, *record["args"])
    assert error.to_dict() == debugger_error(error.status).to_dict() == record["body"]
    assert is_retryable(error) is (code.name == "DEBUGGER_ONLINE_SESSION_UNAVAILABLE")


def test_the_tables_are_complete():
    assert (len(DebuggerErrors), len(DebuggerErrorMsg), len(DebuggerCategory)) == (22, 19, 5)
    assert Counter(code.grpc_code.name for code in DebuggerErrors) == dict(
        INVALID_ARGUMENT=4, NOT_FOUND=4, ABORTED=10, INTERNAL=2, RESOURCE_EXHAUSTED=1, UNAVAILABLE=1
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("  a\n\tb   c ", "ValueError. a b c"),
        ("", "ValueError."),
        ("{x} {}", "ValueError. {x} {}"),
        (None, "ValueError. None"),
    ],
)
@pytest.mark.parametrize("code", ["param_value_error", 129, "5054b081"])
def test_whitespace_collapses_and_braces_stay(code, argument, message):
    assert DebuggerError(code, argument).message == message


def test_the_wrong_number_of_arguments_is_refused():
    assert DebuggerError("NODE_NOT_IN_GRAPH_ERROR", "n", "t").message.endswith("node name: n, type: t.")
    with pytest.raises(TypeError, match="PARAM_TYPE_ERROR takes 1 argument"):
        DebuggerError(DebuggerErrors.PARAM_TYPE_ERROR)


@pytest.mark.parametrize(
    ("domain", "reason"), [("debugger.mindinsight", "NEWER_CODE"), ("other", "PAUSE_ERROR")]
)
def test_an_unknown_code_or_domain_is_not_a_debugger_error(domain, reason):
    info = ErrorInfo(domain=domain, reason=reason).SerializeToString()
    assert debugger_error(Status(13, "m", {"type.googleapis.com/google.rpc.ErrorInfo": info})) is None
