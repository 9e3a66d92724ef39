"""Well-known data sets by a short name. Settings given beside the name win."""

from typing import Any

_BOXED = "{question}\n\nReason step by step, and put the final answer in \\boxed{}."
_PLACES: dict[str, dict[str, Any]] = {
    "gsm8k": {"source": "openai/gsm8k", "subset": "main", "split": "train"},
    "gsm8k-test": {"source": "openai/gsm8k", "subset": "main", "split": "test"},
    "math": {"source": "DigitalLearningGmbH/MATH-lighteval", "split": "train"},
    "math500": {"source": "HuggingFaceH4/MATH-500", "split": "test"},
    "aime2024": {"source": "HuggingFaceH4/aime_2024", "split": "train"},
    "aime2025": {"source": "math-ai/aime25", "split": "test"},
}
_PUZZLE = "{question}\n\nPut the final answer between <answer> and </answer>."
_CHOICE = "{question}\n\nEnd with 'Answer:' and the letter of your choice."


def with_place(settings: dict[str, Any]) -> dict[str, Any]:
    place = _PLACES.get(str(settings.get("source")))
    return {**place, **settings, "source": place["source"]} if place else settings


def usual_grading(source: Any, verifier: Any) -> dict[str, str]:
    """The prompt and verifier that go with a source, where it implies them."""
    source = str(source.get("source") if isinstance(source, dict) else source)
    if source.startswith("puzzle:"):
        return {"prompt": _PUZZLE, "verifier": "puzzle"}
    if source in _PLACES or any(source == place["source"] for place in _PLACES.values()):
        return {"prompt": _BOXED, "verifier": "math"}
    return {"prompt": _CHOICE} if verifier == "choice" else {}
