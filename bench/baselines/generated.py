"""A plain Numba loop for any linear rule: its traced graph, printed as scalar loops over dense features."""

import math

import numpy as np
from numba import njit

from bench.baselines.problem import U, pick, random_bits
from fastgtd.ir import leaves
from fastgtd.ir.nodes import Kind, in_passes, ordered

TEXT = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "fma": "{} * {} + {}",
    "select": "{1} if {0} else {2}",
    "power": "{} ** {}",
    **{name: name[-7:-4] + "({}, {})" for name in ("maximum", "minimum", "plain_maximum", "plain_minimum")},
}


def _looped(shape, lines):
    """Over rows j and elements i."""
    for index, count in (("i", shape[1]), ("j", shape[0])):
        lines = [f"for {index} in range(size):", *(f"    {line}" for line in lines)] if count else lines
    return lines


def _first_rows(program):
    return dict(zip(program.state, np.cumsum([0, *(each.shape.rows or 1 for each in program.state)]).tolist()))


def _source(program, fields, checking):
    updated = program.update.successors(each.target for each in program.update.assignments)
    nodes, first_row = ordered(updated.values()), _first_rows(program)
    name = {each: f"v{number}" for number, each in enumerate(nodes)}
    whole = [each for each in nodes if each.is_array and each.kind in (Kind.REDUCTION, Kind.ROW_REDUCTION, Kind.PACK)]

    def row(side, lag, action):
        return {"x": f"walk.x[o_{lag}]", "next": f"walk.next[o_{lag}]", "here": f"here[o_{lag}]"}[
            side
        ] + f" + U({action})"

    def expression(each):
        index = "i" if each.shape.length else "j" if each.shape.rows else "0"
        match each.value:
            case leaves.Time():
                return "t"
            case leaves.ParameterLeaf(key):
                return f"parameters[{program.parameters.index(key)}]"
            case leaves.Field(key, lag):
                return f"fields[o_{lag}, {fields.index(key)}]"
            case leaves.NextTarget(lag, action):
                return f"target[{row('next', lag, action)}]"
            case leaves.Features(side, lag, action):
                return f"features[{row(side, lag, action)}, i]"
            case leaves.StateLeaf():
                return f"state[{first_row[each]}{' + j' * bool(each.shape.rows)}, {index}]"
        if each in whole or each.kind is Kind.VIEW:
            return f"whole[{whole.index(each if each in whole else each.args[0])}, {index}]"
        if each.is_constant:
            return repr(each.value)
        return TEXT.get(each.op.name, f"np.{each.op.name}({', '.join(['{}'] * len(each.args))})").format(
            *map(name.get, each.args)
        )

    def elements(roots):
        needed = ordered(roots, lambda each: each.is_array and each.kind in (None, Kind.ELEMENTWISE))
        stored = [arg for each in needed for arg in each.args] + list(roots)
        stored = [each for each in stored if each.is_array and each not in needed]
        return [f"{name[each]} = {expression(each)}" for each in dict.fromkeys([*stored, *needed])]

    body = []
    for due in in_passes(nodes, lambda each: each.kind in (Kind.REDUCTION, Kind.ROW_REDUCTION, Kind.PACK)):
        if dots := [each for each in due if each.kind is Kind.REDUCTION and not each.is_array]:
            body += [f"{name[dot]} = 0.0" for dot in dots]
            sums = [f"{name[dot]} += {name[dot.args[0]]} * {name[dot.args[1]]}" for dot in dots]
            body += _looped((0, 1), elements([arg for dot in dots for arg in dot.args]) + sums)
        for each in (each for each in due if each in whole):
            shape = each.value[0] if each.kind is Kind.PACK else (1, 1)
            cell = f"whole[{whole.index(each)}, {'j' if each.shape.rows or not shape[1] else 'i'}]"
            body += [f"whole[{whole.index(each)}] = 0.0"]
            body += _looped(shape, [*elements(each.args), f"{cell} += {' * '.join(map(name.get, each.args))}"])
        body += [f"{name[each]} = {expression(each)}" for each in due if not each.is_array and each not in dots]
    for shape in sorted({target.shape for target in updated}, reverse=True):
        alike = {target: new for target, new in updated.items() if target.shape == shape}
        body += _looped(shape, elements(alike.values()) + [f"{expression(a)} = {name[b]}" for a, b in alike.items()])

    draws = ("bits[0, t]", "bits[1, t]") if checking else ("random_bits(key, U(t))", "random_bits(~key, U(t))")
    sample = [f"o_{lag} = o_{lag - 1}" for lag in range(program.depth, 0, -1)]
    sample += [f"o_second = pick(walk, s, {draws[1]})"] * ("second" in program.lags)
    sample += [f"o_0 = pick(walk, s, {draws[0]})", "s = walk.successor[o_0]"]
    return "\n".join(
        [
            "def run(walk, here, features, fields, target, state, parameters, key, s, bits, steps):",
            "    size = features.shape[1]",
            f"    whole = np.zeros(({len(whole)}, size))",
            *(f"    o_{lag} = U(len(fields) - 1)" for lag in range(program.depth + 1)),
            "    for t in range(steps):",
            *(f"        {line}" for line in sample + body),
        ]
    )


def any_rule(problem):
    p, program = problem, problem.group.program
    namespace = {
        "np": np,
        "math": math,
        "inf": math.inf,
        "nan": math.nan,
        "U": U,
        "pick": pick,
        "random_bits": random_bits,
    }
    exec(_source(program, list(p.fields), p.given_bits.size > 0), namespace)
    run = njit(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")(namespace["run"])

    # One blank outcome stands for the time before the first step.
    fields = np.vstack([np.column_stack([column[0] for column in p.fields.values()]), np.zeros(len(p.fields))])
    walk = p.walk._replace(x=np.append(p.walk.x, U(0)), next=np.append(p.walk.next, U(0)))
    here, target = np.append(p.chain.rows("here"), 0).astype(U), p.task.dynamics.targets.ravel()
    settings = []
    for values in p.group.settings():
        known, rows = values | {"w": p.w0, "steps": p.steps}, []
        for variable in program.variables.values():
            start = known.get(variable.start, variable.start)
            rows.append(start * (np.eye(program.size) if variable.rank == 2 else np.ones((1, program.size))))
        settings.append((np.vstack(rows), np.array([known[key] for key in program.parameters], float)))
    reported = _first_rows(program)[program.leaves[program.reported][0]]

    def job():
        for key, start in zip(p.keys, p.starts):
            for initial, parameters in settings:
                state = initial.copy()
                run(walk, here, p.features[0], fields, target, state, parameters, key, start, p.given_bits, p.steps)
        return state[reported], None

    return job
