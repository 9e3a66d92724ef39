"""Verifiers that only look at text: for an exact answer, a last number, a format or a choice."""

import re
from dataclasses import replace
from decimal import Decimal
from string import ascii_uppercase

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import THINKING_TAGS, after_thinking, final_gold, last_box, without_quotes
from rlscale.components.verifiers.math.answers import final_answer, has_marked_answer, stated_solutions
from rlscale.components.verifiers.math.languages import in_english, plain_characters
from rlscale.components.verifiers.math.notation import rounded_gold
from rlscale.components.verifiers.verifier import QuickVerifier

# A minus sign after a digit or a word is subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])[-\u2212])?\$?(?:(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b"
    r"|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)",
    re.ASCII,
)

LISTED = re.compile(r"(?:^|\s)\(?([A-Z])[.):]\s")
_LETTER = re.compile(
    r"(?:(?i:option|choice|letter) )?[(\[\"']?([A-Za-z])[)\]\"']?(?:(?:[.:),]| ?[-\u2013\u2014])? (.*)|[.:)!]?)",
    re.DOTALL,
)
_NOTATION = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\b|[{}$*`]")
_TAIL = 20_000
_RIGHT = r"(?:correct|right|best|final|most \w+)"
_NAMED = r"(?:(?i:option|choice|answer) )?\(?[A-Z]\)?(?: \([^()\n]*\))?"
# Other ways to commit to a choice. Each is rewritten as "answer is ...", which is then checked for doubt and denial.
_PHRASINGS = (
    re.compile(
        rf"(?i:\b(?:{_RIGHT}|my) (?:option|choice|letter|one)(?: is:?|:| would be)|answer (?:would|must|should) be) ()"
    ),
    re.compile(r"\bI(?: would| will|['\u2019]d|['\u2019]ll)? (?:choose|pick|select|go with) ()"),
    re.compile(
        rf"(?:^|(?<=[.:;] )|(?<=[a-z], )|(?<=\b[Ss]o )|(?<=[Tt]hus )|(?<=[Hh]ence )|(?<=herefore ))({_NAMED}) is "
        rf"(?:correct|right|the (?:{_RIGHT} )?answer|the {_RIGHT} (?:option|choice|one))(?=[.!]|$| because| since)",
        re.MULTILINE,
    ),
)
_JSON_ANSWER = re.compile(
    r"""["'](?:final_|correct_)?(?:answer|choice|option)["']\s*:\s*["']([^"\n]*?)["']\s*[,}]""", re.IGNORECASE
)


def _number(text: str) -> str:
    """Write a number so that equal numbers give equal text."""
    plain = f"{Decimal(text.replace(',', '').replace('$', '').replace(chr(0x2212), '-')):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return "0" if plain == "-0" else plain


class Exact(QuickVerifier):
    version = "2"
    former_versions = ("1",)
    needs = frozenset({"answer"})

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        answer = (after_thinking(response.text) or "").strip()
        return Grade(float(answer == problem.answer.strip()), answer or None)

    def references(self, problem: Problem) -> list[str]:
        return [*super().references(problem), *problem.solutions]

    def doubt(self, problem: Problem) -> str | None:
        return uncut_solution(problem)


def uncut_solution(problem: Problem) -> str | None:
    """Warn of a gold that reads as a worked solution, for a verifier that takes golds as they are written."""
    is_worked = "\n" in problem.answer and final_gold(problem.answer) != problem.answer
    return "a worked solution as its answer, which the verifier gets whole" if is_worked else None


def _gold_of(problem: Problem) -> str:
    return plain_characters(final_gold(problem.answer))


class LastNumber(QuickVerifier):
    version = "2"
    former_versions = ("1",)

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        numbers = _NUMBER.findall(plain_characters(after_thinking(response.text) or ""))
        answer = _number(numbers[-1]) if numbers else None
        return Grade(float(answer == _number(_gold_of(problem))), answer)

    def references(self, problem: Problem) -> list[str]:
        return stated_solutions(problem) or [problem.answer]

    def fault(self, problem: Problem) -> str | None:
        unreadable = None if _NUMBER.fullmatch(_gold_of(problem)) else "an answer that is not a number"
        return super().fault(problem) or unreadable

    def doubt(self, problem: Problem) -> str | None:
        return rounded_gold(problem.answer)


class Contains(QuickVerifier):
    """Passes any response that holds the answer. It is weak on purpose: listing many answers beats it."""

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        return Grade(float(problem.answer in response.text))


class Format(QuickVerifier):
    """Rewards the form of a response, whatever it says: any thinking is ended, and then one answer is marked."""

    version = "2"
    former_versions = ("1",)
    needs = frozenset()
    knows_answers = False

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        reply = after_thinking(response.text) or ""
        tagged = re.findall(r"<answer>(.*?)</answer>", reply, re.DOTALL) if reply.count("<answer>") == 1 else []
        is_marked = any(map(str.strip, tagged)) if "<answer>" in reply else bool((last_box(reply) or "").strip())
        return Grade(float(is_marked and not response.cut_off))

    def references(self, problem: Problem) -> list[str]:
        return []


class ThinkFormat(Format):
    """Rewards a response that opens with its one thought, ends it, and then replies."""

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        text = response.text.lstrip()
        tags = next((tags for tags in THINKING_TAGS if text.startswith(tags[0])), None)
        thinks_once = tags is not None and all(tag in text and without_quotes(text).count(tag) < 2 for tag in tags)
        return Grade(float(thinks_once and bool((after_thinking(text) or "").strip()) and not response.cut_off))


class Choice(QuickVerifier):
    """Grades the answer to a multiple-choice question."""

    version = "3"
    former_versions = ("2", "1")
    needs = frozenset({"choices"})

    def fault(self, problem: Problem) -> str | None:
        has_choices = len(problem.facts.get("choices", ())) > 1
        return super().fault(problem) or (None if has_choices else "no choices, or an answer that is not among them")

    def chance(self, problem: Problem) -> float:
        return 1 / len(problem.facts["choices"])

    def references(self, problem: Problem) -> list[str]:
        texts = [_plain(text) for text in problem.facts["choices"]]
        return [each for each in problem.solutions if _letter(Response(each), texts)] or [f"Answer: {problem.answer}"]

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade:
        texts = [_plain(text) for text in problem.facts["choices"]]
        whole = (after_thinking(response.text) or "").strip()[-_TAIL:]
        letter = _letter(replace(response, text=whole), texts)
        return Grade(float(letter == problem.answer), letter)


def _letter(response: Response, texts: list[str]) -> str | None:
    """Return the one choice that a response makes: in a marked answer, in other words, or alone on a line."""
    whole = response.text
    marked = final_answer(response, of_numbers=False)
    if marked and (letter := _chosen(marked, texts)):
        return letter
    if stated := _JSON_ANSWER.findall(whole):
        return _chosen(stated[0], texts) if len(set(stated)) == 1 else None
    reworded = whole.replace("**", "")
    for phrasing in _PHRASINGS:
        reworded = phrasing.sub(r"The answer is \1", reworded)
    if reworded != whole.replace("**", ""):
        # Calling several choices correct in turn is no commitment to the last.
        named = {_chosen(each, texts) for each in re.findall(r"The answer is ([^.!\n]*)", reworded)} - {None}
        marked = final_answer(replace(response, text=reworded), of_numbers=False)
        return _chosen(marked, texts) if marked and len(named) < 2 else None
    if marked:
        return None
    lines = [line for line in whole.replace("**", "").splitlines() if line.strip()] or [""]
    first = _chosen(lines[0], texts, rest=whole)
    follows_doubt = len(lines) > 1 and re.search(r"(?i)\b(?:not|wrong|incorrect|or|maybe|rule out)\W*$", lines[-2])
    ends_in_a_letter = _LETTER.fullmatch(lines[-1].strip()) and not response.cut_off
    if first or follows_doubt or has_marked_answer(whole) or not ends_in_a_letter:
        return first
    return _chosen(lines[-1], texts, rest="\n".join(lines[-2:]) + " ")


def _plain(text: str) -> str:
    return " ".join(_NOTATION.sub("", in_english(text)).casefold().strip(" .").split())


def _chosen(statement: str, texts: list[str], rest: str = "") -> str | None:
    """Return the letter that a statement picks, by the letter alone, by the choice's text, or by both."""
    letters = ascii_uppercase[: len(texts)]
    statement = _NOTATION.sub("", statement).strip()
    if len(set(LISTED.findall(rest)) & set(letters)) > 1:
        return None
    if (match := _LETTER.fullmatch(statement)) and (letter := match[1].upper()) in letters:
        more, own = match[2] or "", texts[letters.index(letter)]
        is_reason = re.match(r"(?:because|since)\b", more) or (not own and not re.search(r"\b[A-Z]\b|\bnot\b", more))
        named = re.split(r",? (?:because|since)\b", _plain(more))[0]
        repeats_its_text = own and own in (_plain(more).strip("()"), named.strip("()\"'"))
        if not more or repeats_its_text or (is_reason and match[1].isupper()):
            return letter
    return letters[texts.index(_plain(statement))] if statement and texts.count(_plain(statement)) == 1 else None
