"""The job that the playground's agent does: four steps and three tools, slow enough to interfere with."""

from typing import Any

CANDIDATES = ("primary", "backup", "reserve")
HEALTH = {
    "fine": "fine",
    "429": "429 rate limit",
    "503": "503 unavailable",
    "401": "401 bad key",
    "stall": "stall",
    "overloaded": "error inside a 200",
    "midstream": "cut mid-answer",
}
"""The simulator's name for each, and the board's."""
DEADLINE = 4.0
"""Seconds that a worker waits for a candidate's first output."""
PROMPT = "The teapot in order 1042 arrived broken. Please put it right."
TOOL_STEPS: list[tuple[str, str, dict[str, Any]]] = [
    (
        "I am sorry to hear that. Let me look up the order first, to see exactly what was in the parcel, "
        "when it was delivered, and where a replacement would have to go.",
        "look_up_order",
        {"order": 1042},
    ),
    (
        "It was the blue teapot, delivered on Monday, so it is well within the guarantee. Before I promise "
        "anything, I will check whether the warehouse still has that same one on the shelf.",
        "check_stock",
        {"item": "blue teapot"},
    ),
    (
        "Good news: there are three left. I will send one to the same address today, free of charge, and "
        "ask the warehouse to pack it with rather more care than the last.",
        "send_replacement",
        {"order": 1042},
    ),
]
ANSWER = (
    "A new blue teapot is on its way as parcel 7731, and should reach you by Thursday. There is no need to "
    "return the broken one. I am sorry for the trouble, and I hope the next pot of tea makes up for it."
)


def spec_of(candidate: str) -> str:
    return f"sim/{candidate}"


def look_up_order(order: int) -> str:
    """What an order held, and when it arrived."""
    return f"Order {order}: one blue teapot, delivered on Monday"


def check_stock(item: str) -> str:
    """How many of an item are left."""
    return f"{item}: 3 in stock"


def send_replacement(order: int) -> str:
    """Send an order again, free of charge."""
    return f"Parcel 7731 replaces order {order}"
