"""The `choice` verifier, for multiple-choice questions."""

import re
from dataclasses import replace
from string import ascii_uppercase

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import after_thinking
from rlscale.components.verifiers.math.extract import final_answer, has_marked_answer
from rlscale.components.verifiers.math.languages import in_english
from rlscale.components.verifiers.verifier import QuickVerifier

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


class Choice(QuickVerifier):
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
