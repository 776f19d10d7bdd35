"""Models that score the candidates of a search, given the rates so far."""

from typing import Any

import numpy as np

STARTUP_TRIAL_COUNT = 5  # random trials before the Parzen estimator is used


class Sampler:
    """Random search. `coordinates[candidate, parameter]` is the index of the candidate's value."""

    def __init__(self, coordinates: np.ndarray, seed: int) -> None:
        self.coordinates, self.rng = coordinates, np.random.default_rng(seed)

    def compute_scores(self) -> np.ndarray:
        return self.rng.random(len(self.coordinates))

    def record_rate(self, index: int, rate: float) -> None:
        """Record the measured `rate` of the candidate `index`."""


class ParzenEstimator(Sampler):
    """Optuna's tree-structured Parzen estimator."""

    def __init__(self, coordinates: np.ndarray, seed: int) -> None:
        import optuna

        super().__init__(coordinates, seed)
        self.optuna = optuna
        self.distributions: dict[str, Any] = {
            str(axis): optuna.distributions.IntDistribution(0, max_index)
            for axis, max_index in enumerate(coordinates.max(axis=0).tolist())
        }
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=STARTUP_TRIAL_COUNT, seed=seed)
        self.study = optuna.create_study(direction="maximize", sampler=sampler)

    def compute_scores(self) -> np.ndarray:
        """Most proposals are infeasible or already tried, so the nearest candidates score highest."""
        trial = self.study.ask(self.distributions)
        self.study.tell(trial, state=self.optuna.trial.TrialState.FAIL)  # which the sampler ignores
        proposal = [trial.params[name] for name in self.distributions]
        return super().compute_scores() - abs(self.coordinates - proposal).sum(axis=1)

    def record_rate(self, index: int, rate: float) -> None:
        values = dict(zip(self.distributions, self.coordinates[index].tolist(), strict=True))
        self.study.add_trial(
            self.optuna.create_trial(params=values, distributions=self.distributions, value=rate)
        )
