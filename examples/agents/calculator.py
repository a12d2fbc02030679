"""A tool. The rows need a `prompt` and an `answer`, as GSM8K's have.

python -m algos.grpo --model MODEL --dataset sums.jsonl --reward_funcs accuracy \
    --tools examples/agents/calculator.py:calculator --max_tool_calling_iterations 3

The model sees the function's signature and docstring. What it returns or raises goes back to the model.
"""

import ast
import math
import operator
from fractions import Fraction

MAX_CHARACTERS = 200
# There is no power, as 9 ** 9 ** 9 would keep a core busy long after the episode's timeout.
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and parentheses, such as 12 * (3 + 4).
    """
    expression = str(expression).strip()  # a model may pass a bare number
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"The expression is longer than {MAX_CHARACTERS} characters.")
    try:
        value = evaluate(ast.parse(expression, mode="eval").body)
    except SyntaxError:
        raise ValueError("The expression cannot be read.") from None
    except ZeroDivisionError:
        raise ValueError("The expression divides by zero.") from None
    return str(value) if value.denominator == 1 else f"{float(value):.12g}"


def evaluate(node: ast.expr) -> Fraction:
    """Tools are not sandboxed, so the model's text never goes to `eval`. Only arithmetic is carried out."""
    match node:
        case ast.Constant(value) if type(value) in (int, float) and math.isfinite(value):
            return Fraction(str(value))  # exact, so that 0.1 + 0.2 is 0.3
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise ValueError(f"Use only numbers, + - * / and parentheses, and not {ast.unparse(node)}.")
