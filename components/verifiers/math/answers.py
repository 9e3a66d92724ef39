"""The `math` verifier, and the one final answer that a response commits to."""

import re
from functools import lru_cache
from itertools import pairwise

from rlscale.components.core.problem import Grade, Problem, Response
from rlscale.components.verifiers.markup import Box, after_thinking, final_gold, last_boxes
from rlscale.components.verifiers.math.equivalence import parses, same_answer, same_number
from rlscale.components.verifiers.math.languages import OTHER_LETTERS, in_english
from rlscale.components.verifiers.math.notation import (
    LONGEST_ANSWER,
    plain_number,
    read_quantity,
    rounded_gold,
    squeezed,
    tidy,
    with_decimal_point,
)
from rlscale.components.verifiers.verifier import Limits, Verifier

_LONGEST_PARSED_AT_PREP = 400
# "None", "undefined" and "no solution" are real answers, and are not listed.
_PLACEHOLDER = re.compile(
    r"(?:\\text\{|[\s$<(\[])*(?:proof|proved|proven|q\.?e\.?d|not[ _-]?(?:found|provided|given|available)|n/a|nan|null"
    r"|no[ _]answer|unknown|missing|todo|tbd|see (?:the )?(?:solution|proof|below|above)|\?+|-+)[\s$>)\]}.]*",
    re.IGNORECASE,
)
_TESTS = re.compile(
    r"""\[?\s*\{\s*["'](?:inputs?|outputs?|fn_name|functional|pytest|assert_case|import_prefix|test_code)["']"""
)

# Bounds the work of every pattern that looks for the answer.
_TAIL = 20_000
_NEARBY = 300

_MARKER = re.compile(
    r"<answer>|\banswer(?: to (?:the|this) \w+)?\**\s?(?:is\b\**:?|:|=)|^A:|^####(?= ?[-$]?[\d.,/]+ *$|.*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"(?<=[^\d\s])!(?=\s)|(?<!\b[ap]\.m)[.?](?=\s|$)|\n")
_MATH_SPAN = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$([^$]+)(?<!\\)\$(?!\d)", re.DOTALL)
_WORD = re.compile(rf"(?<![\\A-Za-z{{])[A-Za-z]{{2,}}(?![A-Za-z(])|[{OTHER_LETTERS}]|[\u0386-\u03ce]{{3}}")
_VALUE_START = re.compile(r"[-\u2212$(\[]*(?:\d|\.\d|\\)")
_JOINER = re.compile(r"\\[()\[\],;! ]|\\q?quad|\\text|\b(?:and|or)\b|\b\w{1,3} ?=|\(\w\)|[\s$,;/&*{}-]")

_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|a guess|candidates:)|\b(?:possibly|(?:might|could|may) (?:also )?be|either|one of)\b[^a-z]*$",
    re.IGNORECASE,
)
_OFFERS_ANOTHER = re.compile(
    r"^\W*or\b|\b(?:alternatively|another (?:possib|option|answer)|also)\w*\b[a-z ,']{0,25}[^a-z]*$|boxed.*\bor\b",
    re.IGNORECASE,
)
_DENIAL_BEFORE = re.compile(
    r"(?:(?:\bnot|n['\u2019]t|\bcannot|\bnever|\bneither|\bnor)(?: (?:be|equal|to|just|simply))*"
    r"|\b(?:rule[sd]? out|reject(?:ed)?|exclude[sd]?|discard(?:ed)?)"
    r"|\b(?:other|more|less|greater|fewer) than|\banything but|\b(?:wrong|incorrect) answer(?: is| would be)?"
    r"|n['\u2019]t (?:think|believe)\b[^,;]*|\bnot (?:think|believe)\b[^,;]*|\\neq?|\u2260| !=)(?:[\s$*:]|\\[(\[])*$",
    re.IGNORECASE,
)
_OTHER_VALUE_BEFORE = re.compile(r"\d[\s$*,]*(?:\\[)\]])?\s*\bor\b(?:[\s$*]|\\[(\[])*$")
_OTHER_VALUE_AFTER = re.compile(
    r"(?:[\s$*,(.]|\\[)\]])*(?:\\text\{ ?)?(?:or|but)\b[ ,}]*(?P<doubt>(?:maybe|perhaps|possibly|else|it|is|could|might"
    r"|may|also|be| )*)[$\s]*(?P<value>-?\d[\d,]*(?:\.\d+)?)(?P<rest>.{0,12})",
    re.IGNORECASE,
)
_RETRACTION = re.compile(
    r"^(?:[\s$*]|\\[)\]])*(?:\?|(?:is|was|would be) (?:wrong|incorrect|impossible|not (?:the|right|correct))|isn.t)"
    r"|\b(?:that|this|which|it)(?: answer)?(?: is|['\u2019]s| was| must be) (?:wrong|incorrect|a mistake"
    r"|not (?:right|correct|the answer))|\b(?:that|this) can(?:not|.t) be (?:right|correct)"
    r"|^[^.]*\b(?:also|equally) (?:be )?(?:possible|plausible|likely)"
    r"|\bI (?:can(?:not|.t) (?:tell|decide)|(?:do not|don.t) know|am (?:not sure|unsure))|\bI.m (?:not sure|unsure)",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(r"\b(?:wait|however|hmm+|actually|let me|let's)\b", re.IGNORECASE)
_GOES_ON = re.compile(r"\b(?:and|then|so|but|now|next|first|if|suppose|assume|try|let)\b", re.IGNORECASE)


class Math(Verifier):
    version = "3"
    former_versions = ("2", "1")

    def quick_grade(self, *, problem: Problem, response: Response) -> Grade | None:
        gold, answer = _gold_and_answer(problem, response)
        if not answer:
            return Grade(0.0)
        if answer.isdecimal() and gold.isdecimal():
            return Grade(float(int(answer) == int(gold)), str(int(answer)))
        same = squeezed(gold) == squeezed(answer) or same_number(gold=gold, answer=answer)
        return None if same is None else Grade(float(same), _standard_form(answer))

    def grade(self, *, problem: Problem, response: Response, limits: Limits) -> Grade:
        if quick := self.quick_grade(problem=problem, response=response):
            return quick
        gold, answer = _gold_and_answer(problem, response)
        return Grade(float(same_answer(gold=gold, answer=answer)), _standard_form(answer))

    def references(self, problem: Problem) -> list[str]:
        return stated_solutions(problem) or [f"\\boxed{{{problem.answer}}}"]

    def fault(self, problem: Problem) -> str | None:
        gold = final_gold(problem.answer)
        if _TESTS.match(gold):
            return "a program's tests as its answer, which need the code verifier"
        if len(gold) > LONGEST_ANSWER:
            return f"an answer of over {LONGEST_ANSWER} characters"
        if _PLACEHOLDER.fullmatch(gold):
            return 'a placeholder such as "proof" or "notfound" as its answer'
        return super().fault(problem)

    def doubt(self, problem: Problem) -> str | None:
        if not _gold_parses(problem.answer):
            return "an answer that does not parse, so only its exact text matches"
        return rounded_gold(problem.answer)

    def get_ready(self, limits: Limits) -> None:
        same_answer(gold="x + 1", answer="1 + x")


def _gold_and_answer(problem: Problem, response: Response) -> tuple[str, str]:
    written = final_answer(response) or ""
    gold, answer = tidy(final_gold(problem.answer)), tidy(written) if len(written) <= LONGEST_ANSWER else ""
    # Alone, 2,5 may be a list. It is a decimal if the other side is one number.
    if "," not in gold and plain_number(read_quantity(gold).value) is not None and not _is_whole(gold, answer):
        answer = with_decimal_point(answer)
    elif "," not in answer and plain_number(read_quantity(answer).value) is not None and not _is_whole(answer, gold):
        gold = with_decimal_point(gold)
    return gold, answer


def _is_whole(number: str, other: str) -> bool:
    """Say whether the other side could be a list that holds this whole number, as 2,0 holds 2."""
    return number.lstrip("-").isdecimal() and other.endswith(",0")


def _standard_form(answer: str) -> str:
    quantity = read_quantity(answer)
    number = plain_number(quantity.value)
    return squeezed(answer) if number is None else str(number * quantity.scale)


@lru_cache(maxsize=100_000)
def _gold_parses(gold: str) -> bool:
    return gold.isdigit() or (len(gold) <= _LONGEST_PARSED_AT_PREP and parses(tidy(gold)))


def final_answer(response: Response, *, of_numbers: bool = True) -> str | None:
    """Find a response's answer. With `of_numbers`, words around the value are dropped and a last sentence counts."""
    text = in_english((after_thinking(response.text) or "")[-_TAIL:]).strip()
    boxes = [box for box in last_boxes(text) if box.content is None or box.content.strip()]
    rest = text[boxes[-1].end :] if boxes else text
    markers = list(_MARKER.finditer(rest))
    stated = _after_marker(rest, markers[-1], response.cut_off, of_numbers) if markers else None
    if boxes:
        # Remarks often follow a box. Only a new value takes its place.
        return stated if stated and _VALUE_START.match(stated) else _boxed(text, boxes, response.cut_off)
    if markers or response.cut_off or not of_numbers:
        return stated
    return _last_sentence(text)


def has_marked_answer(text: str) -> bool:
    return bool(last_boxes(text) or _MARKER.search(text))


def stated_solutions(problem: Problem) -> list[str]:
    """Return the row's solutions that surely end in an answer: those that mark one, and single lines with a number."""
    return [
        each
        for text in problem.worked_solutions
        if has_marked_answer(text) or ("\n" not in text and len(text) < _NEARBY and re.search(r"\d", text))
        for each in (text, f"\\boxed{{{final_gold(text)}}}")
    ]


def _boxed(text: str, boxes: list[Box], cut_off: bool) -> str | None:
    """Return the last box's content, unless the response hedges. Boxes in a row are parts of one answer."""
    row = [boxes[-1]]
    for earlier, later in reversed(list(pairwise(boxes))):
        if _JOINER.sub("", text[earlier.end : later.start]):
            break
        row.insert(0, earlier)
    if any(box.content is None for box in row):
        return None
    parts = list(dict.fromkeys(str(box.content).strip() for box in row))
    before, after = _sentence_before(text, row[0].start), text[row[-1].end :][:_NEARBY]
    earlier_answers = {str(box.content).strip() for box in boxes[: -len(row)]} - set(parts)
    if earlier_answers and _OFFERS_ANOTHER.search(before):
        return None
    if (cut_off and _SECOND_THOUGHT.search(after)) or not _commits(before, after, parts[-1]):
        return None
    return ", ".join(parts)


def _after_marker(text: str, marker: re.Match[str], cut_off: bool, of_numbers: bool) -> str | None:
    following = text[marker.end() :].lstrip(" \t\n*:")[: 4 * _NEARBY]
    if marker.group().lower() == "<answer>":
        statement, closed, after = following.partition("</answer>")
        if not closed:
            return None
    elif following.startswith(("$$", "\\[")) and (span := _MATH_SPAN.match(following)):
        statement, after = span.group(), following[span.end() :]
    else:
        end = _SENTENCE_END.search(following)
        if cut_off and not end:
            return None
        statement, after = (following[: end.start()], following[end.start() :]) if end else (following, "")
    value = _value_in(statement) if of_numbers else statement
    return value if value and _commits(_sentence_before(text, marker.start()), after[:_NEARBY], value) else None


def _last_sentence(text: str) -> str | None:
    closed = text.endswith(".")
    body = text.removesuffix(".")
    if body.endswith(("$$", "\\]")) and (spans := list(_MATH_SPAN.finditer(body[-4 * _NEARBY :]))):
        sentence = " ".join(spans[-1].group().split())
    else:
        sentence = _sentence_before(body, len(body))
    unfinished = not closed and _GOES_ON.search(re.sub(r"^\W*so\b", "", sentence, flags=re.IGNORECASE))
    if unfinished or _HEDGE.search(sentence) or re.search(r"(?i)\bnot\b|n't|^\W*or\b|\?$", sentence):
        return None
    return _value_in(re.split(r"\b(?:is|equals)\b", sentence)[-1])


def _value_in(statement: str) -> str | None:
    """Cut a statement down to its value and unit. Any other words left after it make the comparison fail."""
    statement = statement.replace("**", "" if statement.count("**") % 2 == 0 else "**").strip(" \n*`")
    spans = list(_MATH_SPAN.finditer(statement))
    digit = re.search(r"(?:\b[a-z] ?= ?)?[-\u2212$(\[]*(?:\.?\d|\\)", statement)
    start = min([match.start() for match in (*spans[:1], digit) if match], default=0)
    lead = statement[:start]
    if _DENIAL_BEFORE.search(lead) or _HEDGE.search(lead) or re.search(r"\b(?:not|least|most|than|over|under)\b", lead):
        return None
    if not _WORD.search(lead):
        return statement or None
    return ("-" if re.search(r"\b(?:negative|minus) $", lead) else "") + statement[start:]


def _sentence_before(text: str, position: int) -> str:
    near = text[max(0, position - _NEARBY) : position]
    return _SENTENCE_END.split(re.sub(r"(?:\s|\$\$|\\\[)+$", " ", near))[-1].strip()


def _commits(before: str, after: str, answer: str) -> bool:
    if _HEDGE.search(before) or _DENIAL_BEFORE.search(before) or _RETRACTION.search(after):
        return False
    other = _OTHER_VALUE_AFTER.match(after)
    # "1/2, or 0.5" and "90, or 1.5 hours" restate an answer; "17 or 16" offers two.
    bare_rival = other and answer.lstrip("-").isdigit() and not re.match(r" ?[A-Za-z%\\/]", other["rest"])
    if other and other["value"].replace(",", "") != answer and (other["doubt"].strip() or bare_rival):
        return False
    return not (answer.lstrip("-").isdigit() and _OTHER_VALUE_BEFORE.search(before))
