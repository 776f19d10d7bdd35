"""Runs one solver of NTPoly through its C interface; `functions.py` starts this under NTPoly's own mpirun.

    mpirun -n RANKS python benchmarks/ntpoly.py PREFIX DIRECTORY SOLVER THRESHOLD OCCUPIED HOMO LUMO

It reads binary files in DIRECTORY, writes `result` there, and prints the seconds of the solver alone.
"""

import ctypes
import sys
import time
from ctypes import byref, c_double, c_int

CONVERGENCE_FACTOR = 100  # times the threshold: its solvers then stop about where the error stops falling


def main(prefix, directory, solver, *numbers):
    threshold, occupied, homo, lumo = (c_double(float(number)) for number in numbers)
    mpi = ctypes.CDLL(f"{prefix}/lib/libmpi.so", ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(f"{prefix}/lib/libNTPolyWrapper.so")
    mpi.MPI_Init_thread(None, None, 2, byref(c_int()))
    world = byref(c_int.in_dll(mpi, "ompi_mpi_comm_world"))

    def call_wrapper(name, *arguments):
        getattr(library, f"{name}_wrp")(*map(byref, arguments))

    def construct(name, *arguments):
        handle = (c_int * 16)()
        call_wrapper(name, handle, *arguments)
        return handle

    def encode_path(name):
        path = f"{directory}/{name}".encode()
        return ctypes.create_string_buffer(path), c_int(len(path))

    call_wrapper("ConstructGlobalProcessGrid_onlyslice", c_int(mpi.MPI_Comm_c2f(world)), c_int(1))
    parameters = construct("ConstructSolverParameters")
    call_wrapper("SetParametersThreshold", parameters, threshold)
    call_wrapper("SetParametersConvergeDiff", parameters, c_double(CONVERGENCE_FACTOR * threshold.value))
    names = ["overlap"] if solver == "InverseSquareRoot" else ["hamiltonian", "inverse_sqrt"]
    inputs = [construct("ConstructMatrixFromBinary_ps", *encode_path(name)) for name in names]
    result = construct("ConstructEmptyMatrix_ps", c_int(1))
    if solver == "InverseSquareRoot":
        other_arguments = [result]
    else:
        other_arguments = [
            occupied,
            result,
            *([homo, lumo] if solver == "ScaleAndFold" else [c_double()]),
            c_double(),
        ]
    mpi.MPI_Barrier(world)
    start = time.perf_counter()
    call_wrapper(solver, *inputs, *other_arguments, parameters)
    mpi.MPI_Barrier(world)
    if library.GetGlobalIsRoot_wrp() & 1:
        print(time.perf_counter() - start)
    call_wrapper("WriteMatrixToBinary_ps", result, *encode_path("result"))
    mpi.MPI_Finalize()


if __name__ == "__main__":
    main(*sys.argv[1:])
