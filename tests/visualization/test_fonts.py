from mmtiny.visualization import fonts


def test_text_without_glyphs_falls_back_to_escape_sequences(monkeypatch, capsys):
    monkeypatch.setattr(fonts, "FONT_DIRECTORIES", ())
    assert fonts._select_font("автобус")[1] == "автобус"
    assert fonts._select_font("a車b") == (None, "a\\u8ecab")
    assert "no installed font" in capsys.readouterr().err
