"""A complex UFL expression as a pair of real ones. A part that is zero stays a UFL ``Zero``."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ufl
from ufl import classes
from ufl.classes import Expr, Zero
from ufl.corealg.traversal import unique_post_traversal

from fxpils.errors import InputError
from fxpils.forms.splitting import WRAPPERS

# Linear in their first operand.


@dataclass(frozen=True, eq=False)
class Pair:
    """A real and an imaginary part. Products are those of UFL's nodes, which sum over no index."""

    real: Expr
    imag: Expr

    @staticmethod
    def of(real: Any) -> Pair:
        x = ufl.as_ufl(real)
        return Pair(x, Zero(x.ufl_shape, x.ufl_free_indices, x.ufl_index_dimensions))

    @property
    def is_real(self) -> bool:
        return isinstance(self.imag, Zero)

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Pair) -> Pair:
        a, b, c, d, times = self.real, self.imag, other.real, other.imag, classes.Product
        return Pair(times(a, c) - times(b, d), times(a, d) + times(b, c))

    def __truediv__(self, other: Pair) -> Pair:
        above, below = self, other.real
        if not other.is_real:
            above, below = self * other.conjugate(), other.squared_modulus()
        return Pair(above.real / below, above.imag / below)

    def conjugate(self) -> Pair:
        return Pair(self.real, -self.imag)

    def squared_modulus(self) -> Expr:
        return classes.Product(self.real, self.real) + classes.Product(self.imag, self.imag)


ONE, UNIT, HALF = Pair.of(1), Pair(Zero(), ufl.as_ufl(1)), Pair.of(0.5)


def rewrite(expression: Expr, terminals: Mapping[Expr, Pair], complex_roots: bool) -> Pair:
    """Rewrite an expression whose tensor algebra and derivatives have been expanded.

    Args:
        expression: The expression.
        terminals: What takes the place of some coefficients and arguments. All others are real.
        complex_roots: Whether a root or logarithm of such a coefficient is complex where it is
            negative, and not NaN.
    """
    pairs: dict[Expr, Any] = {}
    signed: set[Expr] = set()
    for node in unique_post_traversal(expression):
        children = node.ufl_operands
        if node._ufl_is_terminal_:
            pairs[node] = terminals[node] if node in terminals else _terminal(node)
        else:
            pairs[node] = _operator(node, [pairs[x] for x in children], children[0] in signed)
        is_replaced = complex_roots and node in terminals
        if is_replaced or not (isinstance(node, classes.Abs) or signed.isdisjoint(children)):
            signed.add(node)
    return pairs[expression]


def _terminal(node: Expr) -> Any:
    if isinstance(node, classes.MultiIndex | classes.Label):
        return node
    if isinstance(node, classes.ComplexValue):
        return Pair(ufl.as_ufl(node.value().real), ufl.as_ufl(node.value().imag))
    return Pair.of(node)


def _operator(node: Expr, operands: list[Any], is_signed: bool) -> Any:
    z, rebuild = operands[0], node._ufl_expr_reconstruct_
    if isinstance(node, classes.Conj):
        return z.conjugate()
    if isinstance(node, classes.Real | classes.Imag):
        return Pair.of(z.real if isinstance(node, classes.Real) else z.imag)
    is_real = all(x.is_real for x in operands if isinstance(x, Pair))
    if is_real and not (is_signed and _has_branch_cut(node)):
        reals = [x.real if isinstance(x, Pair) else x for x in operands]
        if isinstance(node, WRAPPERS) and isinstance(z.real, Zero):
            return Pair.of(Pair.of(node).imag)
        is_same = all(new is old for new, old in zip(reals, node.ufl_operands, strict=True))
        result = node if is_same else rebuild(*reals)
        return result if isinstance(node, classes.Condition) else Pair.of(result)
    match node:
        case classes.Variable():
            return z
        case _ if isinstance(node, WRAPPERS):
            zero = Pair.of(node).imag
            parts = z.real, z.imag
            return Pair(
                *(zero if isinstance(x, Zero) else rebuild(x, *operands[1:]) for x in parts)
            )
        case classes.Sum() | classes.ListTensor():
            return Pair(rebuild(*(x.real for x in operands)), rebuild(*(x.imag for x in operands)))
        case classes.Conditional():
            _, yes, no = operands
            return Pair(rebuild(z, yes.real, no.real), rebuild(z, yes.imag, no.imag))
        case classes.EQ() | classes.NE():
            join = ufl.And if isinstance(node, classes.EQ) else ufl.Or
            return join(rebuild(z.real, operands[1].real), rebuild(z.imag, operands[1].imag))
        case classes.Product():
            return z * operands[1]
        case classes.Division():
            return z / operands[1]
        case classes.Power():
            return _power(z, operands[1])
        case classes.Abs():
            return Pair.of(_modulus(z))
        case _ if type(node) in _FUNCTIONS:
            return _FUNCTIONS[type(node)](z)
    raise InputError(
        f"The form applies {type(node).__name__} to a complex number, for which it is not "
        "defined. Take ufl.real, ufl.imag or abs of the argument first."
    )


def _has_branch_cut(node: Expr) -> bool:
    if isinstance(node, classes.Power):
        return _whole(node.ufl_operands[1]) is None
    return isinstance(node, classes.Sqrt | classes.Ln)


def _whole(x: Expr) -> int | None:
    return int(x.value()) if isinstance(x, classes.RealValue) and x.value() % 1 == 0 else None


def _modulus(z: Pair) -> Expr:
    shape, free = z.real.ufl_shape, tuple(map(classes.Index, z.real.ufl_free_indices))
    if z.is_real:
        return abs(z.real)
    if shape:
        return ufl.as_tensor([_modulus(Pair(z.real[i], z.imag[i])) for i in range(shape[0])])
    if free:  # UFL's functions take no free indices.
        return _modulus(Pair(ufl.as_tensor(z.real, free), ufl.as_tensor(z.imag, free)))[free]
    # The root's infinite slope at zero would make the derivative of abs(u) * u NaN there.
    square = z.squared_modulus()
    is_zero = ufl.eq(square, 0)
    return ufl.conditional(is_zero, 0, ufl.sqrt(ufl.conditional(is_zero, 1, square)))


def _angle(z: Pair) -> Expr:
    return ufl.conditional(z.real < 0, math.pi, 0) if z.is_real else ufl.atan2(z.imag, z.real)


def _polar(modulus: Expr, angle: Expr) -> Pair:
    return Pair(modulus * ufl.cos(angle), modulus * ufl.sin(angle))


def _power(z: Pair, exponent: Pair) -> Pair:
    if not exponent.is_real:
        return _exp(exponent * _ln(z))
    if (count := _whole(exponent.real)) is None:
        return _polar(_modulus(z) ** exponent.real, exponent.real * _angle(z))
    result = ONE
    for digit in f"{abs(count):b}":
        result = result * result * (z if digit == "1" else ONE)
    return result if count > 0 else ONE / result


def _exp(z: Pair) -> Pair:
    return _polar(ufl.exp(z.real), z.imag)


def _ln(z: Pair) -> Pair:
    return Pair(ufl.ln(_modulus(z)), _angle(z))


def _sin(z: Pair) -> Pair:
    return Pair(ufl.sin(z.real) * ufl.cosh(z.imag), ufl.cos(z.real) * ufl.sinh(z.imag))


def _cos(z: Pair) -> Pair:
    return Pair(ufl.cos(z.real) * ufl.cosh(z.imag), -ufl.sin(z.real) * ufl.sinh(z.imag))


def _tan(z: Pair) -> Pair:
    """In bounded terms, since a quotient of sine and cosine would overflow."""
    t, h = ufl.tan(z.real), ufl.tanh(z.imag)
    return Pair(t, h) / Pair(ONE.real, -t * h)


def _asin(z: Pair) -> Pair:
    return UNIT * _ln(_power(ONE - z * z, HALF) - UNIT * z)


_FUNCTIONS: dict[type, Callable[[Pair], Pair]] = {
    classes.Sqrt: lambda z: _power(z, HALF),
    classes.Exp: _exp,
    classes.Ln: _ln,
    classes.Sin: _sin,
    classes.Cos: _cos,
    classes.Tan: _tan,
    classes.Sinh: lambda z: UNIT.conjugate() * _sin(UNIT * z),
    classes.Cosh: lambda z: _cos(UNIT * z),
    classes.Tanh: lambda z: UNIT.conjugate() * _tan(UNIT * z),
    classes.Asin: _asin,
    classes.Acos: lambda z: Pair.of(math.pi / 2) - _asin(z),
    classes.Atan: lambda z: HALF * UNIT * (_ln(ONE - UNIT * z) - _ln(ONE + UNIT * z)),
}
