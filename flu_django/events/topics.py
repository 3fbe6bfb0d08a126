"""Which routing keys a binding's pattern takes."""


def topic_matches(pattern: list[str], words: list[str]) -> bool:
    """As an AMQP topic exchange matches."""
    reached = {0}
    for part in pattern:
        if part == "#":
            reached = set(range(min(reached, default=len(words) + 1), len(words) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(words) and part in ("*", words[at])}
    return len(words) in reached
