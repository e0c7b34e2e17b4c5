"""Imported at interpreter start-up, so that subprocesses also have the simulated devices."""

from collectives import simulate_collectives
from launches import simulate_graphs
from operators import simulate_operators
from triton_kernels import simulate_triton

simulate_operators()
simulate_graphs()
simulate_triton()
simulate_collectives()
