"""Asking an OpenAI-compatible endpoint to apply a rubric, until there is a verdict or a reason to give up."""

import asyncio
import os
import random
import re
import time
from collections import Counter
from functools import partial
from typing import Any

from rlscale.components.core.errors import UserError
from rlscale.components.core.settings.grading import Judge
from rlscale.components.verifiers.judging.judged import Case, Ruling
from rlscale.components.verifiers.judging.messages import (
    Completion,
    Request,
    Unusable,
    as_data,
    estimated_tokens,
    first_request,
    read_verdict,
    request_for,
    token_limit,
    with_more_room,
    without_refused,
)

_BAD_REQUEST = (400, 422)
_PASSING_FAULTS = (408, 409, 425)
_RATE_LIMITS = (429, 529)
# These come as a 429 too, and no wait cures them.
_LASTING_LIMITS = re.compile(r"insufficient_quota|Request too large")
_LONGEST_WAIT = 60.0
_PATIENCE = 300.0
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 15.0


class _AskAgain(Exception):
    """A try that does not count, since the fault was in the request or in its time."""

    def __init__(self, request: Request) -> None:
        self.request = request


class EndpointJudge:
    """All of its state changes on the client's event loop, so it needs no lock."""

    def __init__(self, settings: Judge) -> None:
        from rlscale.components.verifiers.judging.client import Client

        self._settings, self._request = settings, first_request(settings)
        self._key = os.environ.get(settings.key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{settings.key_variable} holds a character that no key can have. Set it to the key alone.")
        self._client = Client(str(settings.url), self._key, settings.seconds)
        self._paused_until = 0.0
        self._refused_since: float | None = None
        self._failures_in_a_row = 0

    def inputs(self, case: Case) -> str:
        """Return all that the judge reads of a case."""
        return as_data(case, show_answer=self._settings.show_answer)

    def rule(self, case: Case) -> Ruling:
        return self._client.run(partial(self._rule, case))

    def close(self) -> None:
        self._client.close()

    async def _rule(self, case: Case) -> Ruling:
        """Ask until there is a verdict or the tries run out. Every reply's tokens count, usable or not."""
        used: Counter[str] = Counter(calls=0)
        # An endpoint that is down must not cost every sample of a large batch all its waits.
        is_down = self._failures_in_a_row >= 2 * self._settings.concurrency
        attempts, failures = 1 if is_down else self._settings.attempts, 0
        first = request = self._request
        while True:
            try:
                completion = await self._complete(request, case, used)
                reward, reason = self._verdict(request, completion, case)
                break
            except _AskAgain as again:
                request = again.request
            except Unusable as fault:
                failures += 1
                if failures == attempts or not fault.may_pass:
                    self._failures_in_a_row += 1
                    cause = self._without_key(f"the judge at {self._settings.url} failed: {fault}")
                    return Ruling(None, cause, model="", **used)
                wait = 2 ** (failures - 1) + random.random() if fault.wait is None else fault.wait
                await asyncio.sleep(min(wait, _LONGEST_WAIT))
        self._failures_in_a_row = 0
        # One sample that leaves no room for the token limit must not lift it for the others.
        if request is not first and bool(token_limit(request)) == bool(token_limit(first)):
            self._request = request
        return Ruling(reward, self._without_key(reason), model=completion.model, **used)

    async def _complete(self, request: Request, case: Case, used: Counter[str]) -> Completion:
        while (pause := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause)
        messages = [*request["messages"], {"role": "user", "content": self.inputs(case)}]
        prompt_tokens = sum(estimated_tokens(each["content"]) for each in messages)
        try:
            reply = await self._client.send(request | {"messages": messages})
        except TimeoutError:
            # A provider bills a reply that nobody waited for.
            used.update(calls=1, estimated_calls=1, input_tokens=prompt_tokens, output_tokens=int(token_limit(request)))
            raise Unusable(f"its reply took over {self._settings.seconds:g} s (raise the judge's seconds)") from None
        if not 200 <= reply.status < 300:
            raise self._fault(request, reply.status, reply.text, reply.wait)
        if error := _error_in(reply.body):
            if reply.body.get("usage"):
                _count(used, Completion.of(reply.body | {"choices": [{}]}), prompt_tokens)
            code = error.get("code") if isinstance(error, dict) else None
            raise self._fault(request, code if isinstance(code, int) else None, str(error), reply.wait)
        self._refused_since = None
        completion = Completion.of(reply.body)
        _count(used, completion, prompt_tokens)
        return completion

    def _fault(self, request: Request, status: int | None, error: str, wait: float | None) -> Exception:
        """Decide what follows from an error that the endpoint sent."""
        shown = " ".join(self._without_key(error).split())[:200]
        if status is None:
            return Unusable(f"it replied with an error, {shown}", wait=wait)
        if status in _RATE_LIMITS and not _LASTING_LIMITS.search(error):
            if self._pause(wait):
                return _AskAgain(request)
            return Unusable(f"HTTP {status} (a rate limit of over {_PATIENCE / 60:g} minutes), {shown}", may_pass=False)
        if status in _BAD_REQUEST and "content_filter" in error:
            return Unusable(f"its content filter blocked the sample, {shown}", may_pass=False)
        if status in _BAD_REQUEST and (amended := without_refused(request, error, self._settings)):
            return _AskAgain(amended)
        hints = {401: f" (set {self._settings.key_variable})", 404: " (check model, and that url ends in /v1)"}
        hint = " (set request.response_format to null)" if "response_format" in error else hints.get(status, "")
        return Unusable(f"HTTP {status}{hint}, {shown}", may_pass=status >= 500 or status in _PASSING_FAULTS, wait=wait)

    def _pause(self, asked: float | None) -> bool:
        """Pause all requests after a refusal, or return False if none would then have been accepted for too long."""
        now = time.monotonic()
        if self._refused_since is None:
            self._refused_since = now
        # As long as the refusals have lasted, so the pause doubles however many requests meet them.
        refused_for = now - self._refused_since
        seconds = asked or min(max(refused_for, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if refused_for + seconds > _PATIENCE:
            return False
        self._paused_until = max(self._paused_until, now + seconds)
        return True

    def _verdict(self, request: Request, completion: Completion, case: Case) -> tuple[float, str]:
        if completion.finish_reason == "content_filter":
            raise Unusable("its content filter blocked the reply", may_pass=False)
        if completion.refusal or completion.finish_reason == "refusal":
            words = completion.refusal or completion.content
            raise Unusable(f"it refused to grade the sample: {words[:80]!r}", may_pass=False)
        if completion.finish_reason == "length":
            if roomier := with_more_room(request, self._settings, to_think=completion.has_thought):
                raise _AskAgain(roomier)
            name = "max_completion_tokens" if "max_completion_tokens" in request_for(self._settings) else "max_tokens"
            fix = f"raise request.{name}" if token_limit(request) else "the endpoint allows no more tokens"
            raise Unusable(f"its reply was cut off ({fix})", may_pass=False)
        return read_verdict(completion.content, self._settings.scale, case.answer)

    def _without_key(self, text: str) -> str:
        """Hide the key, which a server may quote in an error."""
        return text.replace(self._key, "[key]") if self._key else text


def _error_in(body: Any) -> Any:
    """Return the error in a reply of status 200, which a gateway sends if the model fails after the headers went."""
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]}:
            return error
    return None


def _count(used: Counter[str], completion: Completion, prompt_tokens: int) -> None:
    read = completion.input_tokens or prompt_tokens
    written = completion.output_tokens or estimated_tokens(completion.thinking + completion.content)
    is_estimate = (read, written) != (completion.input_tokens, completion.output_tokens)
    used.update(calls=1, estimated_calls=int(is_estimate), input_tokens=read, output_tokens=written)
