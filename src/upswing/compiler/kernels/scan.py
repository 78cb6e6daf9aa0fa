"""The reverse scan behind every return estimator: `x[t] = b[t] + a[t] * x[t + 1]`.

An estimator is a rule that gives `b`, `a`, and whether step t reaches on to step t + 1 at all. Rules use only
arithmetic and `select`, so the same lines run here on scalars and, as the plain twin, on whole tensors.
"""

from typing import Any

from upswing.compiler.kernels.jit import Array, Kernel, before_compiling, extending, inline, kernel, noinline

MAX_LOG_RATIO = 20.0  # Ratios of probabilities are capped here, so that float32 never overflows.


def select(condition: Any, then: Any, otherwise: Any) -> Any:
    """A choice rather than a product with 0 or 1, so that an inf or NaN on the other side does no harm."""
    return otherwise.where(~condition, then)


@before_compiling
def _select_scalars() -> None:
    @extending.overload(select, strict=False)
    def _(condition: Any, then: Any, otherwise: Any) -> Any:
        return lambda condition, then, otherwise: then if condition else otherwise


@inline
def one_step_return(reward: Any, next_value: Any, terminated: Any, gamma: Any) -> Any:
    return select(terminated, reward, reward + gamma * next_value)


@inline
def temporal_difference(reward: Any, error: Any, one_step: Any, ratio: Any, linked: Any, settings: Any) -> Any:
    """V-trace's correction to the value. With ratios of 1 it is GAE's advantage."""
    gamma, lam, rho_max, c_max = settings[0], settings[1], settings[2], settings[3]
    rho, c = select(ratio > rho_max, rho_max, ratio), select(ratio > c_max, c_max, ratio)
    return rho * error[0], gamma * lam * c, linked


@inline
def upgoing(reward: Any, error: Any, one_step: Any, ratio: Any, linked: Any, settings: Any) -> Any:
    """UPGO's return: follow the trajectory while its next step did at least as well as the critic expected."""
    follow = linked & (error[1] >= 0)
    return select(follow, reward, one_step), settings[0], follow


@inline
def vtrace_advantage(step: Any, linked: Any, next_target: Any, ratio: Any, settings: Any) -> Any:
    """The weighted error of a step that bootstraps, where its episode goes on, from V-trace's target for the next."""
    reward, value, next_value, terminated = step
    gamma, lam, rho_max, one = settings[0], settings[1], settings[2], settings[4]
    following = select(linked, (one - lam) * next_value + lam * next_target, next_value)
    return select(ratio > rho_max, rho_max, ratio) * (select(terminated, reward, reward + gamma * following) - value)


@inline
def _is_set(flags: Array | None, t: int, n: int) -> bool:
    return False if flags is None else flags[t, n]


def _scan(rule: Kernel) -> Kernel:
    # A function of its own, because LLVM will not run a vectorised loop inside one that counts down.
    @noinline
    def row(t: int, steps: tuple[Array, ...], ratio: Array | None, settings: Array, out: Array) -> None:
        reward, value, next_value, terminated, truncated = steps
        numbers, one = (settings[0], settings[1], settings[2], settings[3]), settings[4]
        u = min(t + 1, len(out) - 1)
        for n in range(out.shape[1]):
            now = one_step_return(reward[t, n], next_value[t, n], _is_set(terminated, t, n), numbers[0])
            then = one_step_return(reward[u, n], next_value[u, n], _is_set(terminated, u, n), numbers[0])
            error = now - value[t, n], then - value[u, n]
            linked = (t < u) & ~(_is_set(terminated, t, n) | _is_set(truncated, t, n))
            b, a, reaches = rule(reward[t, n], error, now, one if ratio is None else ratio[t, n], linked, numbers)
            out[t, n] = select(reaches, b + a * out[u, n], b)

    def scan(
        reward: Array,
        value: Array,
        next_value: Array,
        terminated: Array,
        truncated: Array,
        ratio: Array | None,
        settings: Array,
        out: Array,
    ) -> None:
        """Contiguous `[T, N]` arrays; flags may be None. `settings` is gamma, lambda, the two caps on ratios, and 1."""
        for t in range(len(out) - 1, -1, -1):
            row(t, (reward, value, next_value, terminated, truncated), ratio, settings, out)

    return Kernel(scan)


SCANS = {rule: _scan(rule) for rule in (temporal_difference, upgoing)}


@kernel
def finish_vtrace(
    reward: Array,
    value: Array,
    next_value: Array,
    terminated: Array,
    truncated: Array,
    ratio: Array,
    settings: Array,
    out: Array,
) -> None:
    """After the scan, with its arguments: `out` goes from corrections to targets, and `ratio` to advantages."""
    numbers = settings[0], settings[1], settings[2], settings[3], settings[4]
    for t in range(len(out)):
        u = min(t + 1, len(out) - 1)
        for n in range(out.shape[1]):
            step, linked = (reward[t, n], value[t, n], next_value[t, n], terminated[t, n]), (t < u) & ~truncated[t, n]
            ratio[t, n] = vtrace_advantage(step, linked, value[u, n] + out[u, n], ratio[t, n], numbers)
        for n in range(out.shape[1]):
            out[t, n] += value[t, n]
