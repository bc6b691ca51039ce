"""What `%%agent` and each command of `%agent` do. Every mistake is found before anything is sent or written."""

import getpass
import inspect
import re
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from IPython.core.error import StdinNotImplementedError

from nbfallback import flags
from nbfallback.agent import Agent
from nbfallback.chat import Chat, chat_names, conversation
from nbfallback.errors import JournalError, NbfallbackWarning, UsageError
from nbfallback.flags import Options, split_commas
from nbfallback.flags.line import split_line
from nbfallback.messages import Media
from nbfallback.notebook import arguments, data_flags
from nbfallback.notebook.cell_text import refuse_flags_at_the_end, split_cell
from nbfallback.notebook.cells import (
    NothingToFixError,
    corrected_cell,
    explainer,
    fix_request,
    note_asking_for_fix,
    offer_of_cell,
    recent_cells,
)
from nbfallback.notebook.displays import open_displays
from nbfallback.notebook.outcome import NoRun, OutputVariable
from nbfallback.notebook.settings import Settings
from nbfallback.notebook.widgets import Slot
from nbfallback.prompts import Template
from nbfallback.providers import registry
from nbfallback.render import Extras, dry_run
from nbfallback.render.view import turn_badge
from nbfallback.run import Run
from nbfallback.runner.recorder import RunRecorder
from nbfallback.runner.session import current_session
from nbfallback.text import did_you_mean, plural

COMMANDS = ("fix", "chat", "models", "alias", "login", "resume", "stop", "playground", "help")

_FORMAT_INSTRUCTIONS = {
    "json": "\n\nReply with JSON only.",
    "code": "\n\nReply with code only, in one fenced block, in Python unless told otherwise.",
}
_CLASHES = {
    "--chat": ("--after",),
    "--each": ("--after", "--chat", "--cells", "--keep", "--run", "--background", "--raw"),
    "--system": ("--system-var",),
}
_WENT_BACK = "The chat went back to this turn, and dropped {}. Each returns when its cell is run again."
_READS_ITS_OUTPUT = "{} would ask something new each time that the cell runs. Give -o another name."


def run_cell(settings: Settings, line: str, body: str) -> None:
    line, body = split_cell(arguments.CELL_PARSER, line, body)
    with OutputVariable(settings.namespace, line, body) as variable:
        refuse_flags_at_the_end(arguments.CELL_PARSER, body)
        options = arguments.parse(arguments.CELL_PARSER, split_line(line))
        if options.help:
            print(arguments.CELL_PARSER.format_help())
            return
        variable.bind(None if options.dry_run else options.out)
        options.format = options.format or settings.format
        _require_compatible(options)
        after = None if options.after is None else arguments.find_run(settings, options, options.after)
        if options.chat is not None:
            after = conversation(options.chat).last_answer()
        agent = arguments.build_agent(settings, options, inherits=after is not None, after=after)
        settings.latest_model = agent.model or settings.latest_model
        if not body:
            raise UsageError("The prompt is empty. Write it on the lines below %%agent.")
        if options.each is None:
            _ask_once(settings, agent, options, body, after, variable)
        else:
            _ask_each_row(settings, agent, options, body, variable)


def _require_compatible(options: Options) -> None:
    given = flags.names_given(options, arguments.CELL_PARSER.flags)
    for flag, others in _CLASHES.items():
        for other in others:
            if flag in given and other in given:
                raise UsageError(f"{flag} and {other} can't be used together. Leave one out.")
    batch_flags = flags.names_given(options, flags.BATCH)
    if batch_flags and options.each is None:
        raise UsageError(f"{batch_flags[0]} is for a batch. Add --each and a DataFrame's name.")
    for flag, name in {"--after": options.after, "--each": options.each}.items():
        if options.out and name == options.out:
            raise UsageError(_READS_ITS_OUTPUT.format(f"`{flag} {name} -o {name}`"))
    if options.format == "code" and (options.background or options.each):
        raise UsageError("-f code adds one cell as this one ends, so it can't go with --background or --each.")


def _format_instruction(options: Options) -> str:
    return "" if options.schema else _FORMAT_INSTRUCTIONS.get(options.format, "")


def _ask_once(
    settings: Settings, agent: Agent, options: Options, body: str, after: Run | None, variable: OutputVariable
) -> None:
    notes: list[str] = []
    media: list[Media] = []
    prompt, inputs = body, split_commas(options.attach)
    if not options.raw:
        template = Template(body)
        inputs += template.names
        if options.out in template.names:
            raise UsageError(_READS_ITS_OUTPUT.format(f"`{{{options.out}}}` with `-o {options.out}`"))
        prompt = template.render(settings.namespace, notes.append, media)
    if prompt.strip():  # a blank prompt stays blank, so that the agent refuses it
        prompt += _format_instruction(options) + data_flags.keep_instruction(options)
    attach = [*media, *arguments.find_attachments(settings.namespace, options.attach or [])]
    if options.cells is not None:
        attach += recent_cells(options.cells)
    notes = list(dict.fromkeys(notes))
    if options.dry_run:
        _show_request(agent, prompt, notes, after, attach)
        return
    ask = partial(agent.stream, prompt, run_id=options.run, sample=options.sample, attach=attach)
    badges = []
    if options.chat is None:
        stream = ask(after=after)
    else:
        if lost := conversation(options.chat).lost_turns:
            notes.append(_WENT_BACK.format(plural(lost, "later turn")))
        stream = ask(chat=options.chat)
        badges.append(turn_badge(options.chat, after.turn + 1 if after else 1))
    notes += data_flags.unsent_frames(settings.namespace, body, [*inputs, *(options.keep or ())], stream)
    extras = Extras(options.format, tuple(notes), variable=options.out, badges=badges)
    with data_flags.keeping(settings.namespace, options, stream, inputs):
        open_displays().show(agent, stream, variable, extras, bool(options.background))


def _ask_each_row(settings: Settings, agent: Agent, options: Options, body: str, variable: OutputVariable) -> None:
    from nbfallback.batch.rows import Rows
    from nbfallback.notebook.progress import estimate_rows, show_batch

    namespace = settings.namespace
    frame = arguments.look_up(namespace, options.each, "DataFrame", arguments.holds_rows)
    attach = split_commas(options.attach)
    template = body + _format_instruction(options)
    request: dict[str, Any] = {"attach": attach, "sample": options.sample, "variables": namespace}
    if options.dry_run:
        rows = Rows(frame, template, namespace, attach)
        if len(rows) == 0:
            raise UsageError(f"{options.each} has no row to show the prompt of.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NbfallbackWarning)  # they are the notes of `rows`, which the card shows
            estimate = agent.estimate(frame, template, redo=options.redo, **request)
        notes = [*rows.notes, f"This is the first of {plural(len(rows), 'row')}.", estimate.attrs["assumption"]]
        prompt, attachments = rows.prompt_and_attachments(0)
        _show_request(agent, prompt, notes, attach=attachments, estimate=estimate_rows(estimate))
        return
    show_batch(partial(agent.map, frame, template, **request, **flags.values_given(options, flags.BATCH)), variable.set)


def _show_request(
    agent: Agent,
    prompt: str,
    notes: list[str],
    after: Run | None = None,
    attach: Any = (),
    estimate: Sequence[Sequence[str]] = (),
) -> None:
    models: list[str] = []
    if agent.model:
        models += agent.model.labels
    elif after and after.model:
        models.append(after.model)
    Slot(dry_run(agent.preview(prompt, after=after, attach=attach), models, notes, estimate))


def run_command(settings: Settings, line: str) -> Any:
    with OutputVariable(settings.namespace, line) as variable:
        command, *words = split_line(line) or ["help"]
        match command:
            case "fix":
                _fix(settings, words, variable)
            case "chat":
                _chat(words)
            case "models" | "list":  # Jupyter AI's users know it as `%ai list`
                return _models(words)
            case "alias":
                _alias(settings, words)
            case "login":
                _login(words)
            case "resume":
                _resume(settings, words, variable)
            case "stop":
                _stop(settings.namespace, words)
            case "playground":
                from nbfallback.notebook.playground import show

                show(settings.shell, words)
            case "help" | "--help" | "-h":
                _help(settings)
            case _:
                hint = did_you_mean(command, COMMANDS)
                advice = hint or " To ask a model, write %%agent, with the prompt on the lines below."
                raise UsageError(f"%agent has no command {command!r}.{advice} Commands: {', '.join(COMMANDS)}.")
    return None


def _help(settings: Settings) -> None:
    docstring = inspect.getdoc(settings.shell.find_line_magic("agent")) or ""
    _, _, commands = docstring.partition("\n\n")
    print(f"{arguments.CELL_PARSER.format_help()}\n{commands}\n\n`%%agent?` has examples.")


def _fix(settings: Settings, words: list[str], variable: OutputVariable) -> None:
    note_asking_for_fix()
    options = arguments.parse(arguments.FIX_PARSER, words)
    if options.help:
        print(arguments.FIX_PARSER.format_help())
        return
    variable.bind(None if options.dry_run else options.out)
    try:
        prompt, attach = fix_request(options.cells)
    except NothingToFixError as nothing:  # It is no failure, or it would stop Run All once the error is mended.
        variable.set(NoRun.because_of(nothing))
        print(nothing)
        return
    if settings.latest_model and not (options.model or settings.model or registry.default_model()):
        options.model = [settings.latest_model]
    agent = explainer(arguments.build_agent(settings, options, inherits=False))
    if options.dry_run:
        _show_request(agent, prompt, [], attach=attach)
        return
    stream = agent.stream(prompt, sample=options.sample, attach=attach)
    open_displays().show(agent, stream, variable, Extras(variable=options.out), background=False)
    if stream.run and (code := corrected_cell(stream.run)):
        # A replay adds no cell by itself, or each Run All would add it once more.
        if not stream.run.replayed:
            settings.shell.set_next_input(code, replace=False)
        Slot(offer_of_cell(code, is_added=not stream.run.replayed))


def _chat(words: list[str]) -> None:
    match words:
        case []:
            chats = [repr(Chat(name)) for name in chat_names()]
            print("\n\n".join(chats) or "No chat has a turn in this kernel. `%%agent --chat NAME` starts one.")
        case [name, "--clear"] | ["--clear", name]:
            Chat(name).clear()
            print(f"The chat {name!r} is empty.")
        case [name] if not name.startswith("-"):
            is_known = name in chat_names()
            print(Chat(name) if is_known else f"The chat {name!r} is empty.{did_you_mean(name, chat_names())}")
        case _:
            raise UsageError("Name one chat, as in `%agent chat eda` or `%agent chat eda --clear`.")


def _models(words: list[str]) -> Any:
    from pandas import DataFrame

    wanted = [registry.known_provider(word) for word in words]
    rows = {}
    for provider in registry.list_providers():
        if provider.name in wanted or not wanted:
            if_optional = "cloud sign-in" if provider.may_sign_in else "not needed"
            without_key = "✕ missing" if provider.needs_key else if_optional
            key = "✓ set" if provider.has_key else without_key
            rows[provider.name] = {"key": key, "key_variable": " or ".join(provider.key_names)}
    return DataFrame.from_dict(rows, orient="index").rename_axis("provider")


def _alias(settings: Settings, words: list[str]) -> None:
    aliases = dict(settings.aliases)
    shown = aliases
    match words:
        case [name, "--remove"]:
            del aliases[_known_alias(aliases, name)]
        case ["--remove", *names]:
            del aliases[_known_alias(aliases, " ".join(names))]
        case [name]:
            shown = {name: aliases[_known_alias(aliases, name)]}
        case [name, *targets]:
            if not re.fullmatch(r"\w[\w.-]*", name) or registry.is_provider(name):
                raise UsageError(
                    f"{name!r} can't be an alias. Use letters, digits, '-' and '.', and no provider's name."
                )
            specs = split_commas(aliases.get(target, target) for target in split_commas(targets))
            aliases[name] = ",".join(model.spec for model in registry.resolve_candidates(specs))
            shown = {name: aliases[name]}
    settings.aliases = aliases
    lines = [f"{name} = {specs}" for name, specs in shown.items()]
    print("\n".join(lines) or "No aliases. %agent alias NAME MODEL makes one.")


def _known_alias(aliases: dict[str, str], name: str) -> str:
    if name not in aliases:
        raise UsageError(f"There is no alias {name!r}.{did_you_mean(name, aliases)} Make one: %agent alias NAME MODEL")
    return name


def _login(words: list[str]) -> None:
    if len(words) != 1 or not registry.is_provider(words[0]):
        # The message leaves the words out, because one of them may be the key.
        hint = did_you_mean(words[0], registry.PROVIDERS) if len(words) == 1 else ""
        raise UsageError(f"Give only a provider, as in `%agent login openai`. The key is asked for, unseen.{hint}")
    provider = registry.provider_info(words[0])
    if not provider.key_names:
        raise UsageError(f"{provider.name} takes no key.")
    try:
        key = getpass.getpass(f"Key for {provider.name}: ")
    except (StdinNotImplementedError, EOFError):
        if not provider.has_key:
            raise UsageError(f"No one is here to type a key. Set {provider.key_names[0]} in the environment.") from None
        print(f"No one is here to type a key, so {provider.name} keeps the one that it has.")
        return
    registry.hold_key(provider.name, key)
    print(f"The key for {provider.name} is in this kernel's memory, and nowhere else, until it restarts.")


def _resume(settings: Settings, words: list[str], variable: OutputVariable) -> None:
    if "-h" in words or "--help" in words:
        print(arguments.RESUME_PARSER.format_help())
        return
    if not words or words[0].startswith("-"):
        raise UsageError("Name the run first, by its variable or its id: %agent resume answer")
    name, *flag_words = words
    options = arguments.parse(arguments.RESUME_PARSER, flag_words)
    decisions = flags.names_given(options, flags.DECISIONS)
    if len(decisions) > 1:
        raise UsageError(f"{decisions[0]} and {decisions[1]} can't be used together. Leave one out.")
    run = _run_to_resume(settings, options, name)
    if options.out is None and settings.namespace.get(name) is run:
        options.out = name
    variable.bind(options.out)
    agent = arguments.build_agent(settings, options, inherits=True)
    if decisions:
        _decide(run, decisions[0], options)
    if options.repin is not None:
        run.repin(options.repin, resume=False)
    try:
        stream = agent.stream_resume(run)
    except UsageError as error:
        if decisions:
            raise UsageError(f"Your answer is recorded. {error}") from None
        raise
    extras = Extras(options.format or settings.format, variable=options.out)
    with data_flags.keeping(settings.namespace, options, stream):
        open_displays().show(agent, stream, variable, extras, bool(options.background))


def _decide(run: Run, flag: str, options: Options) -> None:
    if options.result is not None:
        run.resolve(options.result, call=options.call, resume=False)
    elif options.approve_all:
        run.approve_all(resume=False)
    else:
        decide = getattr(run, flag.removeprefix("--"))
        decide(call=options.call, resume=False)


def _run_to_resume(settings: Settings, options: Options, name: str) -> Run:
    """A card's advice gives only a run's id, although its cell or its agent may have had a journal of its own."""
    try:
        return arguments.find_run(settings, options, name)
    except (UsageError, JournalError):
        session = current_session()
        store = session.store_that_had(name) if options.journal is None else None
        if store is None:
            raise
        recorder = RunRecorder.load(store, name)
        return Run(recorder, session.recall(store, recorder.state.header))


def _stop(namespace: dict[str, Any], words: list[str]) -> None:
    ids = [getattr(namespace.get(word), "id", word) for word in words]
    stopped = open_displays().stop_in_background(ids)
    print(f"Stopped {stopped} in the background." if stopped else "No such run is in the background.")
