"""Sending one request to an OpenAI-compatible endpoint with the `openai` client."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import openai
from anyio.from_thread import start_blocking_portal

from rlscale.components.core.errors import first_line
from rlscale.components.verifiers.judging.messages import Request, Unusable

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    status: int
    text: str
    body: Any
    """The text as JSON, or None if it is not JSON."""
    wait: float | None
    """The seconds that the endpoint asks to be left alone for."""


class Client:
    """Runs its requests on an event loop of its own, since only there can a reply that trickles be cut short."""

    def __init__(self, url: str, key: str, seconds: float) -> None:
        address, _, query = url.partition("?")
        self._seconds = seconds
        self._client = openai.AsyncOpenAI(
            base_url=address,
            default_query=dict(parse_qsl(query)),
            api_key="unused",
            max_retries=0,
            # Shorter than the whole try, so that a request which was never sent is not counted as billed.
            timeout=openai.Timeout(None, connect=seconds / 2),
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        # The client fills its own headers from OPENAI_ORG_ID and the like, which are not meant for this address.
        self._headers: dict[str, str | openai.Omit] = dict.fromkeys(self._client.default_headers, openai.omit)
        self._headers |= {"Authorization": openai.omit, "Accept": "application/json", "User-Agent": "rlscale"}
        self._headers["Content-Type"] = "application/json"
        if key and query:
            self._headers["api-key"] = key
        elif key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._open = ExitStack()
        self._portal = self._open.enter_context(start_blocking_portal())
        self._open.callback(self._portal.call, self._portal.stop, True)
        self._open.callback(self._portal.call, self._client.close)

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run a coroutine on the client's loop, from any thread, and wait for its result."""
        return self._portal.call(work)

    async def send(self, request: Request) -> Reply:
        """Return the endpoint's reply, whatever its status. Raises TimeoutError if it is not whole in time."""
        try:
            async with asyncio.timeout(self._seconds):
                raw = await self._client.chat.completions.with_raw_response.create(
                    model=request["model"],
                    messages=request["messages"],
                    extra_body=request,
                    extra_headers=self._headers,
                )
            response = raw.http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            raise Unusable(f"{type(cause).__name__}, {first_line(cause)}") from None
        wait = _asked_wait(response.headers.get("retry-after-ms", ""), response.headers.get("retry-after", ""))
        try:
            body = json.loads(response.text)
        except (ValueError, RecursionError):
            body = None
        return Reply(response.status_code, response.text, body, wait)

    def close(self) -> None:
        self._open.close()


def _asked_wait(milliseconds: str, seconds_or_date: str) -> float | None:
    for value, in_a_second in ((milliseconds, 1000), (seconds_or_date, 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) / in_a_second
    date = parsedate_tz(seconds_or_date)
    return max(0.0, mktime_tz(date) - time.time()) if date else None
