"""Apply the operations' own rewrites. Where nothing overflows, these change no bit but the sign of a zero."""

from collections.abc import Callable, Container, Iterable, Mapping

from fastgtd.ir import operations as ops
from fastgtd.ir.bounds import SMALLEST, Bounds
from fastgtd.ir.facts import Ranges
from fastgtd.ir.interpret import interpret
from fastgtd.ir.nodes import ONE, Kind, Node, Operation, constant, ordered


class Simplifier:
    def __init__(self, bounds: Callable[[Node], Bounds]) -> None:
        self.bounds = bounds

    @classmethod
    def trusting(cls) -> "Simplifier":
        """One that takes every value to be finite, and every divisor not to be 0."""
        ranges = Ranges(1.0, lambda _: True)
        return cls(lambda node: ranges(node)._replace(gap=SMALLEST))

    def node(self, op: Operation, *args: Node) -> Node:
        return self.simplified(op(*args))

    def simplified(self, node: Node, only_constants: bool = False) -> Node:
        """For a node whose arguments are simplified already."""
        if node.op is None:
            return node
        if node.kind is Kind.ELEMENTWISE and all(arg.is_constant for arg in node.args):
            return constant(interpret([node], lambda _: NotImplemented)[0].item(), node.type)
        return node if only_constants else node.op.rewrite(self, *node.args) or node

    def graph(
        self, roots: Iterable[Node], replacements: Mapping[Node, Node] | None = None, signed: Container[Node] = ()
    ) -> dict[Node, Node]:
        """What each node under `roots` becomes. Those in `signed` keep even the sign of a zero."""
        new = dict(replacements or {})
        for old in ordered(roots, lambda each: each not in new):
            new[old] = self.simplified(old.with_args([new[arg] for arg in old.args]), only_constants=old in signed)
        return new


class Specializer(Simplifier):
    """For a shortcut, which must give the very bits of the instructions that it replaces. NumPy may round otherwise."""

    def simplified(self, node: Node, only_constants: bool = False) -> Node:
        new = super().simplified(node, only_constants)
        if node.op is ops.FMA and new.is_constant and not (_any_trivial(node.args[:2]) or ops.is_zero(node.args[2])):
            return node
        is_approximate = node.op is not None and node.op.is_approximate
        return node if is_approximate and not (_any_trivial(node.args) and _any_trivial([new])) else new


def _any_trivial(nodes: Iterable[Node]) -> bool:
    return any(each is ONE or ops.is_zero(each) for each in nodes)
