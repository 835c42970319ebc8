"""TDC(λ) and TD(λ) as hand-written Numba loops: one run at a time, with fastmath."""

from functools import cache

import numpy as np
from numba import njit

from bench.baselines.problem import U, pick, random_bits


@cache
def _loop(has_trace, is_sparse, policies, measures, checking):
    @njit(fastmath=True, error_model="numpy")
    def run(walk, features, index, fields, truth, w0, key, state, bits, steps, alpha, beta, lam):
        rewards, gammas, ratios, active = fields
        distribution, true_values = truth
        size, entries = w0.size, features.shape[1]
        all_w, all_h, all_z = (np.empty((policies, size)), np.zeros((policies, size)), np.zeros((policies, size)))
        all_w[:] = w0
        carry, error = np.zeros(policies), 0.0
        for t in range(steps):
            o = pick(walk, state, bits[t] if checking else random_bits(key, U(t)))
            s, state = state, walk.successor[o]
            for p in range(policies):
                if policies > 1 and not active[p, o]:
                    continue
                w, h, z, gamma, rho = all_w[p], all_h[p], all_z[p], gammas[p, o], ratios[p, o]
                if measures:
                    squares = 0.0
                    for row in range(len(features)):
                        gap = -true_values[row]
                        for i in range(size):
                            gap += features[row, i] * w[i]
                        squares += distribution[row] * gap * gap
                    error += np.sqrt(squares)
                delta, expected = rewards[p, o], 0.0
                if is_sparse:
                    for k in range(entries):
                        delta += gamma * features[state, k] * w[index[state, k]] - features[s, k] * w[index[s, k]]
                        expected += features[s, k] * h[index[s, k]]
                    for k in range(entries):
                        w[index[s, k]] += alpha * rho * delta * features[s, k]
                        w[index[state, k]] -= alpha * rho * expected * gamma * features[state, k]
                        h[index[s, k]] += beta * (rho * delta - expected) * features[s, k]
                    continue
                for i in range(size):
                    delta += w[i] * (gamma * features[state, i] - features[s, i])
                    expected += h[i] * features[s, i]
                if not has_trace:
                    for i in range(size):
                        w[i] += alpha * rho * (delta * features[s, i] - gamma * expected * features[state, i])
                        h[i] += beta * (rho * delta - expected) * features[s, i]
                    continue
                traced = 0.0
                for i in range(size):
                    z[i] = rho * (carry[p] * z[i] + features[s, i])
                    traced += z[i] * h[i]
                for i in range(size):
                    w[i] += alpha * (delta * z[i] - (1 - lam) * gamma * traced * features[state, i])
                    h[i] += beta * (delta * z[i] - expected * features[s, i])
                carry[p] = gamma * lam
            if t % 1024 == 1023 and np.abs(all_w).max() > 1e7:
                break
        return all_w.ravel(), error / steps

    return run


def tdc(problem):
    """A job that gives the last run's weights and mean error."""
    p, values = problem, problem.values
    run = _loop(values["lam"].any(), p.task.is_sparse, p.task.n_policies, p.measures, p.given_bits.size > 0)
    fields = tuple(p.fields[name] for name in ("reward", "gamma", "rho", "active"))
    truth = p.distribution, p.true_values

    def job():
        for seed, (key, start) in enumerate(zip(p.keys, p.starts)):
            task = p.walk, p.features[seed % len(p.features)], p.index, fields, truth, p.w0
            for setting in zip(values["alpha"], values["beta"], values["lam"]):
                result = run(*task, key, start, p.given_bits[0], p.steps, *setting)
        return result

    return job


@njit(fastmath=True)
def _dense_trace(walk, values, index, fields, w0, key, state, bits, steps, alpha, lam):
    rewards, gammas, ratios = fields
    w, z = w0.copy(), np.zeros(w0.size)
    for t in range(steps):
        o = pick(walk, state, bits[t] if bits.size else random_bits(key, U(t)))
        s, state = state, walk.successor[o]
        delta = rewards[o]
        for k in range(index.shape[1]):
            delta += gammas[o] * values[state, k] * w[index[state, k]] - values[s, k] * w[index[s, k]]
            z[index[s, k]] += values[s, k]
        step, decay = alpha * ratios[o] * delta, ratios[o] * gammas[o] * lam
        for i in range(w.size):
            w[i] += step * z[i]
            # Numbers below 1e-308 would cost a hundred cycles each.
            z[i] = z[i] * decay if abs(z[i]) > 1e-290 else 0.0
    return w


def td_with_trace(problem):
    """TD(λ) on sparse features, with one pass over the whole trace at each step."""
    p = problem
    task = p.walk, p.features[0], p.index, tuple(p.fields[name][0] for name in ("reward", "gamma", "rho")), p.w0

    def job():
        for key, start in zip(p.keys, p.starts):
            for setting in zip(p.values["alpha"], p.values["lam"]):
                weights = _dense_trace(*task, key, start, p.given_bits[0], p.steps, *setting)
        return weights, None

    return job
