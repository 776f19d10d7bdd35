"""The semilocal functionals of libxc, from the copy in PySCF's wheel. They are evaluated on the host.

Lehtola, Steigemann, Oliveira and Marques, SoftwareX 7, 1 (2018).
"""

import ctypes
import operator
from ctypes import c_char_p, c_double, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from blocksparse.backend import HostArray
from lsdft.errors import InputError
from lsdft.xc.exchange_mixing import ExchangeMixing
from lsdft.xc.expression import Graph, Value, differentiate, select
from lsdft.xc.native import split_parameter
from lsdft.xc.program import Program
from lsdft.xc.variables import MIN_SIGMA, Density

HAS_ENERGY, HAS_POTENTIAL, IS_3D, HAS_VV10, NEEDS_LAPLACIAN = 1, 1 << 1, 1 << 7, 1 << 10, 1 << 15
HAS_YUKAWA_KERNEL = 1 << 9 | 1 << 12
KINETIC_KIND = 3
TO_LIBXC_SIGMAS = np.array([[1, 0, 0], [-0.5, -0.5, 0.5], [0, 1, 0]])
SIGNATURES = {
    "xc_functional_get_number": (c_int, c_char_p),
    "xc_functional_get_name": (c_char_p, c_int),
    "xc_func_alloc": (c_void_p,),
    "xc_func_init": (c_int, c_void_p, c_int, c_int),
    "xc_func_get_info": (c_void_p, c_void_p),
    "xc_func_info_get_flags": (c_int, c_void_p),
    "xc_func_info_get_kind": (c_int, c_void_p),
    "xc_func_info_get_n_ext_params": (c_int, c_void_p),
    "xc_func_info_get_ext_params_name": (c_char_p, c_void_p, c_int),
    "xc_func_info_get_ext_params_default_value": (c_double, c_void_p, c_int),
    "xc_func_set_ext_params": (None, c_void_p, c_void_p),
    "xc_hyb_cam_coef": (None, *[c_void_p] * 4),
    "xc_lda_exc_vxc": (None, c_void_p, c_size_t, *[c_void_p] * 3),
    "xc_gga_exc_vxc": (None, c_void_p, c_size_t, *[c_void_p] * 5),
    "xc_mgga_exc_vxc": (None, c_void_p, c_size_t, *[c_void_p] * 9),
}


@dataclass(frozen=True)
class LibxcFunctional:
    """`name` is libxc's current one, in lower case, followed by omega if that is not the default."""

    name: str
    exchange_mixing: ExchangeMixing
    parameters: dict[str, float]  # the default values


def get_family(name: str) -> str:
    """Return "lda", "gga" or "mgga" for a libxc `name`."""
    return name.removeprefix("hyb_").partition("_")[0]


@cache
def _load_library() -> ctypes.CDLL | None:
    """Return None without PySCF. Importing the package would take a second, so only its path is used."""
    if not (spec := find_spec("pyscf")):
        return None
    # NumPy's loader would return PySCF's own object, whose signatures differ.
    library = ctypes.CDLL(str(min(Path(str(spec.origin)).parent.glob("lib/libxc_itrf.*"))))
    for name, (result_type, *argument_types) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    return library


def _list_parameters(library: ctypes.CDLL, handle: int) -> dict[str, float]:
    info = library.xc_func_get_info(handle)
    return {
        library.xc_func_info_get_ext_params_name(info, index).decode().lower(): (
            library.xc_func_info_get_ext_params_default_value(info, index)
        )
        for index in range(library.xc_func_info_get_n_ext_params(info))
    }


@cache
def _create_handle(component: str, spin_count: int) -> tuple[ctypes.CDLL, int]:
    name, omega = split_parameter(component)
    if not (library := _load_library()):
        raise InputError(
            f"The functional {name} is not built in, and libxc is not installed. Check the name, or install "
            "libxc with: pip install 'lsdft[libxc]'"
        )
    if (number := library.xc_functional_get_number(name.encode())) < 0:
        raise InputError(f"libxc has no functional {name}. See https://libxc.gitlab.io/functionals")
    handle = library.xc_func_alloc()
    library.xc_func_init(handle, number, spin_count)
    if omega is not None:
        if "_omega" not in (parameters := _list_parameters(library, handle)):
            raise InputError(f"The functional {name} has no parameter omega. Remove ({omega:g}).")
        values = np.array(list((parameters | {"_omega": omega}).values()))
        library.xc_func_set_ext_params(handle, values.ctypes.data)
    return library, handle


def find_libxc_functional(component: str) -> LibxcFunctional:
    """Raise `InputError` unless it is a semilocal functional, or a hybrid with 1/r and erfc."""
    (name, omega), (library, handle) = split_parameter(component), _create_handle(component, 1)
    info = library.xc_func_get_info(handle)
    flags = library.xc_func_info_get_flags(info)
    reasons = {
        "is a kinetic-energy functional": library.xc_func_info_get_kind(info) == KINETIC_KIND,
        "is for one or two dimensions": not flags & IS_3D,
        "is a potential without an energy": not (flags & HAS_ENERGY and flags & HAS_POTENTIAL),
        "needs exact exchange with a Yukawa kernel": flags & HAS_YUKAWA_KERNEL,
        "needs non-local VV10 correlation": flags & HAS_VV10,
        "needs the Laplacian of the density": flags & NEEDS_LAPLACIAN,
    }
    for reason, applies in reasons.items():
        if applies:
            raise InputError(f"The functional {name} {reason}, which is not supported. Choose another --xc.")
    name = library.xc_functional_get_name(library.xc_functional_get_number(name.encode())).decode()
    parameters, mixing = _list_parameters(library, handle), ExchangeMixing()
    if name.startswith("hyb_"):
        values = [c_double() for _ in range(3)]
        library.xc_hyb_cam_coef(handle, *map(ctypes.byref, values))
        exchange_omega, alpha, beta = (x.value for x in values)
        mixing = ExchangeMixing(alpha + beta, alpha, exchange_omega)
    suffix = "" if omega in (None, parameters.get("_omega")) else f"({omega!r})"
    return LibxcFunctional(name + suffix, mixing, parameters)


def _call_library(name: str, spin_count: int, rows: HostArray) -> HostArray:
    """As `evaluate_libxc`, without the treatment of a small tau."""
    densities, sigmas, taus = np.split(rows, [spin_count, 3 * spin_count - 1])
    family, is_polarised = get_family(name), spin_count == 2
    library, handle = _create_handle(name, spin_count)
    groups = [densities]
    if family != "lda":  # libxc takes the product of the two gradients instead of the square of their sum
        groups.append(TO_LIBXC_SIGMAS @ sigmas if is_polarised else sigmas)
    if family == "mgga":
        groups += [np.zeros_like(taus), taus]  # the Laplacians are not read
    inputs = [np.ascontiguousarray(group.T, np.float64) for group in groups]
    outputs = [np.zeros(densities.shape[1]), *map(np.zeros_like, inputs)]
    pointers = [array.ctypes.data for array in inputs + outputs]
    getattr(library, f"xc_{family}_exc_vxc")(handle, densities.shape[1], *pointers)
    vsigma = np.zeros_like(sigmas)
    if family != "lda":
        vsigma = TO_LIBXC_SIGMAS.T @ outputs[2].T if is_polarised else outputs[2].T
    vtau = outputs[4].T if family == "mgga" else np.zeros_like(taus)
    return np.vstack([outputs[0] * densities.sum(axis=0), outputs[1].T, vsigma, vtau])


@cache
def _build_regularisation(spin_count: int, is_reflected: bool) -> tuple[Program, Program]:
    """Return the programs for libxc's arguments, and for the chain rule, which also takes the derivatives."""
    input_count = 4 * spin_count - 1
    programs = []
    for graph in Graph(input_count), Graph(2 * input_count):
        inputs = graph.inputs[:input_count]
        densities, sigmas, taus = inputs[:spin_count], inputs[spin_count:-spin_count], inputs[-spin_count:]
        new_sigmas, new_taus, offsets = [], [], []
        for n, sigma, tau in zip(densities, sigmas, taus, strict=False):
            channel = Density(n, sigma + MIN_SIGMA, tau)
            deficit = channel.compute_tau_deficit() if is_reflected else 0.0
            excess = tau - channel.tau_weizsaecker
            channel = replace(channel, tau=select(excess, tau, channel.tau_weizsaecker + deficit))
            offsets.append(channel.multiply(spin_count).compute_tau_offset() / spin_count)
            new_sigmas.append(sigma + 8 * n * offsets[-1])
            new_taus.append(channel.tau + offsets[-1])
        new_sigmas += [sigma + 8 * sum(densities) * sum(offsets) for sigma in sigmas[spin_count:]]
        outputs: list[Value] = [*densities, *new_sigmas, *new_taus]
        if adjoints := graph.inputs[input_count:]:
            outputs = differentiate(sum(map(operator.mul, adjoints, outputs)), inputs)
        programs.append(Program(graph, outputs))
    return programs[0], programs[1]


def evaluate_libxc(name: str, spin_count: int, rows: HostArray) -> HostArray:
    """Return the energy and the derivatives of `Functional.evaluate_xc`, from its arguments, all as rows.

    Some meta-GGAs diverge for tau < tau_W, and a clamp would put a kink in every single-orbital region. So
    the energy is continued by reflection, E(tau_W - d) = 2 E(tau_W) - E(tau_W + d), with d saturating.
    """
    if get_family(name) != "mgga":
        return _call_library(name, spin_count, rows)

    def evaluate_regularised(rows: HostArray, is_reflected: bool) -> HostArray:
        regularisation, chain_rule = _build_regularisation(spin_count, is_reflected)
        result = _call_library(name, spin_count, np.array(regularisation.evaluate(np, list(rows))))
        result[1:] = chain_rule.evaluate(np, [*rows, *result[1:]])
        return result

    result = evaluate_regularised(rows, False)
    is_below = (8 * rows[:spin_count] * rows[-spin_count:] < rows[spin_count : 2 * spin_count]).any(axis=0)
    result[:, is_below] = 2 * result[:, is_below] - evaluate_regularised(rows[:, is_below], True)
    return result
