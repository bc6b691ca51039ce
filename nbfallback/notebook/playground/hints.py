"""What to try next: always something that the board allows now, on the way to a lesson not yet seen."""

from nbfallback.notebook.playground.scenario import CANDIDATES, HEALTH
from nbfallback.notebook.playground.story import LESSONS, PRIMARY, Story

_FAULT_FOR = {"auth": "401", "cut": "midstream"}
_FALLS_BACK = ("429", "503", "stall", "overloaded")


def next_hint(story: Story) -> str:
    missing = [lesson for lesson in LESSONS if lesson not in story.seen]
    if story.is_busy:
        return _while_running(story, missing)
    ending = story.last_owner.state if story.last_owner else None
    if ending == "killed":
        if story.broken and story.pin:
            return "Press Heal, then Resume. Which model will the new worker ask?"
        return "Press Resume. How much of the work will the new worker repeat?"
    if ending == "failed":
        return f"Press {'Heal, then ' * bool(story.broken)}Resume. A failure is never kept as the answer."
    if not missing:
        return "You have seen it all. Now break the pinned model between steps, or raise a latency past the deadline."
    fault = _FAULT_FOR.get(missing[0])
    if story.health[CANDIDATES[0]] in ((fault,) if fault else _FALLS_BACK):
        return "Press Run. Which model will answer, if any?"
    return f"Set {PRIMARY} to “{HEALTH[fault or '429']}”, then press Run."


def _while_running(story: Story, missing: list[str]) -> str:
    if story.owner is None or story.pin is None:
        return "Watch the timeline. The first model to give a whole answer is pinned."
    if "refused" in missing:
        return "Press Start a second worker. Can two work on one run?"
    if "replaced" in missing:
        return f"Press Crash to kill {story.owner.name} in the middle of its work."
    if "pin" in missing and story.pin != PRIMARY and story.broken:
        return f"Press Heal. Will the next step go back to {PRIMARY}?"
    if story.owner.state == "held":
        return f"Press Resume to let {story.owner.name} go on."
    return "Let it finish, and watch which model's request count goes up."
