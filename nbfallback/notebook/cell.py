"""One `%%agent` cell. Every mistake is found before anything is sent or written."""

import re
from typing import Any

from nbfallback.agent import Agent
from nbfallback.errors import UsageError
from nbfallback.notebook.assembly import assemble, journal_for
from nbfallback.notebook.magics import AgentMagics
from nbfallback.notebook.names import Namespace, find_attachments, find_run, look_up
from nbfallback.notebook.options import Options, cell_parser, parse, split
from nbfallback.notebook.outlet import Outlet
from nbfallback.notebook.showing import Showing
from nbfallback.notebook.widgets import Slot
from nbfallback.prompts import Template
from nbfallback.render import Extras
from nbfallback.render.style import count
from nbfallback.run import Run

_REQUESTS = {
    "json": "\n\nReply with JSON only.",
    "code": "\n\nReply with code only, in one fenced block, in Python unless told otherwise.",
}
_CLASHES = {
    "each": ("after", "run", "attach", "background", "raw"),
    "system": ("system_var",),
}
_FEEDS_ITSELF = "{} would ask something new each time that the cell runs. Give -o another name."
_FENCED_CODE = re.compile(r"^(`{3,})[^`\n]*\n(.*?)(?:^\1`*[ \t]*$|\Z)", re.MULTILINE | re.DOTALL)


def run_cell(magics: AgentMagics, line: str, body: str, outlet: Outlet) -> None:
    namespace, options = magics.namespace, parse(cell_parser(), split(line))
    if options.help:
        return print(cell_parser().format_help())
    outlet.name = None if options.dry_run else options.out
    format = options.format or magics.format
    _require_sense(options, format)
    after = (
        None if options.after is None else find_run(namespace, options.after, journal_for(magics, namespace, options))
    )
    agent = assemble(magics, namespace, options, inherits=after is not None)
    if not body:
        raise UsageError("The prompt is empty. Write it on the lines below %%agent.")
    request = "" if options.schema else _REQUESTS.get(format, "")
    if options.each is not None:
        return _run_rows(agent, namespace, options, body, request, outlet)
    notes = magics.notes_on(agent.journal) if options.journal is None and after is None else []
    prompt = body
    if not options.raw:
        template = Template(body)
        if options.out in template.names:
            raise UsageError(_FEEDS_ITSELF.format(f"`{{{options.out}}}` with `-o {options.out}`"))
        prompt = template.render(namespace, notes.append)
    prompt += request if prompt.strip() else ""
    attach = find_attachments(namespace, options.attach or [])
    extras = Extras(format, tuple(dict.fromkeys(notes)), variable=options.out)
    if options.dry_run:
        return _show_request(agent, prompt, extras, after, attach)
    stream = agent.stream(prompt, run_id=options.run, sample=options.sample, after=after, attach=attach)
    run = Showing(agent, outlet, extras, options.background).show(stream)
    # Not on a replay, or each Run All would add the cell once more.
    if format == "code" and run and not run.replayed:
        blocks = [block[2].rstrip() for block in _FENCED_CODE.finditer(run.text)]
        magics.shell.set_next_input("\n\n".join(blocks) or run.text.strip(), replace=False)


def _require_sense(options: Options, format: str) -> None:
    for flag, others in _CLASHES.items():
        for other in others:
            if getattr(options, flag) is not None and getattr(options, other):
                raise UsageError(f"--{flag} and --{other.replace('_', '-')} can't be used together. Leave one out.")
    for flag in ("jobs", "on_repeat"):
        if getattr(options, flag) is not None and options.each is None:
            raise UsageError(f"--{flag.replace('_', '-')} is for a batch. Add --each and a DataFrame's name.")
    for flag in ("after", "each"):
        if options.out and getattr(options, flag) == options.out:
            raise UsageError(_FEEDS_ITSELF.format(f"`--{flag} {options.out} -o {options.out}`"))
    if format == "code" and (options.background or options.each):
        raise UsageError("-f code adds one cell as this one ends, so it can't go with --background or --each.")


def _run_rows(agent: Agent, namespace: Namespace, options: Options, body: str, request: str, outlet: Outlet) -> None:
    from pandas import DataFrame, Series

    frame = look_up(namespace, options.each, "DataFrame", lambda value: isinstance(value, DataFrame | Series))
    if options.dry_run:
        from nbfallback.batch.rows import Rows

        rows = Rows(frame, body + request, namespace)
        if not len(frame):
            raise UsageError(f"{options.each} has no row to show the prompt of.")
        notes = [*rows.notes, f"This is the first of {count(len(frame), 'row')}."]
        return _show_request(agent, rows.prompt(0), Extras(notes=notes))
    from nbfallback.notebook.progress import run_batch

    run_batch(
        agent,
        frame,
        body + request,
        jobs=8 if options.jobs is None else options.jobs,
        on_repeat=options.on_repeat or "ask",
        sample=options.sample,
        variables=namespace,
        assign=outlet.set,
    )


def _show_request(agent: Agent, prompt: str, extras: Extras, after: Run | None = None, attach: Any = ()) -> None:
    from nbfallback.render.request import mimebundle

    models = agent.model.labels if agent.model else [after.model] if after and after.model else []
    Slot(mimebundle(agent.preview(prompt, after=after, attach=attach), models, extras.notes))
