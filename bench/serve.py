"""What `compare` asks of the process of each checkout."""

from functools import cache

from bench import machine
from bench.workloads import BENCHMARKS


def greeting():
    return {"benchmarks": {name: each.is_quick for name, each in BENCHMARKS.items()}} | machine.provenance()


@cache
def warm_job(name):
    with machine.pinned(BENCHMARKS[name].cores):
        job = BENCHMARKS[name].prepare(1.0)
        job()
    return job


def timed_round(name):
    return machine.timed_round(warm_job(name), BENCHMARKS[name].cores)
