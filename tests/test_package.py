import ast
import graphlib
import importlib
import re
from collections import Counter

import pytest

from anew import retrying
from anew.testing import Fault, inject_faults, instant
from tests.support.flaky import Flaky
from tests.support.manual import PAGES, ROOT, code_blocks
from tests.support.process import run_python

PUBLIC = {
    "anew": """Attempt BarrierPayload Breaker BreakerOpenError Budget COORDINATION_ERROR_PAYLOAD_KEY
        CoordinationPayload DebuggerCategory DebuggerError DebuggerErrorMsg DebuggerErrors Event EventKind
        NotReadyError PayloadLayout Policy Reason add_hook caused_by
        RetryableAbslStatusError RetryableError RetryableGRPCError Status StatusError
        barrier_payload coordination_payload debugger_error get_absl_status_retryable_error_codes
        get_grpc_retryable_error_codes has_retry_hint is_absl_status_retryable_error is_coordination_error
        is_grpc_retryable_error is_retryable is_transient
        make_coordination_error retrying status_of time_left""",
    "anew.grpc": """CHANNEL_OPTIONS MemoryStore NotAppliedError Once OutcomeUnknownError RedisStore SqlStore
        client_interceptors server_interceptor wrap_channel""",
    "anew.http": """MemoryStore NotAppliedError Once OnceMiddleware OutcomeUnknownError RedisStore SqlStore
        wrap_client""",
    "anew.otel": "hook",
    "anew.testing": "Fault inject_faults instant",
}


def python(*arguments):
    return run_python(*arguments).stdout


@pytest.mark.parametrize("module", PUBLIC)
def test_the_public_names_are_pinned_and_in_the_reference(module):
    names, reference = PUBLIC[module].split(), (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert sorted(importlib.import_module(module).__all__) == sorted(names)
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


RETRIES_WITHOUT_GRPC = """
import asyncio, sys
at_start = set(sys.modules)  # Old Google packages load their namespaces from a .pth file.
import anew, anew.http, anew.once.keeper, anew.once.ledger, anew.once.memory, anew.once.redis
async def fail(error):
    await asyncio.sleep(1) if error is None else None
    raise error
for on in (anew.is_retryable, anew.is_transient, (OSError, anew.has_retry_hint)):
    for error in (anew.RetryableError(retry_after=0), ConnectionResetError(), KeyError(), None):
        try:
            asyncio.run(anew.retrying(on=on, wait=0, attempt_timeout=0.002).call(fail, error))
        except (anew.RetryableError, OSError, KeyError):
            pass
print(*{name.partition(".")[0] for name in sys.modules.keys() - at_start})
"""


def test_importing_and_retrying_load_no_heavy_module():
    loaded = set(python("-c", RETRIES_WITHOUT_GRPC).split())
    assert "anew" in loaded and not loaded & {"anyio", "backoff", "google", "grpc", "httpx", "opentelemetry"}


@pytest.mark.parametrize("module", PUBLIC)
def test_a_public_class_has_a_public_module(module):
    found = [getattr(importlib.import_module(module), name) for name in PUBLIC[module].split()]
    assert {each.__module__ for each in found if isinstance(each, type)} <= PUBLIC.keys()
    assert set(PUBLIC[module].split()) <= set(dir(importlib.import_module(module)))


def test_no_file_is_long_and_no_two_classes_share_a_name():
    sources = {path: path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py")}
    assert not [path for path, text in sources.items() if len(re.findall(r"(?m)^.*\S", text)) > 300]
    names = Counter(name for text in sources.values() for name in re.findall(r"(?m)^class ([A-Z]\w+)", text))
    names.subtract(["Once", "OutcomeUnknownError"])  # Each protocol has its own.
    assert names.most_common(1)[0][1] == 1, names.most_common(3)


def imports():
    """What each module imports of the package, also inside functions and behind TYPE_CHECKING."""
    paths = {
        ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "src").rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else node.module for name in names} & paths.keys()
            elif isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names} & paths.keys()
    return graph


def test_there_is_no_import_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())  # Raises CycleError, which names one.
    assert order.index("anew.retry.decision") < order.index("anew.retry.run")


@pytest.mark.parametrize(
    ("layer", "above"),
    [
        ("anew.errors", "anew.(retry|once|grpc|http)"),
        ("anew.retry", "anew.(once|grpc|http)"),
        ("anew.once", "anew.(grpc|http)"),
        ("anew.http", "anew.grpc"),
        ("anew.grpc", "anew.http"),
        ("anew.grpc.client", "anew.grpc.server"),
        ("anew.grpc.server", "anew.grpc.client"),
    ],
)
def test_imports_point_one_way(layer, above):
    used = {name for module, names in imports().items() if module.startswith(layer) for name in names}
    assert used and not [name for name in used if re.match(above, name)]


def test_the_demo_shows_real_rpcs_recovering():
    shown = python("-m", "anew")
    assert "hello, world  [RPCs: 3]" in shown and "every byte just once  [requests: 3]" in shown


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=lambda page: page.name)
def test_every_code_block_of_the_manual_runs(page, tmp_path):
    """A page's blocks run in order as one program, with top-level await."""
    program = tmp_path / "page.txt"
    program.write_text("\n".join(code_blocks(page)), encoding="utf-8")
    assert python(str(ROOT / "tests" / "support" / "run_page.py"), str(program)).endswith("finished\n")


AT_IMPORT = retrying(wait=600)


@pytest.fixture
def no_waits():
    with instant():
        yield


async def test_instant_is_a_plain_fixture_for_policies_and_channels(no_waits, serve):
    assert await AT_IMPORT.call(Flaky(4)) == "ok"
    server = await serve()
    server.fail(Fault("UNAVAILABLE", pushback=59), "UNAVAILABLE")
    assert await server.channel("wrapper", AT_IMPORT).unary_unary("/test.Notes/Get")(b"") == b""


@pytest.mark.parametrize("scripts", [{"Get": []}, {"a/b": "UNAVAILABLE"}, {"a/b": ["UNAVALABLE"]}])
def test_a_bad_fault_script_is_refused(scripts):
    with pytest.raises((TypeError, ValueError), match=r"Get|UNAVA"):
        inject_faults(scripts)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_of_the_manual_leads_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
        assert target.exists() and (not anchor or anchor in anchors), f"{name}#{anchor}"
