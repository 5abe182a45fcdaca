"""Derives the constants of the CPU back end's elementary functions.

    python tools/fit_polynomials.py > src/emberjit/backends/cpu/coefficients.py

Each fit's worst error, in units of the format's epsilon, goes to standard error.
"""

import sys

from mpmath import mp

mp.dps = 90
NODES = 120

HEADER = '''"""Constants of `elementary`, written by `tools/fit_polynomials.py`.

Polynomials are in ascending order. Each is a near-minimax fit of the final function's relative
error: least squares at Chebyshev nodes in 90 digits, reweighted by Lawson's method. Coefficients
are rounded one at a time, lowest first, and the rest are refitted to absorb each rounding.

    exp  (exp(x) - 1 - x) / x**2            in x, for |x| <= ln(2)/2
    log  (2 atanh(s) - 2s) / s**3           in s**2, for |s| <= 3 - 2 sqrt(2)
    erf  log(erfc(x)) / x + 1               in x, from 0 to where erf rounds to 1
    sin  (sin(x) - x) / x**3                in x**2, for |x| <= pi/4
    cos  (cos(x) - 1 + x**2 / 2) / x**4     in x**2, for |x| <= pi/4
    atan (atan(x) - x) / x**3               in x**2, for |x| <= tan(pi/8)

`ln2` and `half_pi` are sums of pieces. In `ln2` and `half_pi_unfused`, all but the last piece are
so short that multiplying them by the reduction's integer is exact.
"""'''


def rounded(value, bits):
    with mp.workprec(bits):
        return +value


def pieces(value, widths):
    found = []
    for bits in widths:
        found.append(rounded(value - sum(found), bits))
    return found


def least_squares(rows, targets, weights):
    columns = list(zip(*rows))
    weighted = [[w * entry for w, entry in zip(weights, column)] for column in columns]
    normal = mp.matrix([[mp.fdot(a, b) for b in columns] for a in weighted])
    return list(mp.lu_solve(normal, [mp.fdot(a, targets) for a in weighted]))


def fit(name, sample, low, high, count, bits):
    """`sample(x)` gives the polynomial's variable, its ideal value and an error's weight."""
    nodes = [low + (high - low) * (1 + mp.cospi((i + 0.5) / NODES)) / 2 for i in range(NODES)]
    samples = [sample(x) for x in nodes]
    rows = [[weight * x**k for k in range(count)] for x, _, weight in samples]
    targets = [weight * value for _, value, weight in samples]
    weights = [mp.one] * NODES
    for _ in range(12):
        solution = least_squares(rows, targets, weights)
        errors = [abs(mp.fdot(row, solution) - target) for row, target in zip(rows, targets)]
        worst = max(errors)
        weights = [weight * error / worst for weight, error in zip(weights, errors)]
    found = []
    for k in range(count):
        found.append(rounded(least_squares([row[k:] for row in rows], targets, weights)[0], bits))
        targets = [target - found[k] * row[k] for row, target in zip(rows, targets)]
    print(bits, name, mp.nstr(max(map(abs, targets)) * 2 ** (bits - 1), 2), file=sys.stderr)
    return found


def exp(x):
    return x, (mp.expm1(x) - x) / x**2, x**2 / abs(mp.expm1(x))


def log(s):
    return s**2, (2 * mp.atanh(s) - 2 * s) / s**3, s**3 / (2 * mp.atanh(s))


def erf(x):
    return x, mp.log(mp.erfc(x)) / x + 1, x * mp.erfc(x) / mp.erf(x)


def sin(x):
    return x**2, (mp.sin(x) - x) / x**3, x**3 / mp.sin(x)


def cos(x):
    return x**2, (mp.cos(x) - 1 + x**2 / 2) / x**4, x**4 / mp.cos(x)


def atan(x):
    return x**2, (mp.atan(x) - x) / x**3, x**3 / mp.atan(x)


def tables(bits, counts, erf_limit, integer_bits):
    # The intervals have a margin, because a reduction's integer can be off by one near a tie.
    intervals = {
        exp: (-0.347, 0.347),
        log: (0, 0.1716),
        erf: (0, erf_limit),
        sin: (0, 0.8),
        cos: (0, 0.8),
        atan: (0, 0.415),
    }
    for (sample, interval), count in zip(intervals.items(), counts):
        yield sample.__name__, fit(sample.__name__, sample, *interval, count, bits)
    yield "ln2", pieces(mp.ln2, [bits - 12, bits])
    yield "half_pi", pieces(mp.pi / 2, [bits] * 3)
    yield "half_pi_unfused", pieces(mp.pi / 2, [bits - integer_bits] * 3 + [bits])


def main():
    print(HEADER)
    formats = {
        "FLOAT32": tables(24, (5, 3, 9, 3, 3, 5), erf_limit=4, integer_bits=11),
        "FLOAT64": tables(53, (11, 7, 23, 6, 6, 11), erf_limit=6, integer_bits=20),
    }
    for name, entries in formats.items():
        print(f"\n{name}: dict[str, tuple[float, ...]] = {{")
        for key, values in entries:
            print(
                f'    "{key}": (', *(f"        {float(v)!r}," for v in values), "    ),", sep="\n"
            )
        print("}")


if __name__ == "__main__":
    main()
