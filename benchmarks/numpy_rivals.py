"""The `numpy` programs of `workloads.py` beside their ports to JAX and to Numba.

    python benchmarks/numpy_rivals.py [--rounds 9]

Each library has a process of its own, and they take turns, with a pause in which spinning threads
fall asleep. A figure is the median over rounds. Results are checked against NumPy's.

JAX computes in float64 on arrays that are already its own. Numba runs explicit loops under
`prange`. Where a port has two usual forms, both are timed and the faster counts.
"""

import argparse
from statistics import geometric_mean, median

import numpy as np
from turns import Rivals

LIBRARIES = "numpy", "emberjit", "jax", "numba"


def jax_ports(*, unroll):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)

    def distance(lat1, lon1, lat2, lon2):
        lat1, lon1, lat2, lon2 = map(jnp.radians, (lat1, lon1, lat2, lon2))
        a = jnp.sin((lat2 - lat1) / 2) ** 2
        a = a + jnp.cos(lat1) * jnp.cos(lat2) * jnp.sin((lon2 - lon1) / 2) ** 2
        return 2 * 6371.0 * jnp.arcsin(jnp.sqrt(a))

    def assign(points, centers):
        squared = ((points[:, None, :] - centers[None]) ** 2).sum(-1)
        return squared.argmin(1), squared.min(1).sum()

    def diffuse(u):
        def step(_, u):
            around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
            return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))

        return jax.lax.fori_loop(0, 10, step, u, unroll=unroll)

    def on_own_arrays(function):
        compiled, placed = jax.jit(function), {}

        def call(*arrays):
            for array in arrays:
                if id(array) not in placed:
                    placed[id(array)] = jnp.asarray(array)
            return jax.block_until_ready(compiled(*(placed[id(array)] for array in arrays)))

        return call

    return {port.__name__: on_own_arrays(port) for port in (distance, assign, diffuse)}


def numba_ports(*, fastmath):
    from numba import njit, prange

    def distance(lat1, lon1, lat2, lon2):
        out = np.empty_like(lat1)
        for i in prange(len(out)):
            first, second = np.radians(lat1[i]), np.radians(lat2[i])
            across = np.sin((np.radians(lon2[i]) - np.radians(lon1[i])) / 2)
            a = np.sin((second - first) / 2) ** 2 + np.cos(first) * np.cos(second) * across**2
            out[i] = 2 * 6371.0 * np.arcsin(np.sqrt(a))
        return out

    def assign(points, centers):
        nearest, total = np.empty(len(points), np.int64), 0.0
        for i in prange(len(points)):
            best, where = np.inf, 0
            for j in range(len(centers)):
                squared = 0.0
                for k in range(points.shape[1]):
                    squared += (points[i, k] - centers[j, k]) ** 2
                if squared < best:
                    best, where = squared, j
            nearest[i] = where
            total += best
        return nearest, total

    def diffuse(u):
        old, new = u.copy(), u.copy()
        for _ in range(10):
            for i in prange(1, u.shape[0] - 1):
                for j in range(1, u.shape[1] - 1):
                    around = old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]
                    new[i, j] = old[i, j] + 0.2 * (around - 4 * old[i, j])
            old, new = new, old
        return old

    jit = njit(parallel=True, fastmath=fastmath)
    return {port.__name__: jit(port) for port in (distance, assign, diffuse)}


def compilers(library):
    """For each form, what stands in for a decorator in the programs."""
    if library == "numpy":
        return [lambda function: function]
    if library == "emberjit":
        import emberjit

        return [emberjit.jit]
    forms = [
        jax_ports(unroll=flag) if library == "jax" else numba_ports(fastmath=flag)
        for flag in (False, True)
    ]
    return [lambda function, ports=ports: ports[function.__name__] for ports in forms]


def steps_of(library):
    from workloads import WORKLOADS

    def built(build, jit):
        np.random.seed(0)
        return build(jit, "cpu")

    def parts(result):
        return result if isinstance(result, tuple) else (result,)

    steps, jits = {}, compilers(library)
    for name, build in WORKLOADS.items():
        if build.group == "numpy":
            expected = built(build, lambda function: function)(3)
            steps[name] = [built(build, jit) for jit in jits]
            for step in steps[name]:
                results = [step(i) for i in range(4)]
                for actual, wanted in zip(parts(results[3]), parts(expected), strict=True):
                    np.testing.assert_allclose(actual, wanted, rtol=1e-9)
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    with Rivals(steps_of, LIBRARIES) as rivals:
        found = {
            name: {key: 1e3 * median(one) for key, one in rivals.seconds(name, rounds).items()}
            for name in rivals.programs
        }
    print(f"{'ms':15}", *(f"{library:>9}" for library in LIBRARIES))
    for name, row in found.items():
        print(f"{name:15}", *(f"{value:9.3f}" for value in row.values()))
    leads = (
        geometric_mean(row[key] / row["emberjit"] for row in found.values()) for key in LIBRARIES
    )
    print(f"{'geomean lead':15}", *(f"{lead:9.2f}" for lead in leads))


if __name__ == "__main__":
    main()
