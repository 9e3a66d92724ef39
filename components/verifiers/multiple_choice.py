"""The `choice` verifier, for multiple-choice questions."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from string import ascii_uppercase

from rlscale.components.core.errors import UserError
from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.core.rows import Row, by_key, structured
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.math.extract import final_answer
from rlscale.components.verifiers.verifier import QuickVerifier

_LETTER = re.compile(r"(?:(?i:option|choice) )?\(?([A-Za-z])\)?(?:[.:)]? (.*)|[.:)]?)", re.DOTALL)
_LISTED = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s")
_NOTATION = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\b|[{}$*]")

Options = tuple[list[str], list[str]]
"""The data set's labels, and the texts."""


class Choice(QuickVerifier):
    def complete(self, read: Iterable[tuple[Problem, Row]]) -> Iterator[Problem]:
        rows = [(problem, _options(problem, by_key(row))) for problem, row in read]
        index_of = _answer_style([(problem.answer, options) for problem, options in rows if problem.answer])
        for problem, options in rows:
            index, texts = index_of(problem.answer, options), options[1]
            if index is None or len(texts) > len(ascii_uppercase):
                yield problem
                continue
            listing = "".join(f"\n{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))
            question = f"{problem.question}\n{listing}" if problem.question and any(texts) else problem.question
            yield replace(
                problem, question=question, answer=ascii_uppercase[index], details=json.dumps({"choices": texts})
            )

    def fault(self, problem: Problem) -> str | None:
        has_choices = len(problem.facts.get("choices", ())) > 1
        return super().fault(problem) or (None if has_choices else "no choices, or an answer that is not among them")

    def chance(self, problem: Problem) -> float:
        return 1 / len(problem.facts["choices"])

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        texts = [_plain(text) for text in problem.facts["choices"]]
        whole = (after_thinking(response.text) or "").strip()
        marked = final_answer(response, of_numbers=False)
        letter = _chosen(marked, texts) if marked else _chosen(whole.partition("\n")[0], texts, rest=whole)
        return Grade(float(letter == problem.answer), letter)


def _plain(text: str) -> str:
    return " ".join(_NOTATION.sub("", text).casefold().strip(" .").split())


def _chosen(statement: str, texts: list[str], rest: str = "") -> str | None:
    """Return the letter that a statement picks, by the letter alone, by the choice's text, or by both."""
    letters = ascii_uppercase[: len(texts)]
    statement = _NOTATION.sub("", statement).strip()
    if len(set(_LISTED.findall(rest)) & set(letters)) > 1:
        return None
    if (match := _LETTER.fullmatch(statement)) and (letter := match[1].upper()) in letters:
        more, own = match[2] or "", texts[letters.index(letter)]
        is_reason = re.match(r"(?:because|since)\b", more) or (not own and not re.search(r"\b[A-Z]\b|\bnot\b", more))
        if not more or _plain(more).strip("()") == own or (is_reason and match[1].isupper()):
            return letter
    return letters[texts.index(_plain(statement))] if statement and texts.count(_plain(statement)) == 1 else None


def _options(problem: Problem, row: Row) -> Options:
    listed = next((value for name in ("choices", "options") if (value := structured(row.get(name)))), None)
    if isinstance(listed, dict):
        labels, texts = (listed["label"], listed["text"]) if "label" in listed else (listed, listed.values())
        return list(map(str, labels)), list(map(str, texts))
    if not isinstance(listed, list):
        listed = [row[letter] for letter in "abcdefghij" if row.get(letter) not in (None, "")]
    if not listed:
        # They are written out in the question.
        found = set(_LISTED.findall(problem.question))
        listed = [""] * next((n for n, letter in enumerate(ascii_uppercase) if letter not in found), len(found))
    return list(ascii_uppercase[: len(listed)]), list(map(str, listed))


def _answer_style(rows: list[tuple[str, Options]]) -> Callable[[str, Options], int | None]:
    """Decide whether answers are labels, texts or positions. All rows decide together, since one may fit several."""

    def position(of: Callable[[Options], list[str]]) -> Callable[[str, Options], int | None]:
        return lambda answer, options: next(
            (n for n, name in enumerate(of(options)) if name.casefold() == answer.strip("()").casefold()), None
        )

    styles = [
        position(lambda options: options[0]),
        position(lambda options: [text.strip("()") for text in options[1]]),
        position(lambda options: [str(n) for n in range(len(options[1]))]),
        position(lambda options: [str(n + 1) for n in range(len(options[1]))]),
    ]
    fits = [sum(style(*row) is not None for row in rows) for style in styles]
    if fits[2] == fits[3] > max(fits[:2]):
        raise UserError("The answers could count the choices from 0 or from 1. Write them as letters: A, B, ...")
    return styles[fits.index(max(fits))]
