"""Plots of a database: rates against the roofline, and the search history."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from blocksparse.multiply.tuning_records import PRODUCT, TunedParameters

from .records import Problem, Trial, TuningError

MAX_LABEL_COUNT = 10


def plot_report(trials: Sequence[Trial], entries: Sequence[TunedParameters]) -> Any:
    """Return a figure of the product, with a row of two panels per device, kernel version and precision."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise TuningError("a report needs Matplotlib: install the extra 'plot'") from error
    trials, entries = [x for x in trials if x.kernel == PRODUCT], [x for x in entries if x.kernel == PRODUCT]
    groups = sorted({record[:4] for records in (trials, entries) for record in records})
    if not groups:
        raise TuningError("there is nothing to plot yet: use `autotune run` first")
    figure = Figure(figsize=(12, 4.5 * len(groups)), layout="constrained")
    axes = figure.subplots(len(groups), 2, squeeze=False)
    for group, (rate_axes, history_axes) in zip(groups, axes, strict=True):
        _, model, version, precision = group
        rate_axes.set_title(f"{model}, kernel {version}, precision {precision}")
        _plot_rates(rate_axes, [entry for entry in entries if entry[:4] == group])
        _plot_history(history_axes, [trial for trial in trials if trial[:4] == group])
    return figure


def _plot_rates(axes: Any, entries: Sequence[TunedParameters]) -> None:
    axes.set(xlabel="block size, (m n k)$^{1/3}$", ylabel="GFLOP/s on the tuning workload", yscale="log")
    if not entries:
        return
    rows = [(np.cbrt(x.m * x.n * x.k), x.gflops, x.default_gflops, x.memory_roof) for x in entries]
    sizes, tuned_rates, default_rates, memory_roofs = np.transpose(sorted(rows))
    arithmetic_roof = max(entry.arithmetic_roof for entry in entries)
    axes.axhline(arithmetic_roof, color="grey", linestyle=":", label="dense BLAS")
    axes.plot(sizes, np.minimum(memory_roofs, arithmetic_roof), "k_-", label="roofline")
    axes.plot(sizes, default_rates, "x", color="C1", label="default")
    axes.plot(sizes, tuned_rates, "o", color="C0", fillstyle="none", label="tuned")
    axes.legend()


def _plot_history(axes: Any, trials: Sequence[Trial]) -> None:
    axes.set(title="Search history", xlabel="trial", ylabel="fraction of the best rate (0: failed)")
    searches = defaultdict(list)
    for trial in trials:
        searches[Problem.from_record(trial)].append(trial.gflops)
    for problem, rates in searches.items():
        trial_numbers, fractions = np.arange(1, len(rates) + 1), np.divide(rates, max(rates) or 1)
        (line,) = axes.step(trial_numbers, np.maximum.accumulate(fractions), where="post", label=str(problem))
        axes.plot(trial_numbers, fractions, ".", color=line.get_color(), alpha=0.4)
    if 0 < len(searches) <= MAX_LABEL_COUNT:
        axes.legend()
