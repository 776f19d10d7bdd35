"""The electrostatic energy of electrons and ions together.

Each ion is the Gaussian charge whose potential is the long-range part of its pseudopotential. The
total charge is solved for on the grid; in a crystal, with a mean potential of zero. Then the ions'
interaction with themselves is removed, and that between overlapping ions is corrected to that of points.
"""

import numpy as np
from scipy.special import erfc

from blocksparse.backend import Device, DeviceArray
from lsdft.grids.uniform.hierarchy import HierarchySizes
from lsdft.grids.uniform.multigrid import Multigrid
from lsdft.grids.uniform.poisson import OpenPoisson, estimate_open_poisson_bytes
from lsdft.runtime.memory import Footprint
from lsdft.runtime.spillable import spillable
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.neighbor_list import Neighbours, find_neighbours
from lsdft.system.structure import System
from lsdft.terms.term import Contribution, Quantity, Term

ERFC_RANGE = 6.0  # erfc is 2e-17 here


def estimate_hartree_bytes(device: Device, system: System, grid_sizes: HierarchySizes) -> Footprint:
    """Return the footprint with the density, the total potential, the charge and its potential."""
    density_bytes, spin_count = grid_sizes.coefficient_bytes, len(system.electrons_by_spin)
    correction = Footprint()
    if not system.periodic.all():
        correction = estimate_open_poisson_bytes(device, system, grid_sizes.shapes[0])
    return Footprint(
        spillable=1.5 * density_bytes + correction.spillable,  # the ions, and the real Coulomb kernel
        temporary=(spin_count + 2) * density_bytes + max(correction.temporary, grid_sizes.transform_bytes),
        working=(2 * spin_count + 2.5) * density_bytes + max(correction.working, grid_sizes.transform_bytes),
    )


@spillable("_ions", "_coulomb", "_pair_gradients")
class Hartree(Term):
    name = "hartree"
    needs = frozenset({Quantity.DENSITY})

    def __init__(self, multigrid: Multigrid) -> None:
        system = multigrid.pair_list.system
        self._multigrid, self._grid = multigrid, multigrid.hierarchy.finest
        self._ions = multigrid.collocate_charges(system.valences, system.core_exponents)
        self._coulomb = self._grid.tabulate_kernel(lambda squares: 4 * np.pi / squares)
        self._open_poisson = None if system.periodic.all() else OpenPoisson(self._grid, system)
        self_energy = float(system.valences**2 @ np.sqrt(system.core_exponents / (2 * np.pi)))
        energy, self._ion_pairs, self._pair_gradients = _compute_overlap_correction(multigrid.device, system)
        self._ion_correction = system.ranks.sum(energy) - self_energy

    def _compute_charge(self, density: DeviceArray) -> DeviceArray:
        """Return the total charge density, with the electrons positive."""
        return sum(density[1:], density[0] - self._ions)

    def _solve_poisson(self, charge: DeviceArray) -> DeviceArray:
        potential = self._coulomb * charge
        if self._open_poisson:
            self._open_poisson.correct_potential(charge, potential)
        return potential

    def evaluate_energy(self, state: ElectronicState) -> Contribution:
        charge = self._compute_charge(state.density)
        potential = self._solve_poisson(charge)
        energy = 0.5 * self._grid.integrate_product(charge, potential) + self._ion_correction
        return Contribution(energy, potentials=[potential] * state.spin_count)

    def add_derivatives(self, state: ElectronicState, derivatives: Derivatives) -> None:
        multigrid, grid, system = self._multigrid, self._grid, self._multigrid.pair_list.system
        charge = self._compute_charge(state.density)
        potential = self._solve_poisson(charge)
        multigrid.differentiate_charges(-system.valences, system.core_exponents, potential, derivatives)
        pairs = self._ion_pairs
        derivatives.add_pairs(pairs.first, pairs.second, pairs.vectors, self._pair_gradients)
        if derivatives.with_strain:
            strain = 0.5 * grid.integrate_product(charge, potential) * np.eye(3)
            periodic = self._coulomb * charge
            strain += grid.integrate_gradients(periodic, periodic) / (4 * np.pi)
            if self._open_poisson:
                strain += self._open_poisson.compute_strain(charge)
            derivatives.add_replicated(strain)


def _compute_overlap_correction(device: Device, system: System) -> tuple[float, Neighbours, DeviceArray]:
    """Return this rank's point-charge energy minus the Gaussian one, its ion pairs, and their gradients."""
    variances = np.array([1 / kind.pseudopotential.core_exponent for kind in system.kinds])
    widths = np.sqrt(np.add.outer(variances, variances))
    pairs = find_neighbours(device, system, ERFC_RANGE * widths)
    first, second, vectors = map(device.to_host, (pairs.first, pairs.second, pairs.vectors))
    distances = np.linalg.norm(vectors, axis=1)
    charges = 0.5 * system.valences[first] * system.valences[second] * (distances > 0)
    distances[distances == 0] = 1.0
    x = distances / widths[system.kind_of_atom[first], system.kind_of_atom[second]]
    energies = charges * erfc(x) / distances
    radial = -(energies + charges * 2 / np.sqrt(np.pi) * x * np.exp(-x * x) / distances) / distances**2
    return float(energies.sum()), pairs, device.asarray(radial[:, None] * vectors)
