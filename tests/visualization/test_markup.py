from mmtiny.visualization.markup import escape_markdown, format_latex_table


def test_escape_markdown_escapes_only_active_markup():
    actual = escape_markdown("yolov8_n [0.1, 0.2] _a_ [x](http://y)\n|")
    assert actual == r"yolov8_n [0.1, 0.2] \_a\_ [x\](http\://y) \|"


def test_latex_table_escapes_commands_and_leading_bracket():
    actual = format_latex_table([["a", "b"], [r"[1]\input{x}", "5%"]], "")
    assert r"{[1]\textbackslash{}input\{x\}} & 5\% \\" in actual
