import numpy as np

import fastgtd

GAIN = 0.5


def scaled_td(step, state):
    return GAIN * step.rho * step.td_error(state.w) * step.x


def fixed(reward=1):
    return fastgtd.Task("fixed", np.full((2, 2, 2), 0.5), reward, 0.9, target=[0.2, 0.8])


def drawn(seed):
    return fixed(seed + 1)


def resting():
    return fastgtd.Task("resting", np.full((3, 2, 3), 1 / 3), 1, 0.9, [[1, 0], [0, 1], [1, 1]], active=[[1, 1, 0]])
