"""The notes of a report: what it left out, kept apart or assumed, sorted by topic."""

import enum


class Topic(enum.StrEnum):
    """What a note is about. Topics are shown in this order."""

    DIVERGED = "Diverged"
    FAILED = "Failed"
    LEFT_OUT = "Left out"
    KEPT_APART = "Kept apart"
    NOT_SCORED = "Not scored"
    UNFINISHED = "Unfinished"
    MISSING = "Missing"
    SCORES = "About the scores"
    INPUTS = "About the inputs"


class Notes:
    """Collects notes while a report is made, and keeps each one once."""

    def __init__(self) -> None:
        self._texts: dict[Topic, dict[str, None]] = {topic: {} for topic in Topic}

    def add(self, topic: Topic, text: str) -> None:
        self._texts[topic][text] = None

    def by_topic(self) -> dict[Topic, list[str]]:
        return {topic: list(texts) for topic, texts in self._texts.items() if texts}

    def sentences(self) -> list[str]:
        """Every note with its topic before it, such as "Failed: runs/a: MemoryError"."""
        return [f"{topic}: {text}" for topic, texts in self._texts.items() for text in texts]
