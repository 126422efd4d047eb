import pytest

from mmtiny.errors import UserError
from mmtiny.utils.diagnostics import DiagnosticCode, Diagnostics


def test_code_has_one_line_per_parameter_set():
    diagnostics = Diagnostics()
    for split, name in (("val", "car"), ("test", "car"), ("val", "{van}")):
        diagnostics.add(DiagnosticCode.CLASS_MISSING_FROM_SPLIT, name, split=split)
    diagnostics.add(DiagnosticCode.CLIPPED_BOX, "a.png", count=0)
    assert diagnostics.format_lines() == [
        "warning: classes with no box in val: 2 (car, {van})",
        "warning: classes with no box in test: 1 (car)",
    ]
    assert diagnostics.get_count(DiagnosticCode.CLASS_MISSING_FROM_SPLIT) == 3
    assert diagnostics.copy_without_examples().format_lines()[0] == "warning: classes with no box in val: 2"
    diagnostics.remove_code(DiagnosticCode.CLASS_MISSING_FROM_SPLIT)
    assert not diagnostics


def test_only_error_codes_raise():
    diagnostics = Diagnostics()
    diagnostics.add(DiagnosticCode.CLIPPED_BOX)
    diagnostics.raise_errors()
    for index in range(6):
        diagnostics.add(DiagnosticCode.INVALID_IMAGE, f"{index}.png")
    with pytest.raises(UserError, match=r"^images that cannot be used: 6 \(0\.png, .*4\.png, \.\.\.\)$"):
        diagnostics.raise_errors()
