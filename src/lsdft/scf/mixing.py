"""The mixers' protocol, and Pulay mixing of densities: P. Pulay, Chem. Phys. Lett. 73, 393 (1980)."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from blocksparse.backend import Device, DeviceArray, HostArray, SpillableArray, get_array_device
from blocksparse.parallel import Communicator
from lsdft.discretization.base import stack_spins
from lsdft.grids.uniform.fft import Grid, Shape, get_coefficient_bytes
from lsdft.grids.uniform.hierarchy import GridHierarchy, HierarchySizes, get_max_wavenumbers
from lsdft.integrals.matrix import AOMatrix
from lsdft.runtime.memory import Footprint
from lsdft.runtime.spillable import spillable
from lsdft.scf.loop import Step, StepResult
from lsdft.scf.screening import Screening
from lsdft.state import ElectronicState
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System

DAMPING = 0.6
MIN_DAMPING = 0.2
DEPTH = 8
MAX_BACKTRACKS = 3
METAL_DEPTH = 40  # eigenvalues near mu cause many stiff modes, each of which takes one step
# Rydberg. Higher frequencies add little to a residual, and with a gap their response is small.
MIXED_CUTOFF = 70.0
TAU_MIXED_CUTOFF = 130.0  # tau has more weight at high frequencies
WORKING_COPIES = 6  # of the mixed vector, that a step makes
LOCAL_RESPONSE = 1.0  # Hartree bohr^3, about the size of the exchange-correlation kernel
TAU_RESPONSE = 0.1  # bohr^3 / Hartree, the same for the kinetic-energy density
# A metal screens wavenumbers below this (1/bohr), so they are damped: Kerker, Phys. Rev. B 23, 3082.
SCREENING_WAVENUMBER = 0.8
MIN_KERKER_FACTOR = 0.1  # insulators and vacuum screen less, and must still converge


class Mixer(Protocol):
    """Holds the input of the fixed-point iteration, whichever quantity that is, and proposes the next.

    With `uses_solver_weights`, the forces need the solver's energy-weighted density matrix.
    """

    uses_solver_weights: bool

    def get_residual_bound(self, eps_scf: float, for_forces: bool) -> float: ...

    def begin_step(self, state: ElectronicState, previous: Step | None) -> None:
        """Read the guess or the previous output from `state`, and call `state.release_arrays`."""
        ...

    def build_input_matrix(self, spin: int) -> AOMatrix:
        """Return a new Kohn-Sham matrix of the current input, for the solver."""
        ...

    def perturb_input(self, spin: int) -> None:
        """Split the degenerate eigenvalues of the input. Only called with Fock mixing."""
        return None

    def end_step(self, state: ElectronicState, previous: Step | None, residual_bound: float) -> StepResult:
        """Compute the output of the solver's new `state`, and from it the next input."""
        ...

    def compute_energies(self, state: ElectronicState, derivatives: Derivatives | None) -> dict[str, float]:
        """As in `Method`."""
        ...

    def build_final_matrix(self, spin: int) -> AOMatrix: ...

    def compute_deformation(self, state: ElectronicState) -> DeviceArray: ...


def _make_spillable(vector: DeviceArray) -> SpillableArray:
    return get_array_device(vector).make_spillable(vector)


class PulayMixer:
    """Proposes the next input of a fixed-point iteration from the last inputs and residuals.

    The history holds differences between steps. Their rounding errors shrink with them, so single
    precision is enough. Each rank passes its part of the vectors. `store` returns what keeps a vector
    until its `load`.
    """

    def __init__(
        self, ranks: Communicator, depth: int = DEPTH, store: Callable[[Any], Any] = _make_spillable
    ) -> None:
        self._ranks, self._depth, self._store = ranks, depth, store
        self._weights: list[float] = []
        self._last: tuple[SpillableArray, SpillableArray] | None = None
        self._proposal_changes: list[SpillableArray] = []
        self._residual_changes: list[SpillableArray] = []
        self._gram = np.zeros((0, 0))

    def propose_input(self, proposal: DeviceArray, residual: DeviceArray) -> DeviceArray:
        """Return the combination of this and earlier proposals that minimises the residual."""
        if self._last is not None:
            self._append_history(proposal - self._last[0].load(), residual - self._last[1].load())
        self._last = self._store(proposal), self._store(residual)
        if not self._residual_changes:
            return proposal
        overlaps = self._compute_overlaps(residual.astype(np.float32))
        self._weights = weights = np.linalg.lstsq(self._gram, overlaps, rcond=1e-6)[0].tolist()
        return proposal - sum(
            w * change.load() for w, change in zip(weights, self._proposal_changes, strict=True)
        )

    def forget_last_step(self) -> None:
        """Keep the history of changes for a map that has been shifted by a constant."""
        self._last = None

    def sample_history(self, indices: DeviceArray) -> tuple[HostArray, HostArray, HostArray]:
        """Return, at `indices`, the rows of changes of the proposal and the residual, and their minimum."""
        assert self._last
        proposals, residuals, (residual,) = (
            np.array([Device.to_host(x.load()[indices]) for x in vectors], float).reshape(
                len(vectors), len(indices)
            )
            for vectors in (self._proposal_changes, self._residual_changes, self._last[1:])
        )
        return proposals, residuals, residual - np.dot(self._weights, residuals)

    def _compute_overlaps(self, vector: DeviceArray) -> DeviceArray:
        return self._ranks.sum(
            np.array([float(change.load().dot(vector)) for change in self._residual_changes])
        )

    def _append_history(self, proposal_change: DeviceArray, residual_change: DeviceArray) -> None:
        norm = self._ranks.sum(float(residual_change.dot(residual_change))) ** 0.5
        if norm == 0:
            return
        if len(self._residual_changes) == self._depth:
            del self._proposal_changes[0], self._residual_changes[0]
            self._gram = self._gram[1:, 1:]
        residual_change = (residual_change / norm).astype(np.float32)
        self._proposal_changes.append(self._store((proposal_change / norm).astype(np.float32)))
        self._residual_changes.append(self._store(residual_change))
        self._gram = np.pad(self._gram, (0, 1))
        self._gram[-1] = self._gram[:, -1] = self._compute_overlaps(residual_change)


def estimate_pulay_bytes(proposal_bytes: float, residual_bytes: float, depth: int) -> Footprint:
    """Return the footprint of the last vectors in float64, and of `depth` changes in float32."""
    history = (1 + depth / 2) * (proposal_bytes + residual_bytes)
    return Footprint(spillable=history) + Footprint.for_operation(0.0, WORKING_COPIES * proposal_bytes)


def estimate_mixer_bytes(
    device: Device, system: System, hierarchy: HierarchySizes, is_metal: bool, uses_tau: bool = False
) -> Footprint:
    """Return the footprint of a `DensityMixer`. The SCF holds the input and the output density."""
    channel_count = len(system.electrons_by_spin) * (1 + uses_tau)
    ranks, shapes = system.ranks, hierarchy.shapes
    level = _get_mixed_level(get_max_wavenumbers(system.cell, shapes), uses_tau)
    coarse, finest = (
        channel_count * get_coefficient_bytes(shapes[level], ranks.size),
        channel_count * hierarchy.coefficient_bytes,
    )
    mixed = (
        finest if is_metal and _can_store_full_history(device, ranks, shapes[0], channel_count) else coarse
    )
    pulay = estimate_pulay_bytes(mixed, coarse, METAL_DEPTH if is_metal else DEPTH)
    factors = (coarse + mixed * (1 + is_metal)) / 2  # real: the weights, the taper and the damping
    factors += 0 if is_metal else coarse  # the last input that had a gap
    resident = Footprint(spillable=pulay.spillable + factors)
    copies = (
        1 + uses_tau
    )  # the next input, and with tau the joined output; the joined input replaces the input
    return resident + Footprint.for_operation(2 * finest, copies * finest + pulay.temporary)


@spillable("_weights", "_taper", "_damping", "_last_gapped_input")
class DensityMixer:
    """Mixes the density's low frequencies on a coarse grid, and takes the high ones from the output.

    In a metal it mixes all frequencies, if their history fits. Occupations near mu respond as 1 / kT, even
    to a d shell's high frequencies, so the low frequencies of an input would not determine its output.

    An input that closes the gap of an insulator has overshot: its output moves whole electrons across the
    system, outside the linear response regime. The mixer then backtracks, and halves its damping.

    Long waves that an insulator screens strongly get a smaller damping: see `Screening`.

    With `uses_tau`, a density has further channels for tau, as in `ElectronicState.join_fields`. They get the
    same damping: a meta-GGA is sensitive to the difference between tau and what the density implies.
    """

    def __init__(
        self,
        hierarchy: GridHierarchy,
        spin_count: int,
        is_metal: bool,
        is_moment_relaxed: bool = False,
        uses_tau: bool = False,
    ) -> None:
        level = _get_mixed_level(hierarchy.max_wavenumbers, uses_tau)
        self._coarse = grid = hierarchy.grids[level]
        self._pulay, xp = PulayMixer(grid.ranks, METAL_DEPTH if is_metal else DEPTH), grid.device.xp
        coulomb = grid.tabulate_kernel(lambda squares: 4 * np.pi / squares)
        local = grid.tabulate_kernel(lambda squares: LOCAL_RESPONSE)
        origin = _make_origin_mask(grid) * is_moment_relaxed  # the total moment
        metrics = [coulomb + local, local + LOCAL_RESPONSE * origin][:spin_count]
        if uses_tau:  # its integral is not conserved
            origin = _make_origin_mask(grid)
            metrics += [TAU_RESPONSE * (local / LOCAL_RESPONSE + origin)] * spin_count
        metric, self._spin_count = stack_spins(metrics), spin_count
        self._weights = (0.5 * grid.volume * grid.multiplicities * metric) ** 0.5
        self._taper: DeviceArray | float = 1.0
        if is_metal and _can_store_full_history(grid.device, grid.ranks, hierarchy.finest.shape, len(metric)):
            grid = hierarchy.finest
        else:  # a sharp edge would make the density ring in a vacuum
            edge = hierarchy.max_wavenumbers[level] ** 2
            self._taper = grid.tabulate_kernel(lambda squares: xp.exp(-3 * (squares / edge) ** 3)) + origin
        self._grid = grid
        self._screening = None if is_metal or uses_tau else Screening(grid, self._weights[0])
        self._damping: Any = DAMPING  # a number, or one for each wave
        self._last_gapped_input: DeviceArray | None = None
        self._last_gapped_populations = np.zeros(0)
        self._is_metal, self._backtrack_count = is_metal, 0
        if is_metal:
            screening = grid.tabulate_kernel(lambda squares: 1 / (1 + squares / SCREENING_WAVENUMBER**2))
            kerker = xp.maximum(1 - screening, MIN_KERKER_FACTOR)
            self._damping = DAMPING * stack_spins(
                [kerker, xp.ones_like(kerker)][:spin_count] * (1 + uses_tau)
            )

    def mix_densities(
        self,
        density_in: DeviceArray,
        density_out: DeviceArray,
        populations_in: NDArray[np.float64],
        populations_out: NDArray[np.float64],
        is_gap_closed: bool = False,
    ) -> tuple[DeviceArray, NDArray[np.float64], float]:
        """The next density and populations, and the residual's energy, which estimates the energy's error.

        The populations are replicated host vectors, in units in which the square of a change is its energy.
        """
        grid, device = self._grid, self._grid.device
        coarse_in, coarse_out = (
            self._rotate_spins(_restrict_spins(grid, x)) for x in (density_in, density_out)
        )
        residual, population_residual = coarse_out - coarse_in, populations_out - populations_in
        error = self._weights * _restrict_spins(self._coarse, residual)
        error = _join_vectors(device, error, population_residual / grid.ranks.size**0.5)
        residual_energy = grid.ranks.sum(float(error.dot(error)))
        if is_gap_closed and self._backtrack_count < MAX_BACKTRACKS:
            if self._last_gapped_input is not None:
                self._reduce_step_size()
                density_next = self._add_change(density_in, (self._last_gapped_input - coarse_in) / 2)
                return density_next, (self._last_gapped_populations + populations_in) / 2, residual_energy
            if not self._backtrack_count:
                self._reduce_step_size()
        if not (is_gap_closed or self._is_metal):
            self._last_gapped_input, self._last_gapped_populations = coarse_in, populations_in
        populations = populations_in + DAMPING * population_residual
        proposal = _join_vectors(device, coarse_in + self._damping * residual, populations)
        del coarse_in, residual
        vector, size = self._pulay.propose_input(proposal, error), 2 * coarse_out.size
        del proposal
        change = vector[:size].view(complex).reshape(coarse_out.shape) - coarse_out
        if screening := self._screening:
            history = self._pulay.sample_history(screening.indices)
            if (
                correction := screening.compute_correction(*history, self._damping, coarse_out[0])
            ) is not None:
                change[0] += correction
        return self._add_change(density_out, change), device.to_host(vector[size:]).copy(), residual_energy

    def forget_last_step(self) -> None:
        """Call it when a fixed part of the Hamiltonian changes."""
        self._pulay.forget_last_step()
        self._last_gapped_input = None

    def _reduce_step_size(self) -> None:
        """Halve the damping, and clear the history, whose proposals include the old damping."""
        self._backtrack_count += 1
        self._damping = max(self._damping / 2, MIN_DAMPING)
        self._pulay = PulayMixer(self._grid.ranks)

    def _add_change(self, density: DeviceArray, coarse_change: DeviceArray) -> DeviceArray:
        """Return a copy of `density`, plus a change of its total and magnetisation on the mixed grid."""
        density_next = density.copy()
        changes = self._rotate_spins(self._taper / self._spin_count * coarse_change)
        for change, channel in zip(changes, density_next, strict=True):
            self._grid.add_to_fine_grid(change, channel)
        return density_next

    def _rotate_spins(self, channels: DeviceArray) -> DeviceArray:
        """Return the sum and the difference of each pair of spin channels."""
        if self._spin_count == 1:
            return channels
        pairs = zip(channels[::2], channels[1::2], strict=True)
        return stack_spins([x for up, down in pairs for x in (up + down, up - down)])


def _make_origin_mask(grid: Grid) -> DeviceArray:
    """True at G = 0, on the rank that holds it."""
    x, y, z = (grid.device.asarray(axis == 0) for axis in grid.frequencies)
    return x[:, None, None] & y[:, None] & z


def _join_vectors(device: Device, coefficients: DeviceArray, populations: NDArray[np.float64]) -> DeviceArray:
    """Return one real vector on the device. Without populations, it is a view."""
    vector = coefficients.view(np.float64).ravel()
    return device.xp.concatenate([vector, device.asarray(populations)]) if len(populations) else vector


def _get_mixed_level(max_wavenumbers: NDArray[np.float64], uses_tau: bool) -> int:
    return max(0, int((max_wavenumbers**2 >= (TAU_MIXED_CUTOFF if uses_tau else MIXED_CUTOFF)).sum()) - 1)


def _can_store_full_history(device: Device, ranks: Communicator, shape: Shape, channel_count: int) -> bool:
    """Whether a metal's history of all frequencies fits in the workspace. It is the same on all ranks."""
    footprint = estimate_pulay_bytes(
        channel_count * get_coefficient_bytes(shape, ranks.size), 0.0, METAL_DEPTH
    )
    return not ranks.max(footprint.total_bytes - device.budget.get_workspace_bytes()) > 0


def _restrict_spins(grid: Grid, channels: DeviceArray) -> DeviceArray:
    return stack_spins([grid.restrict_coefficients(channel) for channel in channels])
