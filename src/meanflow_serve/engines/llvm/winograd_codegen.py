"""Emits Winograd's transforms on vectors that are held in registers."""

from collections.abc import Sequence

from meanflow_serve.engines.llvm.jit import Value
from meanflow_serve.engines.winograd import Matrix


def apply_transform(factors: Sequence[Matrix], values: Sequence[Value]) -> Sequence[Value]:
    """Multiplies `values` by each of `factors` in order. Coefficients of 0 and 1 cost nothing."""
    for matrix in factors:
        values = [_emit_linear_combination(row, values) for row in matrix.round(12)]
    return values


def _emit_linear_combination(row: Matrix, values: Sequence[Value]) -> Value:
    terms = [(float(weight), value) for weight, value in zip(row, values, strict=True) if weight]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    return sum((weight * value for weight, value in rest), weight * total)
