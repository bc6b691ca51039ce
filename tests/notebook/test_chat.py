"""`--chat`: a turn belongs to its cell, in a kernel with cell ids, under nbclient and in a terminal."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.support import mail
from tests.support.mail import Office

SETUP = (
    mail.SETUP
    + """
from nbfallback import Agent, Chat
from nbfallback.simulator import fail, simulate

def reply(request):
    with open("requests", "a") as file:
        file.write(".")
    if len(request.messages) > 9:
        return fail("overflow")
    return "|".join(message.text for message in request.messages if message.role == "user")

echo = simulate(reply)
"""
)


def requests():
    return len(Path("requests").read_text())


def turn(prompt, flags=""):
    return f"%%agent {flags} --chat eda -o run\n{prompt}"


def ask(kernel, cell_id, prompt, flags="", **options):
    cell = kernel.run(turn(prompt, flags), cell_id=cell_id, **options)
    return kernel.value("run.text"), cell.text


def test_a_turn_belongs_to_its_cell_and_run_all_is_free(kernel):
    def run_all():
        kernel.run(SETUP, cell_id="setup")
        return [ask(kernel, "a", "One", "echo"), ask(kernel, "b", "More"), ask(kernel, "c", "More")]

    assert [text for text, _ in run_all()] == ["One", "One|More", "One|More|More"]
    text, card = ask(kernel, "b", "Other")
    assert (text, "turn 2 of eda" in card, "dropped 1 later turn" in card) == ("One|Other", True, True)
    assert ask(kernel, "d", "Last")[0] == "One|Other|Last"
    paid = requests()
    for restart in (False, True):
        if restart:
            kernel.restart()
        text, card = run_all()[-1]
        assert (text, "turn 3 of eda · replayed" in card, requests()) == ("One|More|More", True, paid)

    for cell_id in "bc":  # Run All reports a deletion with every cell, even if it was undone.
        kernel.run(turn("More"), cell_id=cell_id, deleted=["b"])
    assert kernel.value("run.turn") == 3
    assert ask(kernel, "e", "After a deletion", deleted=["c"])[0] == "One|More|After a deletion"
    kernel.run("print('no longer a turn')", cell_id="e")
    assert "One" in kernel.run(turn("Dry", "--dry-run"), cell_id="f").text
    assert "2 turns\n1. One" in kernel.run("%agent chat").printed
    assert kernel.complete("%%agent --chat e") == kernel.complete("%agent chat e") == ["eda"]
    kernel.run("%agent chat eda --clear")
    assert ask(kernel, "g", "Afresh", "echo")[0] == "Afresh"

    loop = "for prompt in 'xy':\n    run = Agent().run(prompt, chat='eda')"
    for _ in range(2):
        kernel.run(loop, cell_id="python")
        assert kernel.value("run.text") == "Afresh|x|y"


def test_the_next_turn_writes_unasked_and_an_edited_one_asks(kernel):
    kernel.run(SETUP, cell_id="setup")
    ask(kernel, "a", "Email ann", "model --tools send")
    ask(kernel, "b", "Emial bob")
    ask(kernel, "c", "Emial bob")
    assert Office().sent == ["ann", "bob", "bob"]
    assert kernel.run(turn("Email bob"), cell_id="b", fails=True).error["ename"] == "RunPausedError"
    assert "Turn 2 of the chat 'eda' is paused" in kernel.run(turn("Email cy"), cell_id="d", fails=True).traceback
    kernel.click("Reuse result")
    assert "turn 3 of eda" in ask(kernel, "d", "Email cy")[1]
    assert kernel.run(turn("Emial bob"), cell_id="c", fails=True).error["ename"] == "RunPausedError"
    assert Office().sent == ["ann", "bob", "bob", "cy"]


def test_a_turn_needs_the_answer_before_it(kernel):
    kernel.run(SETUP + "from nbfallback import tool\nimport threading\ngo = threading.Event()", cell_id="setup")
    ask(kernel, "a", "One", "echo")
    kernel.run(turn("Two", "sim/401"), cell_id="b", fails=True)
    assert "Run its cell again, or delete" in kernel.run(turn("Three"), cell_id="c", fails=True).traceback

    kernel.run("@tool(effect='read')\ndef wait():\n    return go.wait()")
    for _ in range(2):  # The second time, the cell attaches to its run.
        kernel.run(turn("Two", "sim/ok --tools wait --background"), cell_id="b")
    assert "still running" in kernel.run(turn("Three"), cell_id="c", fails=True).traceback
    kernel.run("go.set()")
    kernel.until(lambda: kernel.value("Chat('eda').turns[-1].status") == "done")
    assert ask(kernel, "c", "Three", "echo")[0] == "One|Two|Three"


def test_nbclient_rebuilds_a_long_chat_that_was_held_with_cell_ids(kernel):
    sources = ["%load_ext nbfallback" + SETUP, turn("One", "echo"), *[turn("Go on")] * 7]
    cards = [kernel.run(source, cell_id=str(number)).text for number, source in enumerate(sources)]
    assert "turn 8 of eda" in cards[-1]
    assert "was not sent turns 1 to" in cards[-1]
    paid = requests()
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook).execute()
    card = "".join(output["data"]["text/plain"] for output in notebook.cells[-1].outputs)
    assert ("turn 8 of eda · replayed" in card, "was not sent turns 1 to" in card, requests()) == (True, True, paid)


def test_with_no_ids_a_cell_is_known_by_its_text(shell):
    shell.run(SETUP)
    for source in (turn("One", "echo"), turn("Two"), turn("Three"), turn("Two")):
        shell.run(source)
    assert shell["run"].text == "One|Two"
    shell.run("%%agent echo --chat other -o run\nApart")
    assert shell["run"].text == "Apart"
    assert "--chat and --after" in str(shell.fail(turn("Hi", "--after run")))
    assert "--each and --chat" in str(shell.fail(turn("Hi", "--each rows")))
    assert "Name one chat" in str(shell.fail("%agent chat --clear"))
    assert "Did you mean 'eda'" in shell.run("%agent chat eda1")
