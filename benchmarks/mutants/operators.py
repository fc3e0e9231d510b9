"""The mutation operators, and a seeded sample of what they make of one file.

An operator is given a node and the function around it, and yields source text to put in the node's place.
"""

import ast
import copy
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

ACCESSES = ("tl.load", "tl.store", "tl.atomic_add")
NEIGHBOURS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
OPPOSITES = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod}

text = ast.unparse


def callee(node):
    return text(node.func) if isinstance(node, ast.Call) else ""


def is_kernel(function):
    return any("triton.jit" in text(decorator) for decorator in function.decorator_list)


def edited(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return text(node)


def drop_mask(node, function):
    """A whole mask, one half of one, or the value that a masked load gives."""
    if callee(node) in ACCESSES and any(keyword.arg == "mask" for keyword in node.keywords):
        yield edited(node, keywords=[each for each in node.keywords if each.arg not in ("mask", "other")])
        if any(keyword.arg == "other" for keyword in node.keywords):
            one = ast.keyword("other", ast.Constant(1))
            yield edited(node, keywords=[one if each.arg == "other" else each for each in node.keywords])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (text(node.left), text(node.right))


def wrong_stride(node, function):
    """The next stride among the parameters, a stride of 1, another axis's, or no copy of a strided tensor."""
    strides = [each.arg for each in function.args.args if "stride" in each.arg]
    if isinstance(node, ast.Name) and node.id in strides:
        yield from (strides[(strides.index(node.id) + 1) % len(strides)], "1")
    if callee(node).endswith(".stride") and node.args and text(node.args[0]).lstrip("-").isdigit():
        axis = ast.literal_eval(node.args[0])
        yield edited(node, args=[ast.Constant(axis + 1 if axis in (0, -2, -3) else axis - 1)])
    if callee(node).endswith(".contiguous"):
        yield text(node.func.value)
    if node in function.decorator_list and text(node) in ("ensure_contiguous", "input_guard"):
        yield "lambda function: function"


def off_by_one(node, function):
    if isinstance(node, ast.Compare) and (neighbour := NEIGHBOURS.get(type(node.ops[0]))):
        yield edited(node, ops=[neighbour(), *node.ops[1:]])
        if is_kernel(function):
            yield f"{text(node)} - 1"
    if callee(node) in ("range", "tl.range") and len(node.args) > 1:
        start, stop, *step = map(text, node.args)
        yield from (f"{callee(node)}({', '.join([start, f'{stop} {sign} 1', *step])})" for sign in "+-")
    if callee(node).endswith(".cdiv"):
        yield "({}) // ({})".format(*map(text, node.args))
    if callee(node).endswith(".next_power_of_2"):
        yield f"{callee(node)}({text(node.args[0])} - 1)"


def narrower_type(node, function):
    """An accumulator, an upcast or a buffer in float16."""
    if isinstance(node, ast.Attribute) and text(node) in ("tl.float32", "torch.float32", "torch.float"):
        yield f"{text(node.value)}.float16"
    if callee(node) == "tl.sum":
        yield f"{text(node)}.to(tl.float16).to(tl.float32)"


def wrong_branch(node, function):
    """One side of a choice, whatever the condition."""
    if any(isinstance(each, ast.If | ast.IfExp) and each.test is node for each in ast.walk(function)):
        yield from ("True", "False")
    if callee(node) == "tl.where":
        yield from map(text, node.args[1:])
    if callee(node) in ("min", "max", "tl.minimum", "tl.maximum") and len(node.args) == 2:
        yield from map(text, node.args)


def wrong_arithmetic(node, function):
    if is_kernel(function) and isinstance(node, ast.BinOp) and (opposite := OPPOSITES.get(type(node.op))):
        yield edited(node, op=opposite())
    if is_kernel(function) and isinstance(node, ast.AugAssign):
        yield f"{text(node.target)} = {text(node.value)}"


OPERATORS = (drop_mask, wrong_stride, off_by_one, narrower_type, wrong_branch, wrong_arithmetic)


@dataclass
class Mutant:
    operator: str
    node: ast.AST
    variant: int  # among the operator's replacements for this node
    replacement: str

    @property
    def place(self):
        return f"{self.node.lineno}:{self.node.col_offset}-{self.node.end_col_offset}.{self.variant}"

    def applied(self, source):
        """Every other line keeps its text and its number."""
        node, lines = self.node, source.encode().splitlines(keepends=True)  # a node's columns count bytes
        before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
        after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
        breaks = "\n" * (node.end_lineno - node.lineno)
        new = f"({self.replacement}{breaks})" if isinstance(node, ast.expr) else self.replacement + breaks
        return before.decode() + new + after.decode()


def reached(node, unreached) -> Iterator[ast.AST]:
    """The nodes from here down, without input checks and the branches that are never taken."""
    children = ast.iter_child_nodes(node)
    if isinstance(node, ast.Assert | ast.arguments):
        return
    if isinstance(node, ast.If | ast.IfExp):
        body, orelse = (each if isinstance(each, list) else [each] for each in (node.body, node.orelse))
        if text(node.test) in unreached or isinstance(body[0], ast.Raise):
            children = orelse
        elif text(node.test).removeprefix("not ") in unreached:
            children = body
    yield node
    for child in children:
        yield from reached(child, unreached)


def mutants_of(source, unreached, operator) -> Iterator[Mutant]:
    for top in ast.parse(source).body:
        for function in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(function, ast.FunctionDef) and function.name not in unreached:
                for node in reached(function, unreached):
                    for variant, replacement in enumerate(operator(node, function)):
                        if replacement != text(node):
                            yield Mutant(operator.__name__, node, variant, replacement)


def sample(source, unreached, count, seed) -> list[Mutant]:
    """The operators take turns, so that none swamps the rest. A larger count only adds to a sample."""
    groups = [list(mutants_of(source, unreached, operator)) for operator in OPERATORS]
    for operator, group in zip(OPERATORS, groups):
        random.Random(f"{seed} {operator.__name__}").shuffle(group)
    return [mutant for turn in itertools.zip_longest(*groups) for mutant in turn if mutant][:count]
