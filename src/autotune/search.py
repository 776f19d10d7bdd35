"""Chooses the parameter set to try next."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .samplers import ParzenEstimator, Sampler

SAMPLERS = {"tpe": ParzenEstimator, "random": Sampler, "exhaustive": Sampler}
STRATEGIES = tuple(SAMPLERS)


class Search:
    """Proposes each candidate at most once: first the seeds, then those that the strategy ranks highest."""

    def __init__(self, candidates: Sequence[Any], seeds: Iterable[Any], strategy: str, seed: int = 0) -> None:
        self.candidates, self.is_adaptive = candidates, SAMPLERS[strategy] is not Sampler
        self.indices = {parameters: index for index, parameters in enumerate(candidates)}
        self.seeds = [self.indices[parameters] for parameters in seeds if parameters in self.indices]
        self.untried = np.ones(len(candidates), bool)
        # Each parameter is ordinal, so the sampler sees its index among the values that occur.
        columns = [
            np.unique([choices.index(getattr(x, name)) for x in candidates], return_inverse=True)[1]
            for name, choices in candidates[0].CHOICES.items()
        ]
        self.sampler = SAMPLERS[strategy](np.stack(columns, axis=1), seed)

    def propose_set(self) -> Any:
        """Return the next parameter set, or None if all have been proposed."""
        if not self.untried.any():
            return None
        index = next((index for index in self.seeds if self.untried[index]), None)
        if index is None:
            index = int(np.where(self.untried, self.sampler.compute_scores(), -np.inf).argmax())
        self.untried[index] = False
        return self.candidates[index]

    def record_rate(self, parameters: Any, gflops: float) -> None:
        """Record the rate of `parameters`, from this campaign or an earlier one. 0 means a failure."""
        if (index := self.indices.get(parameters)) is not None:
            self.untried[index] = False
            self.sampler.record_rate(index, gflops)
