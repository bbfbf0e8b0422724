"""Compiles a solver, checks it against eager PyTorch, and prints its graph and both times."""

import timeit

import torch

import anabranch as ab


def solve(a, b):
    """Conjugate gradients. How often the loop runs depends on the data."""
    x, residual, direction = torch.zeros_like(b), b, b
    error, steps = b @ b, 0
    while error > 1e-8:
        if steps == 1000:
            return None
        image = a @ direction
        size = error / (direction @ image)
        x, residual = x + size * direction, residual - size * image
        error, previous = residual @ residual, error
        direction = residual + error / previous * direction
        steps += 1
    return x


def problem(n):
    root = torch.randn(n, n)
    return root @ root.T / n + 0.1 * torch.eye(n), torch.randn(n)


def main():
    torch.manual_seed(0)
    compiled, example = ab.jit(solve), problem(128)
    for arguments in (example, problem(40), problem(1)):
        torch.testing.assert_close(compiled(*arguments), solve(*arguments), rtol=1e-3, atol=1e-3)
    print(ab.capture(solve, *example))
    print(f"\nThe answers match eager's on three sizes, with {compiled.captures} capture.")
    times = [min(timeit.repeat(lambda f=f: f(*example), number=20, repeat=10)) / 20 for f in (solve, compiled)]
    print(f"eager {times[0] * 1e3:.3f} ms, compiled {times[1] * 1e3:.3f} ms: {times[0] / times[1]:.1f} times as fast")


if __name__ == "__main__":
    main()
