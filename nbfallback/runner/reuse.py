"""Finding an answer that the same request got under another chain, so that changing the chain does not pay again.

An answer is reused if today's chain could have led to it just as well: its winner is now the first candidate, or the
chain only has more candidates at its end. With `pin="prefer"`, an unfinished run is continued on the same terms.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nbfallback.errors import ModelError
from nbfallback.runner.config import AgentConfig
from nbfallback.runner.identity import unnamed_id
from nbfallback.store.answers import StoredAnswer, answers_to_prompts, request_of
from nbfallback.store.records import RequestEntry
from nbfallback.store.store import Store


class Wanted(NamedTuple):
    """What sets a request apart, besides its agent."""

    prompt_key: str
    sample: int
    duplicate: int | str = 0
    parent_digest: str | None = None


def reusable_lines(store: Store, config: AgentConfig, wanted: Sequence[Wanted]) -> list[str | None]:
    """For each request, the line of runs with the oldest answer that it can reuse. The oldest stays the oldest."""
    if not (wanted and config.options.replay):
        return [None] * len(wanted)
    with store.driver.reading() as db:
        answers: dict[tuple[str, int], list[StoredAnswer]] = defaultdict(list)
        for answer in answers_to_prompts(db, {each.prompt_key for each in wanted}, config.chain.labels):
            answers[answer.prompt_key, answer.sample].append(answer)

        def line_for(request: Wanted) -> str | None:
            for answer in answers[request.prompt_key, request.sample]:
                if _can_reuse(answer, request_of(db, answer.run_id), request, config):
                    return answer.line
            return None

        return [line_for(request) for request in wanted]


def _can_reuse(answer: StoredAnswer, recorded: RequestEntry, wanted: Wanted, config: AgentConfig) -> bool:
    if answer.text is None:
        # A strict run that has stopped would stop again, whereas a new one can be answered by the new candidates.
        if config.options.pin == "strict" or answer.run_id != answer.line:
            return False
    elif answer.run_id != answer.line and not (answer.finish_reason == "stop" and answer.text.strip()):
        return False  # It may be a redo, which such an answer does not put in the place of its line's first run.
    # An id covers all that a model is sent, so this shows that nothing but the chain differs.
    config_then = config.digest_with(recorded.candidates)
    if answer.line != unnamed_id(config_then, recorded.prompt, wanted.sample, wanted.duplicate, wanted.parent_digest):
        return False
    [winner] = config.chain.only(answer.model).candidates
    if answer.finish_reason == "filtered" and winner.falls_back(ModelError("", kind="filtered", model=answer.model)):
        return False
    return leads_to(config, recorded, answer.model)


def leads_to(config: AgentConfig, recorded: RequestEntry, winner: str) -> bool:
    """Whether today's chain could have led to the winner that the recorded one did."""
    then, now = recorded.models, replace(recorded, **config.request_fields).models
    return now[: len(then)] == then or (now[0][0] == winner and now[0] in then)
