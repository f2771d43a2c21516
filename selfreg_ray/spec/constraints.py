"""Comparisons between parameters, such as `lambda_td < lambda_sd`. Nothing is executed."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_NODES = (ast.Compare, ast.BinOp, ast.UnaryOp, ast.Name, ast.Load, ast.Constant, *_OPERATORS)
_FORM = "write a comparison of parameters and numbers with + - * / and < <= > >= == !="


class Constraint:
    def __init__(self, text: str) -> None:
        try:
            tree = ast.parse(text.strip(), mode="eval").body
        except SyntaxError:
            raise ValueError(_FORM) from None
        nodes = list(ast.walk(tree))
        if not isinstance(tree, ast.Compare) or not all(isinstance(n, _NODES) for n in nodes):
            raise ValueError(_FORM)
        self.text = text
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)}
        self._tree = tree

    def holds(self, values: dict[str, Any]) -> bool:
        try:
            return bool(_evaluate(self._tree, values))
        except (ArithmeticError, TypeError):
            return False


def _evaluate(node: ast.expr, values: dict[str, Any]) -> Any:
    match node:
        case ast.Name(id=name):
            return values[name]
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_evaluate(operand, values))
        case ast.BinOp(left=left, op=op, right=right):
            operands = [float(_evaluate(side, values)) for side in (left, right)]
            return _OPERATORS[type(op)](*operands)
        case ast.Compare(left=left, ops=ops, comparators=others):
            sides = [_evaluate(side, values) for side in (left, *others)]
            return all(_OPERATORS[type(op)](*sides[i : i + 2]) for i, op in enumerate(ops))
    return ast.literal_eval(node)
