"""The dipole moment from analytic integrals."""

import numpy as np

from blocksparse.backend import DeviceArray
from lsdft.integrals.one_electron.expansion import PairDensityTransform
from lsdft.integrals.one_electron.linear_potential import compute_linear_moments
from lsdft.integrals.shell_pairs import PrimitivePairList


def compute_dipole(pair_list: PrimitivePairList, density_matrix: DeviceArray) -> list[float]:
    """Return the dipole of the nuclei and the packed `density_matrix`, about the input frame's origin."""
    device, system, xp = pair_list.device, pair_list.system, pair_list.device.xp
    matrix, transform = pair_list.pattern.double_off_diagonal(density_matrix), PairDensityTransform(pair_list)
    positions, electron_moment = system.positions + system.origin, xp.zeros(3)
    for batch in pair_list.batches:
        polynomials = transform.expand_batch(batch, matrix)
        for axis, direction in enumerate(np.eye(3)):
            moments = compute_linear_moments(pair_list, batch, batch.degree, direction)
            electron_moment[axis] += (polynomials * moments).sum()
    return (system.valences @ positions - system.ranks.sum(device.to_host(electron_moment))).tolist()
