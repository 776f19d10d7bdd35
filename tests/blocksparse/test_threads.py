import os
import subprocess
import sys

NESTED = """
import threading
import numpy as np
from blocksparse.backend import parallel_for

visit_counts, barrier = np.zeros((3, 50), int), threading.Barrier(3)

def fill_row(row, _):
    barrier.wait()
    parallel_for(50, lambda start, stop: np.add.at(visit_counts[row], slice(start, stop), 1))

for _ in range(2):  # the second loop needs all threads again
    parallel_for(3, fill_row)
assert (visit_counts == 2).all()
"""


def test_a_nested_parallel_for_does_not_deadlock():
    """Runs in a subprocess, so that the timeout can end a deadlock."""
    subprocess.run(
        [sys.executable, "-c", NESTED], env=os.environ | {"OMP_NUM_THREADS": "3"}, timeout=60, check=True
    )
