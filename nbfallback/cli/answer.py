"""`nbfallback run`."""

import os
from argparse import Namespace

from nbfallback import events
from nbfallback.agent import Agent
from nbfallback.cli.terminal import note, write
from nbfallback.errors import UsageError, describe
from nbfallback.fallback.chain import with_model_fallback
from nbfallback.messages import LONGEST_PROMPT
from nbfallback.providers.candidates import resolve_candidates
from nbfallback.providers.model import Model
from nbfallback.run import Run
from nbfallback.runner.view import EARLY_ENDINGS

_SETTINGS = ("max_tokens", "temperature", "reasoning_effort")
_MODEL_FLAGS = (
    "provider",
    "fallback_model",
    "fallback_provider",
    "api_base",
    "api_key_name",
    "timeout",
    "hedge",
    *_SETTINGS,
)


def run(arguments: Namespace) -> None:
    agent = Agent(
        _model(arguments),
        system=arguments.system,
        journal=arguments.journal,
        retries=arguments.retries,
        max_cost=arguments.max_cost,
        replay_only=arguments.replay_only,
    )
    prompt = _standard_input() if arguments.prompt == "-" else arguments.prompt
    options = {"run_id": arguments.run, "sample": arguments.sample, "after": arguments.after}
    printer = _Printer()
    try:
        with agent.stream(prompt, attach=arguments.attach, **options) as stream:
            for event in stream:
                printer.show(event)
    finally:
        printer.end_line()
    note(_summary(stream.result()))


def _model(arguments: Namespace) -> Model | None:
    if arguments.after and not arguments.model:
        for name in _MODEL_FLAGS:
            if getattr(arguments, name) not in (None, []):
                raise UsageError(f"--{name.replace('_', '-')} changes a model, so name the model with --model too.")
        return None  # a follow-up inherits its parent's
    named = {name: getattr(arguments, name) for name in _SETTINGS}
    spec = arguments.model or os.environ.get("NBFALLBACK_MODEL")
    if not spec:
        raise UsageError("No model is named. Add --model openai/gpt-4o, or --model sim/ok to try it with no key.")
    candidates = resolve_candidates(
        spec,
        provider=arguments.provider,
        fallback_models=arguments.fallback_model,
        fallback_provider=arguments.fallback_provider,
        api_base=arguments.api_base,
        api_key_name=arguments.api_key_name,
        settings={name: value for name, value in named.items() if value is not None},
        first_output_timeout=120 if arguments.timeout is None else arguments.timeout,
    )
    return with_model_fallback(candidates, hedge_after=arguments.hedge)


def _standard_input() -> str:
    try:
        with open(0, encoding="utf-8-sig", closefd=False) as file:
            return file.read(LONGEST_PROMPT + 1).strip("\n")
    except UnicodeDecodeError:
        raise UsageError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from None


class _Printer:
    def __init__(self) -> None:
        self._mid_line = False

    def show(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                write(text)
                self._mid_line = not text.endswith("\n")
            case events.AttemptEnded(attempt):
                if attempt.first_output is not None:
                    self.end_line()
                why = f": {attempt.error:.200}" if attempt.error else ""
                outcome = describe(attempt.outcome, attempt.http_status)
                note(f"{attempt.model}: {outcome} after {attempt.seconds:.2f} s{why}")
            case events.RetryScheduled(seconds):
                note(f"trying again in {seconds:.1f} s")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            write("\n")


def _summary(run: Run) -> str:
    cost = "cost unknown" if run.cost is None else f"${run.cost:.4f}"
    spent = f"{run.usage.input_tokens} tokens in, {run.usage.output_tokens} out, {cost}"
    facts = [f"run {run.id}", f"{run.model}{' (simulated)' * run.simulated}"]
    facts.append("replayed from the journal, no request" if run.replayed else spent)
    if run.finish_reason in EARLY_ENDINGS:
        facts.append(EARLY_ENDINGS[run.finish_reason])
    return " | ".join(facts)
