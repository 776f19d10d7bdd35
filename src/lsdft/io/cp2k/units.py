"""CP2K's unit names and their conversion factors. The first of each table is CP2K's default."""

import math

from ase import units

LENGTHS = {"ANGSTROM": 1.0, "BOHR": units.Bohr, "NM": 10.0, "PM": 0.01, "M": 1e10}
ATOMIC_LENGTHS = {"BOHR": units.Bohr} | LENGTHS
ANGLES = {"DEG": 1.0, "RAD": 180 / math.pi}
MASSES = {"AMU": 1.0}
CUTOFFS = {"RY": 1.0, "HARTREE": 2.0, "AU_E": 2.0, "EV": 1 / units.Rydberg}
ENERGIES = {**dict.fromkeys(("HARTREE", "AU_E"), units.Hartree), "EV": 1.0, "RY": units.Rydberg}
TEMPERATURES = {"K": 1.0, "K_E": 1.0, "EV": 1 / units.kB, "HARTREE": units.Hartree / units.kB}
TIMES = {"FS": 1.0, "PS": 1000.0, "AU_T": units.AUT / units.fs}
PRESSURES = {"BAR": 1e-4, "ATM": 1.01325e-4, "KBAR": 0.1, "PA": 1e-9, "MPA": 1e-3, "GPA": 1.0}
ATOMIC_VELOCITY = units.Bohr / units.AUT
VELOCITIES = dict.fromkeys(("AU_T^-1*BOHR", "BOHR*AU_T^-1"), ATOMIC_VELOCITY)
FORCES = {
    **dict.fromkeys(("BOHR^-1*HARTREE", "HARTREE*BOHR^-1", "HARTREE/BOHR"), units.Hartree / units.Bohr),
    **dict.fromkeys(("ANGSTROM^-1*EV", "EV*ANGSTROM^-1", "EV/ANGSTROM"), 1.0),
}
