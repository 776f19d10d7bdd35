import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from autotune import TuningTask
from autotune.campaign import find_seed_parameters, list_tasks
from autotune.runner import find_fastest_set
from autotune.search import STRATEGIES, Search
from autotune.space import list_candidates


@dataclass(frozen=True)
class ModelParameters:
    width: int = 1
    height: int = 1
    stages: int = 1
    unroll: int = 1
    unused: int = 1

    VERSION: ClassVar = 1
    CHOICES: ClassVar = dict.fromkeys(("width", "height", "stages", "unroll", "unused"), (1, 2, 4, 8, 16))

    def fits_device(self, device):
        return self.width * self.height * self.stages <= 128

    def compute_rate(self):
        distances = np.log2([self.width / 8, self.height / 2, self.stages / 4, self.unroll / 4])
        return float(np.exp(-abs(distances) @ [0.2, 0.1, 0.1, 0.05]))


MODEL_TASK = TuningTask("model", ModelParameters(), None)


def test_candidates_are_the_default_and_the_feasible_sets(device):
    task = TuningTask("model", ModelParameters(unroll=8), None, is_feasible=lambda x: x.unroll < 4)
    default, *others = list_candidates(device, task)
    combinations = itertools.product(*ModelParameters.CHOICES.values())
    assert default == task.default
    assert others == [ModelParameters(*x) for x in combinations if np.prod(x[:3]) <= 128 and x[3] < 4]


def test_product_candidates_hold_the_blocks(device):
    shapes = [(size,) * 3 for size in (1, 5, 9, 13, 17, 23, 32)] + [(1, 32, 7), (13, 5, 13)]
    for task in list_tasks(device, shapes, ["auto"]).values():
        assert task.default.fits_device(device) and task.is_feasible(task.default)
        assert min(parameters.tile for parameters in list_candidates(device, task)) >= max(task.shape)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_seeds_are_proposed_first_and_no_set_is_repeated(device, strategy):
    space = list_candidates(device, MODEL_TASK)[:15]
    search = Search(space, [space[7], ModelParameters(3), space[0], space[7], space[3]], strategy)
    search.record_rate(space[0], 1.0)
    proposals = []
    while parameters := search.propose_set():
        proposals.append(parameters)
        search.record_rate(parameters, parameters.compute_rate() * (parameters.unused != 4))
    assert proposals[:2] == [space[7], space[3]]
    assert sorted(proposals, key=space.index) == space[1:]


def test_optuna_needs_under_half_the_trials_of_random_search(device):
    space = list_candidates(device, MODEL_TASK)

    def count_trials(seed):
        search = Search(space, [space[0]], "tpe", seed)
        for trial_count in itertools.count(1):
            parameters = search.propose_set()
            if parameters.compute_rate() == 1:
                return trial_count
            search.record_rate(parameters, parameters.compute_rate())

    random_mean = (len(space) + 1) / (5 + 1)  # to draw one of 5 optima without replacement
    assert np.mean([count_trials(seed) for seed in range(3)]) < random_mean / 2


def test_seeds_are_the_nearest_feasible_tuned_parameters(device, make_entry, make_parameters):
    near, far = make_parameters(24, 1), make_parameters(24, 2)
    entries = [
        make_entry(22, make_parameters(24, 3), model="another"),
        make_entry(16, make_parameters(16, 0)),
        make_entry(23, near),
        make_entry(24, near),
        make_entry(17, far),
    ]
    (task,) = list_tasks(device, [(22, 22, 22)], ["auto"]).values()
    assert find_seed_parameters(device, task, entries) == [near, far]


def test_timing_noise_does_not_displace_the_parameters_in_use():
    samples = np.random.default_rng(0).lognormal(0, 0.01, (300, 9, 4))
    assert np.mean([find_fastest_set(seconds) != 0 for seconds in samples]) < 0.03
    assert np.mean([find_fastest_set(seconds * [1, 0.9, 0.9, 1], 2) == 1 for seconds in samples]) > 0.97
    assert np.mean([find_fastest_set(seconds * [1, 1, 0.95, 0.97]) == 2 for seconds in samples]) > 0.97
