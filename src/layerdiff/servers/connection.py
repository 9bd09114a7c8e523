"""The only way out to a server: one origin, bounded requests, and one clear error for each way to fail."""

import json
import os
import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx

from layerdiff.errors import InputError

KEY_VARIABLE = "LAYERDIFF_API_KEY"
MOST_REQUESTS = 2000  # every experiment at its longest takes fewer
_MOST_BYTES = 32 << 20
_MOST_REDIRECTS = 3
_CONNECTING = 10.0  # seconds
_SHORTEST_SECRET = 8
_ENDPOINTS = ("/v1", "/v1/models", "/v1/completions", "/v1/chat/completions", "/completion", "/execute")


class Refusal(InputError):
    """The server answered with an HTTP error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @property
    def unsupported(self) -> bool:
        """Whether it means that the server lacks this endpoint or this field."""
        return self.status in (400, 404, 405, 422, 501)

    @property
    def busy(self) -> bool:
        return self.status in (409, 429, 503)


class Connection:
    def __init__(self, url: str, timeout: float) -> None:
        """`url` may end in an endpoint, such as `/v1`, which is then `self.endpoint`. `timeout` is for each request."""
        address = _parse(url)
        path = address.path.rstrip("/")
        self.endpoint = next((each for each in _ENDPOINTS if path.endswith(each)), "")
        self.root = str(address.copy_with(path=path.removesuffix(self.endpoint))).rstrip("/")
        self.requests = 0
        self._timeout = timeout
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"{KEY_VARIABLE} holds characters that no header can carry. Set it to the key alone.")
        self._lock = threading.Lock()
        self._client = httpx.Client(
            # Uncompressed, so that the limit on a reply's size is a limit on memory.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECTING)),
            trust_env=False,  # a proxy would be another host
            verify=ssl.create_default_context(),
            # Some servers close a connection right after a stream, which the next request would run into.
            limits=httpx.Limits(max_keepalive_connections=None if address.scheme == "https" else 0),
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON reply to a GET or, with a `body`, to a POST."""
        return self._parsed(path, self._exchange(path, body))

    def find(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """The JSON object at an endpoint that the server may not have."""
        try:
            content = json.loads(self._exchange(path, body))
        except Refusal as refusal:
            if refusal.status == 401 or refusal.busy:
                raise
            return None
        except (ValueError, RecursionError):
            return None
        return content if isinstance(content, dict) else None

    def events(self, path: str, body: dict[str, Any]) -> list[Any]:
        """The JSON data of each server-sent event. A reply in plain JSON is one event."""
        text = self._exchange(path, body)
        if text.lstrip().startswith("{"):
            return [self._parsed(path, text)]
        blocks = [block.split("\n") for block in re.sub(r"\r\n?", "\n", text).split("\n\n")]
        data = ["\n".join(line[5:] for line in lines if line.startswith("data:")).strip() for lines in blocks]
        return [self._parsed(path, each) for each in data if each not in ("", "[DONE]")]

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Take a reply apart in here. Whatever it lacks becomes one error."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise self.malformed(path, f"{type(error).__name__}: {error}") from None

    def malformed(self, path: str, problem: str) -> InputError:
        return InputError(f"{self.root}{path} sent a malformed reply ({self.quoted(problem)}). Check the server's log.")

    def failed(self, path: str, problem: str) -> str:
        """The message for a failure that the server itself reports."""
        return f"{self.root}{path} failed ({self.quoted(problem)}). Check the server's log."

    def quoted(self, text: str) -> str:
        """The server's words, short and without the key."""
        text = " ".join(self._without_key(text).split())
        return text if len(text) <= 200 else f"{text[:200]}…"

    def masked(self, text: str) -> str:
        """Without the key, unless that is so short that honest text would suffer."""
        return self._without_key(text) if len(self._key) >= _SHORTEST_SECRET else text

    def _without_key(self, text: str) -> str:
        """JSON writers escape such characters as `/` and `=`, each in its own way."""
        spellings = (rf"(?:\\?{re.escape(each)}|\\u(?i:{ord(each):04x}))" for each in self._key)
        return re.sub("".join(spellings), "***", text) if self._key else text

    def _parsed(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self.malformed(path, f"not JSON: {text}") from None

    def _exchange(self, path: str, body: dict[str, Any] | None) -> str:
        url = self.root + path
        request = self._client.build_request("GET" if body is None else "POST", url, json=body)
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                response, text = self._send(request)
                following = response.next_request
                if following is None:
                    break
                if _origin(following.url) != _origin(request.url):
                    target = self.quoted(str(following.url.copy_with(userinfo=b"", query=None)))
                    raise InputError(f"{url} redirects to another host, {target}. To probe that, give its URL.")
                request = following
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise InputError(
                f"Cannot connect to {self.root} ({error}). Start the server, or correct the URL."
            ) from None
        except httpx.TimeoutException:
            raise InputError(
                f"{url} stalled: no whole reply came in {self._timeout:g} s. Check the server, or raise --timeout."
            ) from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = self.quoted(str(error))
            raise InputError(f"{url} broke off its reply ({problem}). Check the server's log.") from None
        if response.is_success:
            return text
        status = response.status_code
        advice = f"Set {KEY_VARIABLE} to a valid key." if status in (401, 403) else "Check the server's log."
        raise Refusal(f"{url} answered HTTP {status} ({self.quoted(text) or 'no text'}). {advice}", status)

    def _send(self, request: httpx.Request) -> tuple[httpx.Response, str]:
        with self._lock:
            if self.requests >= MOST_REQUESTS:
                raise InputError(f"{self.root} got {MOST_REQUESTS} requests, the most for one probe. Check its log.")
            self.requests += 1
        deadline, content = time.monotonic() + self._timeout, bytearray()
        with closing(self._client.send(request, stream=True)) as response:
            for chunk in response.iter_raw():
                content += chunk
                if time.monotonic() > deadline:  # the client's own time-out starts again with every byte
                    raise httpx.ReadTimeout("")
                if len(content) > _MOST_BYTES:
                    raise self.malformed(request.url.path, f"more than {_MOST_BYTES >> 20} MiB")
        return response, self.masked(content.decode(errors="replace"))


def _parse(url: str) -> httpx.URL:
    """The URL is not quoted in these messages, since it may hold a password."""
    try:
        address = httpx.URL(url if "://" in url else f"http://{url}")
    except (httpx.InvalidURL, UnicodeError):
        address = httpx.URL()
    named = re.fullmatch(r"[\w:][\w.:%-]*", address.host)  # httpx escapes a stray bracket, and would look that name up
    if address.scheme not in ("http", "https") or not named or not 0 < (address.port or 80) < 1 << 16:
        raise InputError("The server's URL is not an HTTP address. Write it as http://127.0.0.1:8080.")
    if address.userinfo or address.query or address.fragment:
        raise InputError(f"The URL holds a user, a query or a fragment. Leave it out; a key goes in {KEY_VARIABLE}.")
    return address


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
