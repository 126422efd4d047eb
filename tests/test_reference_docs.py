import runpy

from helpers import REPOSITORY_ROOT
from mmtiny.cli.flags import list_arguments, list_command_parsers
from mmtiny.cli.main import build_parser


def test_generated_pages_are_current():
    generator = runpy.run_path(str(REPOSITORY_ROOT / "tools/generate_reference.py"))
    for path, expected in generator["generate_pages"]().items():
        assert path.read_text(encoding="utf-8") == expected, "Run: python tools/generate_reference.py"


def test_every_argument_has_help_text():
    for parser in list_command_parsers(build_parser()):
        assert [action.dest for action in list_arguments(parser) if not action.help] == [], parser.prog
