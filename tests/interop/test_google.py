"""A real Google Cloud client on a wrapped channel, against a loopback server."""

import grpc
import pytest

from anew.grpc import wrap_channel
from anew.testing import inject_faults
from tests.support.service import QUICK

pytestmark = pytest.mark.interop

SERVICE = "google.cloud.secretmanager.v1.SecretManagerService"


@pytest.fixture
async def cloud():
    """Gives the server's faults, and a function that makes a client from `wrap_channel`'s options."""
    api = pytest.importorskip("google.cloud.secretmanager_v1")
    from google.auth.credentials import AnonymousCredentials

    async def get(request, context):
        return api.Secret(name=request.name)

    handler = grpc.unary_unary_rpc_method_handler(get, api.GetSecretRequest.deserialize, api.Secret.serialize)
    faults, channels = inject_faults(), []
    server = grpc.aio.server(interceptors=[faults])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, {"GetSecret": handler})])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()

    def client(**options):
        channels.append(wrap_channel(grpc.aio.insecure_channel(address), QUICK, **options))
        transport = api.SecretManagerServiceAsyncClient.get_transport_class("grpc_asyncio")(
            host=address, credentials=AnonymousCredentials(), channel=channels[-1]
        )
        return api.SecretManagerServiceAsyncClient(transport=transport)

    yield faults, client
    for channel in channels:
        await channel.close()
    await server.stop(None)


async def test_its_calls_are_retried_and_its_errors_are_its_own(cloud):
    from google.api_core.exceptions import NotFound

    faults, make = cloud
    faults.script(f"/{SERVICE}/", ["UNAVAILABLE", "UNAVAILABLE", "NOT_FOUND", "UNAVAILABLE"])
    client = make()
    with pytest.raises(NotFound):
        await client.get_secret(name="a")
    assert (await client.get_secret(name="b")).name == "b" and faults.calls.total() == 5


async def test_keys_are_checked_against_its_methods(cloud):
    from google.api_core.exceptions import ServiceUnavailable

    faults, make = cloud
    with pytest.raises(ValueError, match=f'did you mean "/{SERVICE}/GetSecret"'):
        await make(methods={f"/{SERVICE}/GetSecert": None}).get_secret(name="a")
    with pytest.raises(ValueError, match=f'did you mean "/{SERVICE}/'):
        await make(methods={"/SecretManagerService/GetSecret": None}).get_secret(name="a")
    faults.script(f"/{SERVICE}/", ["UNAVAILABLE"])
    client = make(methods={f"/{SERVICE}/GetSecret": None, f"/{SERVICE}/DeleteSecret": None})
    with pytest.raises(ServiceUnavailable):
        await client.get_secret(name="a")
    assert faults.calls.total() == 1
