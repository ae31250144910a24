"""`ridealong --help` reads as whole sentences, with the commands grouped by task."""

import re

import pytest

from ridealong.cli import app, invoke
from ridealong.help import TASKS


@pytest.mark.parametrize("columns", ["80", "100", None])
def test_each_line_is_a_whole_sentence_and_each_command_is_under_one_task(
    columns, monkeypatch, capsys
):
    monkeypatch.setenv("COLUMNS", columns or "")  # with none, the output is as in a pipe
    monkeypatch.setattr("ridealong.logs.set_up", lambda level: None)
    assert invoke(["--help"]) == 0

    heading, listed = None, {}
    for line in filter(None, capsys.readouterr().out.splitlines()[1:]):
        assert len(line) <= 80
        if not line.startswith(" "):
            heading = line.removesuffix(":")
            continue
        sentence = re.fullmatch(r"  (?:(\S+)  +)?[A-Z].*[^.]\.", line)
        assert sentence, line
        if heading in TASKS:
            listed[heading] = (*listed.get(heading, ()), sentence[1])
    assert listed == TASKS
    shown = [command.name for command in app.registered_commands if not command.hidden]
    assert sorted(sum(listed.values(), ())) == sorted(shown)
