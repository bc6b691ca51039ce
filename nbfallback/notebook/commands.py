"""`%agent models`, `alias`, `login`, `resume`, `stop`, `playground` and `help`."""

import getpass
import inspect
import re
from typing import Any

from IPython.core.error import StdinNotImplementedError

from nbfallback.errors import UsageError
from nbfallback.notebook.magics import AgentMagics
from nbfallback.notebook.options import cell_parser, listed, parse, resume_parser, split
from nbfallback.notebook.outlet import Outlet
from nbfallback.providers.registry import hold_key, is_provider, known_provider, list_providers
from nbfallback.text import did_you_mean

COMMANDS = ("models", "alias", "login", "resume", "stop", "playground", "help")


def run_command(magics: AgentMagics, line: str, outlet: Outlet) -> Any:
    command, *words = split(line) or ["help"]
    match command:
        case "models" | "list":  # `%ai list` is the habit
            return _models(words)
        case "alias":
            return _alias(magics, words)
        case "login":
            return _login(words)
        case "resume":
            return _resume(magics, words, outlet)
        case "stop":
            return _stop(magics, words)
        case "playground":
            from nbfallback.notebook.playground import show

            return show(words)
        case "help" | "--help" | "-h":
            commands = inspect.cleandoc(magics.agent_line.__doc__ or "").partition("\n\n")[2]
            return print(f"{cell_parser().format_help()}\n{commands}\n\n`%%agent?` has examples.")
    hint = did_you_mean(command, COMMANDS) or " To ask a model, write %%agent, with the prompt on the lines below."
    raise UsageError(f"%agent has no command {command!r}.{hint} Commands: {', '.join(COMMANDS)}.")


def _models(words: list[str]) -> Any:
    from pandas import DataFrame

    wanted = [known_provider(word) for word in words]
    rows = {
        info.name: {
            "key": "✓ set" if info.has_key else "✕ missing" if info.needs_key else "not needed",
            "key_variable": " or ".join(info.key_names),
        }
        for info in list_providers()
        if info.name in wanted or not wanted
    }
    return DataFrame.from_dict(rows, orient="index").rename_axis("provider")


def _alias(magics: AgentMagics, words: list[str]) -> None:
    from nbfallback.providers.candidates import resolve_candidates

    aliases = dict(magics.aliases)
    name, *targets = words or [""]
    if name == "--remove":
        name, targets = " ".join(targets), ["--remove"]
    if words and targets in ([], ["--remove"]) and name not in aliases:
        raise UsageError(f"There is no alias {name!r}.{did_you_mean(name, aliases)} Make one: %agent alias NAME MODEL")
    if targets == ["--remove"]:
        del aliases[name]
    elif targets:
        if not re.fullmatch(r"\w[\w.-]*", name) or is_provider(name):
            raise UsageError(f"{name!r} can't be an alias. Use letters, digits, '-' and '.', and no provider's name.")
        specs = ",".join(aliases.get(target, target) for target in listed(targets))
        aliases[name] = ",".join(model.spec for model in resolve_candidates(specs))
    magics.aliases = aliases
    shown = {name: aliases[name]} if name in aliases else aliases
    print(
        "\n".join(f"{name} = {specs}" for name, specs in shown.items())
        or "No aliases. %agent alias NAME MODEL makes one."
    )


def _login(words: list[str]) -> None:
    if len(words) != 1 or not is_provider(words[0]):
        # The words are not repeated: one of them may be the key.
        hint = did_you_mean(words[0], (info.name for info in list_providers())) if len(words) == 1 else ""
        raise UsageError(f"Give only a provider, as in `%agent login openai`. The key is asked for, unseen.{hint}")
    info = next(info for info in list_providers() if info.name == known_provider(words[0]))
    if not info.key_names:
        raise UsageError(f"{info.name} takes no key.")
    try:
        key = getpass.getpass(f"Key for {info.name}: ")
    except (StdinNotImplementedError, EOFError):
        if info.has_key:
            return print(f"No one is here to type a key, so {info.name} keeps the one that it has.")
        raise UsageError(f"No one is here to type a key. Set {info.key_names[0]} in the environment.") from None
    hold_key(info.name, key)
    print(f"The key for {info.name} is in this kernel's memory, and nowhere else, until it restarts.")


def _resume(magics: AgentMagics, words: list[str], outlet: Outlet) -> None:
    from nbfallback.notebook.assembly import assemble, journal_for
    from nbfallback.notebook.names import find_run
    from nbfallback.notebook.showing import Showing
    from nbfallback.render import Extras

    if {"-h", "--help"} & set(words):
        return print(resume_parser().format_help())
    if not words or words[0].startswith("-"):
        raise UsageError("Name the run first, by its variable or its id: %agent resume answer")
    name, options = words[0], parse(resume_parser(), words[1:])
    namespace = magics.namespace
    run = find_run(namespace, name, journal_for(magics, namespace, options))
    outlet.name = options.out or (name if namespace.get(name) is run else None)
    agent = assemble(magics, namespace, options, inherits=True)
    if options.result is not None:
        run.resolve(options.result, call=options.call, resume=False)
    elif options.decision:
        getattr(run, options.decision)(call=options.call, resume=False)
    extras = Extras(options.format or magics.format, variable=outlet.name)
    try:
        stream = agent.stream_resume(run)
    except UsageError as error:
        if options.decision or options.result is not None:
            raise UsageError(f"Your answer is recorded. {error}") from None
        raise
    Showing(agent, outlet, extras, options.background).show(stream)


def _stop(magics: AgentMagics, words: list[str]) -> None:
    from nbfallback.notebook.showing import in_background

    namespace = magics.namespace
    ids = [getattr(namespace[word], "id", word) if word in namespace else word for word in words]
    stopping = [showing for showing, stretch in in_background.copy().items() if not ids or stretch.feed.run_id in ids]
    for showing in stopping:
        showing.stop()
    print(f"Stopped {len(stopping)} in the background." if stopping else "No such run is in the background.")
