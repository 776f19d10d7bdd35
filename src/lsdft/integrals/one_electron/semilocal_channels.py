"""Matrix elements of the semilocal channels of effective core potentials.

On a radial grid the channels of one core are separable: V = T diag(signs) T^T, where T has the projections of
the nearby basis functions. Each rank computes the rows of its own blocks, so nothing is communicated.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from blocksparse.backend import Device, DeviceArray, HostArray
from lsdft.integrals.one_electron.radial_projections import ShellArrays, make_radial_grid, project_shells
from lsdft.integrals.one_electron.rotation import compute_frames, differentiate_frames
from lsdft.integrals.pattern import BlockPattern
from lsdft.runtime.memory import split_into_batches
from lsdft.system.core_potential import CorePotential, evaluate_channel
from lsdft.system.derivatives import Derivatives
from lsdft.system.structure import System

# A shell is neglected if its overlap with a core has decayed by exp(-MAX_DECAY - DECAY_PER_DEGREE l).
MAX_DECAY, DECAY_PER_DEGREE = 28.0, 1.5
MIN_RADIAL_EIGENVALUE = 1e-12  # Hartree
BYTES_PER_ELEMENT = 40  # of the temporary arrays, for each pair of functions


def _expand_ranges(counts: HostArray) -> tuple[HostArray, HostArray]:
    """Return the range and the index within it, for each element of consecutive ranges of `counts`."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _compress_radial_grid(
    device: Device, projections: DeviceArray, weights: HostArray
) -> tuple[DeviceArray, HostArray]:
    """Return the combinations of radial points that span the rows of `projections`, and their signs.

    Points with positive and negative `weights` are kept apart, which makes the error quadratic.
    """
    gram, bases = device.to_host(projections.T @ projections), []
    for mask in (weights > 0, weights < 0):
        roots = np.sqrt(abs(weights[mask]))
        eigenvalues, eigenvectors = np.linalg.eigh(roots[:, None] * gram[np.ix_(mask, mask)] * roots)
        bases.append(
            (np.eye(len(mask))[:, mask] * roots) @ eigenvectors[:, eigenvalues > MIN_RADIAL_EIGENVALUE]
        )
    return device.asarray(np.hstack(bases)), np.repeat([1.0, -1.0], [basis.shape[1] for basis in bases])


@dataclass(frozen=True)
class _Neighbourhood:
    """The shells near one core. The last four arrays run over their functions."""

    core: int
    potential: CorePotential
    atoms: HostArray
    vectors: HostArray  # from the core to `atoms`
    shell_indices: HostArray  # among the shells of all kinds
    shell_distances: HostArray
    function_shells: HostArray  # the index in `shell_indices`
    function_atoms: HostArray  # the index in `atoms`
    function_harmonics: HostArray  # l^2 + the index in the shell
    function_offsets: HostArray  # in the atom's block


class _Projector:
    """The factor T of one core, as `matrix`, with the `signs` of its columns."""

    def __init__(
        self, device: Device, shells: ShellArrays, near: _Neighbourhood, with_gradient: bool
    ) -> None:
        self._device, self._near, channels = device, near, near.potential.channels
        owners, indices = _expand_ranges(np.diff(shells.offsets)[near.shell_indices])
        exponents = shells.exponents[shells.offsets[near.shell_indices][owners] + indices]
        terms = [term for channel in channels for term in channel]
        radii, weights = make_radial_grid(terms, exponents, near.shell_distances[owners])
        projections = project_shells(
            device, shells, near.shell_indices, near.shell_distances, radii, len(channels), with_gradient
        )
        frames = compute_frames(near.vectors, max(int(shells.angular_momenta.max()), len(channels) - 1))
        gradients = [differentiate_frames(near.vectors, frames)] if with_gradient else []
        self._frames = device.asarray(np.concatenate([frames[:, None], *gradients], axis=1))
        self._radial_parts, signs, blocks = [], [], []
        function_shells = device.asarray(near.function_shells[:, None])
        for channel, channel_terms in enumerate(channels):
            values = projections[:, channel, :, : channel + 1].reshape(len(projections), -1, len(radii))
            basis, channel_signs = _compress_radial_grid(
                device, values[0], weights * evaluate_channel(channel_terms, radii)
            )
            rows = (channel + 1) * function_shells + abs(device.xp.arange(-channel, channel + 1))
            self._radial_parts.append((values @ basis)[:, rows])
            left, right = self._select_frames(channel, slice(1))
            blocks.append(((left * right)[:, 0] @ self._radial_parts[-1][0]).reshape(len(rows), -1))
            signs.append(np.tile(channel_signs, 2 * channel + 1))
        self.matrix, self.signs = device.xp.concatenate(blocks, axis=1), device.asarray(np.concatenate(signs))

    def _select_frames(self, channel: int, components: slice) -> tuple[DeviceArray, DeviceArray]:
        """Return the rotations of the functions and of the channel, as [function, component, harmonic, m]."""
        atoms, harmonics = map(
            self._device.asarray, (self._near.function_atoms, self._near.function_harmonics)
        )
        middle = self._frames.shape[3] // 2
        frames = self._frames[:, components, :, middle - channel : middle + channel + 1]
        return frames.swapaxes(1, 2)[atoms, harmonics][:, :, None], frames[
            :, :, channel**2 : (channel + 1) ** 2
        ][atoms]

    def contract_gradient(self, weights: DeviceArray) -> DeviceArray:
        """Return the gradient of sum(`weights` * `matrix`) by each function's position."""
        near, start = self._near, 0
        directions = near.vectors[near.function_atoms] / near.shell_distances[
            near.function_shells, None
        ].clip(1e-9)
        gradient = self._device.xp.zeros(directions.shape)
        for channel, (values, slopes) in enumerate(self._radial_parts):
            block, start = (
                weights[:, start : start + values[0].size].reshape(values.shape),
                start + values[0].size,
            )
            left, right = self._select_frames(channel, slice(4))
            couplings = left[:, :1] * right + left * right[:, :1]  # twice the value, and the gradient
            gradient += (couplings[:, 1:] * (block @ values.swapaxes(1, 2))[:, None]).sum(axis=(2, 3))
            radial = (couplings[:, 0] * (block @ slopes.swapaxes(1, 2))).sum(axis=(1, 2))
            gradient += 0.5 * radial[:, None] * self._device.asarray(directions)
        return gradient


class SemilocalChannels:
    """The sum of the semilocal channels of all atoms of a molecule, on the blocks of `pattern`."""

    def __init__(self, system: System, pattern: BlockPattern) -> None:
        self._system, self._pattern, self._device = system, pattern, pattern.device
        shells = [shell for kind in system.kinds for shell in kind.shells]
        self._shells = ShellArrays(
            np.array([shell.angular_momentum for shell in shells]),
            np.cumsum([0, *(len(shell.exponents) for shell in shells)]),
            np.concatenate([shell.exponents for shell in shells]),
            np.concatenate([shell.coefficients for shell in shells]),
        )
        self._kind_offsets = np.cumsum([0, *(len(kind.shells) for kind in system.kinds)])
        sizes = [np.array([shell.size for shell in kind.shells]) for kind in system.kinds]
        self._function_offsets = np.concatenate([x.cumsum() - x for x in sizes])

    def add_matrix(self, matrix: DeviceArray) -> None:
        """Add to the packed `matrix`."""
        for near, blocks in self._iterate_cores():
            projector = _Projector(self._device, self._shells, near, False)
            for rows, mask, indices in self._iterate_elements(near, blocks):
                matrix[indices] += ((projector.matrix[rows] * projector.signs) @ projector.matrix.T)[mask]

    def add_derivatives(self, weights: DeviceArray, derivatives: Derivatives) -> None:
        """Add the derivatives of the packed matrix dotted with `weights`."""
        device, xp = self._device, self._device.xp
        for near, blocks in self._iterate_cores():
            projector = _Projector(device, self._shells, near, True)
            product = xp.zeros(projector.matrix.shape)
            for rows, mask, indices in self._iterate_elements(near, blocks):
                dense = xp.zeros(mask.shape)
                dense[mask] = weights[indices]
                product[rows] += dense @ projector.matrix
                product += dense.T @ projector.matrix[rows]
            gradient = projector.contract_gradient(product * projector.signs)
            derivatives.add(device.asarray(near.atoms[near.function_atoms]), gradient)
            derivatives.add(device.asarray([near.core]), -gradient.sum(axis=0, keepdims=True))

    def _iterate_cores(self) -> Iterator[tuple[_Neighbourhood, HostArray]]:
        """Yield the cores that act on this rank's blocks, with the offsets plus 1 of the blocks near each."""
        system, pattern, shells = self._system, self._pattern, self._shells
        rows, cols, offsets = map(self._device.to_host, (pattern.rows, pattern.cols, pattern.offsets))
        blocks = csr_array((offsets[:-1] + 1, (rows, cols)), (system.n_atoms,) * 2)
        min_exponents = np.minimum.reduceat(shells.exponents, shells.offsets[:-1])
        max_decays, tree = MAX_DECAY + DECAY_PER_DEGREE * shells.angular_momenta, KDTree(system.positions)
        for index, kind in enumerate(system.kinds):
            if not ((potential := kind.core_potential) and potential.channels):
                continue
            exponent = min(term.exponent for channel in potential.channels for term in channel)
            cutoff_radii = np.sqrt(max_decays * (1 / min_exponents + 1 / exponent))
            for core in np.flatnonzero(system.kind_of_atom == index).tolist():
                atoms = np.array(tree.query_ball_point(system.positions[core], cutoff_radii.max()))
                if (local_blocks := blocks[atoms][:, atoms]).nnz:
                    yield self._select_shells(core, potential, atoms, cutoff_radii), local_blocks.toarray()

    def _select_shells(
        self, core: int, potential: CorePotential, atoms: HostArray, cutoff_radii: HostArray
    ) -> _Neighbourhood:
        kinds, positions = self._system.kind_of_atom[atoms], self._system.positions
        vectors = positions[atoms] - positions[core]
        owners, indices = _expand_ranges(np.diff(self._kind_offsets)[kinds])
        indices, distances = (
            indices + self._kind_offsets[kinds][owners],
            np.linalg.norm(vectors, axis=1)[owners],
        )
        owners, indices, distances = (
            x[distances < cutoff_radii[indices]] for x in (owners, indices, distances)
        )
        angular_momenta = self._shells.angular_momenta[indices]
        shells, components = _expand_ranges(2 * angular_momenta + 1)
        return _Neighbourhood(
            *(core, potential, atoms, vectors, indices, distances, shells, owners[shells]),
            function_harmonics=angular_momenta[shells] ** 2 + components,
            function_offsets=self._function_offsets[indices][shells] + components,
        )

    def _iterate_elements(
        self, near: _Neighbourhood, blocks: HostArray
    ) -> Iterator[tuple[DeviceArray, DeviceArray, DeviceArray]]:
        """Yield batches of functions, the mask of their stored elements, and the packed indices of those."""
        device = self._device
        local_functions = np.flatnonzero(blocks.any(axis=1)[near.function_atoms])
        sizes = self._pattern.col_sizes[near.atoms][near.function_atoms]
        atoms, offsets, widths = map(device.asarray, (near.function_atoms, near.function_offsets, sizes))
        starts = device.asarray(blocks[:, near.function_atoms])
        array_bytes = BYTES_PER_ELEMENT * len(local_functions) * len(atoms)
        for batch in split_into_batches(device, len(local_functions), array_bytes):
            rows = device.asarray(local_functions[batch])
            indices = starts[atoms[rows]]
            mask = indices > 0
            indices += offsets[rows, None] * widths
            indices += offsets - 1
            yield rows, mask, indices[mask]
