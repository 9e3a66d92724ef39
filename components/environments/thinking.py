"""Where a model's thinking ends."""

THINKING_TAGS = (("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"))


def after_thinking(text: str) -> str | None:
    """None if the thinking never ends."""
    for opening, closing in THINKING_TAGS:
        text = text.rpartition(closing)[2]
        if opening in text:
            return None
    return text


def open_thinking(text: str) -> tuple[str, str] | None:
    """The tags of a thought that the text begins and does not end."""
    return next((tags for tags in THINKING_TAGS if text.rfind(tags[0]) > text.rfind(tags[1])), None)
