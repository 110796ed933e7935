"""One request through each HTTP client that `is_transient` knows."""

import ssl
import urllib.error
import urllib.request

import pytest

TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


async def with_httpx(httpx, url, method, headers, timeout):
    async with httpx.AsyncClient(verify=TRUSTS_NOBODY, trust_env=False, follow_redirects=True) as client:
        timeout = httpx.Timeout(30, read=timeout)
        (await client.request(method, url, headers=headers, timeout=timeout)).raise_for_status()


async def with_aiohttp(aiohttp, url, method, headers, timeout):
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        timeout = aiohttp.ClientTimeout(sock_read=timeout)
        async with session.request(method, url, headers=headers, timeout=timeout) as response:
            await response.read()


async def with_requests(requests, url, method, headers, timeout, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.request(method, url, headers=headers, timeout=(30, timeout), **options).raise_for_status()


async def with_urllib(_, url, method, headers, timeout):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUSTS_NOBODY)
    request = urllib.request.Request(url, headers=headers, method=method)
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=timeout) as response:
            response.read()
    except urllib.error.HTTPError as error:
        with error:
            raise


async def with_sdk(sdk, url, method, headers, timeout):
    kind = getattr(sdk, "AsyncOpenAI", None) or sdk.AsyncAnthropic
    transport = sdk.DefaultAsyncHttpxClient(verify=TRUSTS_NOBODY, trust_env=False)
    timeout = sdk.Timeout(30, read=timeout)
    async with kind(
        base_url=url, api_key="dummy", max_retries=0, timeout=timeout, http_client=transport
    ) as api:
        await getattr(api, method.lower())("/", cast_to=object, options={"headers": headers})


CLIENTS = {
    "httpx": with_httpx,
    "httpx2": with_httpx,
    "aiohttp": with_aiohttp,
    "requests": with_requests,
    "urllib": with_urllib,
    "openai": with_sdk,
    "anthropic": with_sdk,
}


def client(name):
    module = pytest.importorskip(name, reason=f"needs {name}")

    def send(url, method="GET", headers={}, timeout=30, **options):  # noqa: B006
        return CLIENTS[name](module, url, method, headers, timeout, **options)

    send.library = name
    return send
