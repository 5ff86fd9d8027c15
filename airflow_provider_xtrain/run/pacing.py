"""How often a job and its watcher use the storage. Each request costs money, and most runs are long and uneventful."""


def pace(at_first: float, after_hours: float, age: float) -> float:
    """Seconds between requests. It grows from the tenth minute of `age` until the second hour."""
    share = min(max((age - 600) / 6600, 0.0), 1.0)
    return at_first + share * max(after_hours - at_first, 0.0)
