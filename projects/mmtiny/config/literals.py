"""Parses command-line config values that contain dicts, without evaluating code."""

import ast
from typing import Any

from mmtiny.errors import UserError


class _DictCallRewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or node.func.id != "dict" or node.args:
            return node
        keys: list[ast.expr | None] = [ast.Constant(keyword.arg) for keyword in node.keywords]
        return ast.Dict(keys, [self.visit(keyword.value) for keyword in node.keywords])

    def visit_Name(self, node: ast.Name) -> ast.AST:
        """The shell removes the quotes of `type='Name'`."""
        return ast.Constant(node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return ast.Constant(ast.unparse(node))


def parse_config_literal(key: str, text: str) -> Any:
    """A Python literal in which `dict(name=value)` and unquoted names are allowed."""
    try:
        return ast.literal_eval(_DictCallRewriter().visit(ast.parse(text.strip(), mode="eval")))
    except SyntaxError, ValueError, TypeError, RecursionError:
        raise UserError(f"{key} is {text!r}. Use a literal such as [dict(type='EmptyCacheHook')].") from None
