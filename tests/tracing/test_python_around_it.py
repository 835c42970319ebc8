"""The Python around a rule's arithmetic: aliases, exceptions, and variables that outlive a call."""

import textwrap

import numpy as np
import pytest

import fastgtd
from tests.support import runs, spec

X = np.random.default_rng(0).normal(size=(31, 4))
LOG = {"x": X[:-1], "x_next": X[1:], "reward": 1.0, "gamma": 0.9, "rho": 1.0}


@pytest.fixture
def rule(tmp_path):
    def written(body, head=""):
        lines = textwrap.indent(f"x, g = step.x, step.td_error(state.w) * step.x\n{body}", "    ")
        (tmp_path / "rule.py").write_text(f"import math\nimport numpy as np\n{head}\ndef rule(step, state):\n{lines}\n")
        return f"{tmp_path}/rule.py:rule"

    return written


@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("u = np.zeros(4)\nu += g\nu *= 2\nreturn u", ""),
        ("g.reshape(2, 2).ravel()[0] = 0\ng.reshape(2, 2).T.ravel()[1] = 0\ng[::-1].ravel()[0] = 0\nreturn g", ""),
        ("some = g[g > 0]\nsame = some\nsome *= 0.5\ng[g > 0] = same\nreturn g", ""),
        ("a = np.array(x[0])\nb = a\na += 1\nc = x[1]\nd = c\nc += 1\nreturn g * b * d", ""),
        ("g[::2] *= x[1::2]\ng[::-1] = g.flatten()\nx.fill(0.5)\nreturn np.clip(g, -1, 1, out=x) + x", ""),
        ("if 4 not in cache:\n    cache[4] = np.arange(4)\nreturn g * cache[4]", "cache = {}"),
        (
            "with np.errstate(all='ignore'):\n    return g * k()",
            "def k():\n try: 1 / 0\n except Exception: return 2",
        ),
    ],
)
def test_it_does_what_the_python_does(body, head, rule):
    compiled, plain = (fastgtd.replay(rule(body, head), LOG, alpha=0.01, compiled=each).w for each in (True, False))
    assert abs(plain).max() > 1e-3
    np.testing.assert_allclose(compiled, plain, rtol=1e-9)


@pytest.mark.parametrize(
    ("body", "head", "cause"),
    [
        ("u = np.zeros(4)\nnp.multiply(g, x, out=u)\nreturn -u", "", "out=u.*written in place"),
        ("u = np.zeros(4)\nadd(u, g)\nreturn -u", "def add(a, v): a += v", r"a \+= v.*written in place"),
        ("u = np.zeros(4)\nv = u[:]\nv += g\nu = -u\nreturn u", "", r"v \+= g.*written in place"),
        ("try:\n    return g * math.exp(x[0])\nexcept Exception:\n    return g", "", "except.*never catch"),
        ("with suppress(ValueError):\n    g = np.sort(g)\nreturn g", "from contextlib import suppress", "never catch"),
        ("global k\nk += 1\nreturn g * (k < 10)", "k = 0", "changes `k`"),
        ("old = last.get('x', x)\nlast['x'] = x\nreturn old", "last = {}", "changes `last`"),
        ("if x[0] > 0:\n    Flags.done = True\nreturn g", "class Flags: done = False", "changes `Flags`"),
        ("return g * tick()", "def tick(n=np.zeros(1)):\n n += 1\n return n < 99", "changes `tick`"),
        ("return g * (next(clock) < 99)", "import itertools\nclock = itertools.count()", "changes `clock`"),
        ("assert np.isfinite(x[0])\nreturn g", "", "Both sides"),
        ("step.x /= 2\nreturn g", "", "step.x /= 2"),
    ],
)
def test_what_a_kernel_could_not_do_is_refused(body, head, cause, rule):
    with pytest.raises(fastgtd.InputError, match=rf"(?s)rule\.py, line \d+:.*{cause}"):
        fastgtd.replay(rule(body, head), LOG, alpha=0.01)


def test_a_rule_that_is_installed_like_a_library_is_watched_too():
    namespace = {"__name__": "lab.rules", "np": np}
    text = "def rule(step, state):\n    return step.x * (np.random.rand() < 1)"
    exec(compile(text, "site-packages/lab/rules.py", "exec"), namespace)
    with pytest.raises(fastgtd.InputError, match=r"step\.random"):
        fastgtd.replay(namespace["rule"], LOG, alpha=0.1)


@pytest.mark.parametrize(
    ("file", "decorator"),
    [("site-packages/lab/rules.py", ""), ("rules.py", "@fastgtd.rule")],
    ids=["installed", "rule"],
)
def test_a_slow_counter_is_found_in_an_installed_package_and_in_another_rule(file, decorator):
    namespace = {"__name__": "lab.rules", "fastgtd": fastgtd, "calls": []}
    text = f"""{decorator}
def inner(step, state):
    calls.append(1)
    return step.x * (len(calls) < 100)
def outer(step, state):
    return inner(step, state)"""
    exec(compile(text, file, "exec"), namespace)
    with pytest.raises(fastgtd.InputError, match="It changes `calls`"):
        fastgtd.replay(namespace["outer"], LOG, alpha=0.1)


def test_a_rule_that_is_being_debugged_sees_only_numbers():
    seen = []

    def rule(step, state):
        seen.append(float(step.x[0]))
        return np.sort(step.x)

    fastgtd.replay(rule, LOG, alpha=0.1, compiled=False)
    assert seen == X[:-1, 0].tolist()
    with pytest.raises(fastgtd.InputError, match="no second step size"):
        fastgtd.replay(rule, LOG, alpha=0.1, beta=0.1, compiled=False)


def test_a_rule_may_count_on_its_own_number_of_weights():
    @fastgtd.rule(nonlinear=True)
    def last_layer(step, state):
        return step.td_error(state.w) * step.x * np.repeat([0, 1], [20, 4])

    algorithm = {"name": last_layer, "alpha": 0.01, "width": 4}
    start, end = (runs("boyan", algorithm, steps, 1, keep="weights")["weights"][0] for steps in (1, 100))
    assert not (start != end)[:20].any() and (start != end)[20:].any()
    assert len(fastgtd.frontier(spec("boyan", algorithm | {"alpha": [0.001, 0.002]}, 10))) == 1
