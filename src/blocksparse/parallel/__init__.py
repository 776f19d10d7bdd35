"""Communicators and block distributions. A serial run has one rank, and never initialises MPI."""

# ruff: noqa: F401
from .communicator import SERIAL, Communicator, get_communicator
from .distribution import Distribution
from .job import abort_job, exit_with_error, get_comm_or_exit, is_cuda_aware, launched_comm
from .partition import choose_grid, partition_points
