"""Per-kind overrides of the basis set and the pseudopotential, and ghost atoms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lsdft.errors import InputError

if TYPE_CHECKING:
    from ase import Atoms


@dataclass(frozen=True)
class InlineFile:
    """The text of a parameter file that is not on disk. `description` replaces its path in errors."""

    text: str
    description: str

    def __str__(self) -> str:
        return self.description


@dataclass(frozen=True)
class KindChoice:
    """`name` is an element or a label in `atoms.arrays["kind"]`. None fields default to `Settings`.

    A `ghost` has only its basis functions. `basis_text` and `pseudo_text` replace the files with their
    content, in CP2K's format. `admm` applies unless that of `Settings` is "off"; here "off" selects the
    orbital basis set.
    """

    name: str = ""
    basis: str | None = None
    pseudopotential: str | None = None
    basis_file: Path | None = None
    pseudo_file: Path | None = None
    ghost: bool = False
    basis_text: str | None = None
    pseudo_text: str | None = None
    admm: str | None = None
    admm_file: Path | None = None

    @property
    def basis_source(self) -> Path | InlineFile | None:
        return InlineFile(self.basis_text, "basis_text") if self.basis_text else self.basis_file

    @property
    def pseudo_source(self) -> Path | InlineFile | None:
        return InlineFile(self.pseudo_text, "pseudo_text") if self.pseudo_text else self.pseudo_file


def normalise_kind_choices(kinds: Mapping[str, Any] | Iterable[KindChoice]) -> tuple[KindChoice, ...]:
    """Return `kinds` with upper-case names and `Path` files. A mapping is from names to the other fields."""
    try:
        if isinstance(kinds, Mapping):
            kinds = [KindChoice(name, **keywords) for name, keywords in kinds.items()]
        choices = tuple(
            replace(
                kind,
                name=kind.name.upper(),
                basis_file=kind.basis_file and Path(kind.basis_file),
                pseudo_file=kind.pseudo_file and Path(kind.pseudo_file),
                admm_file=kind.admm_file and Path(kind.admm_file),
            )
            for kind in kinds
        )
    except (TypeError, AttributeError) as error:
        raise InputError(
            f"kinds is {kinds!r:.80}. Give a mapping such as {{'O': {{'basis': 'TZV2P-GTH'}}}}, with "
            f"any of the keys {', '.join(field.name for field in fields(KindChoice)[1:])}."
        ) from error
    for choice in choices:
        if choice.ghost not in (True, False):
            raise InputError(f"ghost is {choice.ghost!r:.40} for the kind {choice.name}. Give true or false.")
        for text_key in ("basis_text", "pseudo_text", "admm"):
            if not isinstance(getattr(choice, text_key), str | None):
                raise InputError(f"{text_key} of the kind {choice.name} must be a string.")
    return choices


def assign_kind_choices(
    atoms: "Atoms", choices: tuple[KindChoice, ...], is_ghost: NDArray[np.bool_] | None = None
) -> tuple[list[tuple[str, KindChoice]], NDArray[np.int64]]:
    """Return the distinct (element, choice) pairs and each atom's index. Labels override elements.

    The atoms in the mask `is_ghost` get the ghost version of their choice.
    """
    from ase.data import atomic_numbers

    symbols = atoms.get_chemical_symbols()
    labels = np.char.upper(np.asarray(atoms.arrays.get("kind", symbols), str)).tolist()
    overrides = {choice.name: replace(choice, name="") for choice in choices}
    for name in overrides.keys() - labels:
        if name.capitalize() not in atomic_numbers:
            raise InputError(f"The kind {name} is neither an element nor an atom's label. Check its name.")
    flags = [False] * len(atoms) if is_ghost is None else is_ghost.tolist()
    keys, kind_by_key = list(zip(symbols, labels, flags, strict=True)), {}
    for symbol, label, flag in sorted(set(keys)):
        choice = overrides.get(label) or overrides.get(symbol.upper()) or KindChoice()
        kind_by_key[symbol, label, flag] = symbol, replace(choice, ghost=flag or choice.ghost)
    unique_kinds = list(dict.fromkeys(kind_by_key.values()))
    index_by_key = {key: unique_kinds.index(kind) for key, kind in kind_by_key.items()}
    return unique_kinds, np.array([index_by_key[key] for key in keys])
