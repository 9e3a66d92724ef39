"""Errors that are shown as one message, with no traceback and no control characters for the terminal to obey."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TextIO

_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS)


class PrintableStream:
    """Passes text on to a stream with its control characters replaced."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(printable(text))

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @staticmethod
    def beneath(stream: Any) -> Any:
        """Return the stream that takes escape codes, for drawing a progress bar."""
        return stream._stream if isinstance(stream, PrintableStream) else stream


class RlscaleError(Exception):
    """Work could not be done; the message says why."""

    def __str__(self) -> str:
        return printable(super().__str__())


class UserError(RlscaleError):
    """A mistake in the user's input; the message names the cause and the fix."""


class ArmStopped(RlscaleError):
    """One arm cannot go on, and trying again would end the same way."""

    def __init__(self, cause: str, advice: str = "A lower lr usually helps, and starts a new arm") -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return printable(self.cause)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that points from a wrong name to the right ones."""
    names = list(choices)
    close = get_close_matches(word, names, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


class OutOfMemory(RlscaleError):
    """One of several ranks ran out of memory. They can be started again with micro-batches of this many tokens."""

    def __init__(self, micro_batch_tokens: int | str) -> None:
        super().__init__(micro_batch_tokens)
        self.micro_batch_tokens = max(1, int(micro_batch_tokens))

    def __str__(self) -> str:
        return f"The trainer ran out of memory. Set hardware.micro_batch_tokens to {self.micro_batch_tokens} or less."


def is_out_of_memory(message: str) -> bool:
    """Tell by torch's words, since on a CPU it raises a plain RuntimeError."""
    return "out of memory" in message or "allocate memory" in message
