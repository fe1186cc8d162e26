"""Short discrete Fourier transforms as straight-line expressions, and how longer ones break up into them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ..ir.complex_numbers import Complex
from ..ir.expressions import fma

MAX_PRIME = 31  # the code for a prime grows with its square
PASS_COST = 5  # for each element: its loads, its stores and its twiddle factor, on the scale of additions


def rotated(z: Complex, by: Complex) -> Complex:
    """The product, with fused multiply-adds."""
    return Complex(fma(z.real, by.real, -(z.imag * by.imag)), fma(z.real, by.imag, z.imag * by.real))


def _turned(z: Complex, steps: int, count: int) -> Complex:
    """`z * exp(-2j * pi * steps / count)`"""
    if 4 * steps % count == 0:
        for _ in range(4 * steps // count):
            z = Complex(z.imag, -z.real)
        return z
    angle = -2 * math.pi * steps / count
    return rotated(z, Complex(z.real.like(math.cos(angle)), z.real.like(math.sin(angle))))


def prime_factors(number: int) -> list[int]:
    factors, candidate = [], 2
    while candidate * candidate <= number:
        if number % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            number //= candidate
    return [*factors, number] if number > 1 else factors


def butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """The forward transform of `xs`."""
    count = len(xs)
    if count <= 2:
        return [xs[0] + xs[1], xs[0] - xs[1]] if count == 2 else list(xs)
    outer = 4 if count % 4 == 0 and count > 4 else prime_factors(count)[0]
    if outer == count:
        return _odd_butterfly(xs)
    # Cooley and Tukey's decimation in time.
    inner = [butterfly(xs[start::outer]) for start in range(outer)]
    columns = [
        butterfly([_turned(part[k], start * k, count) for start, part in enumerate(inner)])
        for k in range(count // outer)
    ]
    return [column[row] for row in range(outer) for column in columns]


def _odd_butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """Inputs j and -j share their cosines and sines, as do outputs k and -k."""
    count = len(xs)
    half = range(1, count // 2 + 1)
    sums, differences = [xs[j] + xs[-j] for j in half], [xs[j] - xs[-j] for j in half]
    results = [sum(sums, xs[0])] * count
    for k in half:
        angles = [2 * math.pi * (j * k % count) / count for j in half]
        even = _weighted(xs[0], sums, [math.cos(angle) for angle in angles])
        first, *sines = (math.sin(angle) for angle in angles)
        odd = _turned(_weighted(differences[0].scaled(first), differences[1:], sines), 1, 4)
        results[k], results[-k] = even + odd, even - odd
    return results


def _weighted(total: Complex, terms: Sequence[Complex], weights: Sequence[float]) -> Complex:
    for term, weight in zip(terms, weights, strict=True):
        total = Complex(fma(term.real, weight, total.real), fma(term.imag, weight, total.imag))
    return total


def cost(radices: Sequence[int]) -> float:
    """Roughly the instructions for each element of a transform that takes these passes."""
    return sum(PASS_COST + sum(p + (p > 2) * 2 for p in prime_factors(radix)) for radix in radices)


@functools.lru_cache(maxsize=1024)
def radices(length: int, most: int) -> tuple[int, ...]:
    """The fewest and most even passes, each with a prime radix or one of up to `most`."""
    if length <= most or len(prime_factors(length)) == 1:
        return (length,)
    firsts = {*prime_factors(length), *(radix for radix in range(2, most + 1) if length % radix == 0)}
    options = [tuple(sorted((first, *radices(length // first, most)))) for first in firsts]
    best = min(options, key=lambda option: (len(option), sum(option), option))
    # With an even radix last, the middle output has no twiddle factor, so that of real data is exactly real.
    return tuple(sorted(best, key=lambda radix: radix % 2 == 0))
