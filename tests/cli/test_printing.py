import pytest

from mmtiny.cli.output import print_table


def test_table_aligns_columns_by_display_width(capsys):
    print_table([["", "boxes"], ["  car", 7], ["船舶", 1234567]])
    assert capsys.readouterr().out.splitlines() == ["         boxes", "  car        7", "船舶   1234567"]


@pytest.mark.parametrize("text", ["[bold]car[/bold]", "[/]", ":car:", "a\\[b]", "long name " * 200 + "end"])
def test_table_cell_is_not_styled_wrapped_or_truncated(text, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "dumb")
    print_table([[text, text]])
    assert capsys.readouterr().out == f"{text}  {text}\n"


def test_table_replaces_control_characters(capsys):
    print_table([["a\x1b[31m\nb", 1]])
    assert capsys.readouterr().out == "a?[31m?b  1\n"
