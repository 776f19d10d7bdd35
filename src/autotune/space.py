"""The search space: the parameter sets that suit the device and the workload."""

import functools
import itertools
from typing import Any

from blocksparse.backend import Device
from blocksparse.multiply.tuning_task import TuningTask


def list_candidates(device: Device, task: TuningTask, max_count: int | None = None) -> list[Any]:
    """Return the feasible parameter sets, starting with the default."""
    parameter_type: Any = type(task.default)
    feasible_sets = filter(task.is_feasible, _list_device_sets(device, parameter_type))
    parameter_sets = itertools.chain([task.default], (x for x in feasible_sets if x != task.default))
    return list(itertools.islice(parameter_sets, max_count))


@functools.cache
def _list_device_sets(device: Device, parameter_type: Any) -> list[Any]:
    choices = parameter_type.CHOICES
    parameter_sets = (
        parameter_type(**dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    )
    return [parameters for parameters in parameter_sets if parameters.fits_device(device)]
