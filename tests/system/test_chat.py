"""`--chat`, `--cells` and `%agent fix` in JupyterLab, in a real browser."""

from playwright.sync_api import expect

from tests.support.lab import lab, lab_server  # noqa: F401


def sources(page):
    return page.evaluate("[...panel.model.cells].map(cell => cell.sharedModel.getSource())")


def test_a_chat_follows_edits_deletions_and_a_restart(lab):  # noqa: F811
    turns = ["%%agent sim/ok --chat eda --cells 1\nOne", "%%agent --chat eda\nTwo", "%%agent --chat eda\nThree"]
    lab.open("%load_ext nbfallback\nprint(object())", *turns)
    for index in range(4):
        lab.run(index)
    expect(lab.output(1)).to_contain_text("Sent 1 cell of the notebook")
    expect(lab.output(3)).to_contain_text("Turn 3 of eda")
    lab.restart()
    for index in range(4):
        lab.run(index)
    expect(lab.output(3)).to_contain_text("Replayed")
    lab.type(2, "%%agent --chat eda\nTwo, edited")
    expect(lab.run(2)).to_contain_text("dropped 1 later turn")
    lab.command("notebook:delete-cell")
    lab.until(lambda: len(sources(lab.page)) == 3)
    expect(lab.run(2)).to_contain_text("Turn 2 of eda")


def test_a_fix_is_added_as_a_cell_and_not_run(lab):  # noqa: F811
    lab.open("%load_ext nbfallback", "total = 3\nprint(totl)", "%agent fix sim/ok")
    for index in range(3):
        lab.run(index)
    corrected = "total = 3\nprint(total)"
    lab.until(lambda: sources(lab.page)[3:] == [corrected])
    assert lab.save().cells[3].execution_count is None
    lab.button(lab.run(2), "Add the code as a cell").click()
    lab.until(lambda: sources(lab.page)[3:] == [corrected] * 2)
