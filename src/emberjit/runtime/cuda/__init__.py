"""The part of a graph that is on GPUs, as *runs*: stretches of work with no host read in between.

scalars   CPU tensors of rank 0 become numbers
grouping  which calls make up each run
runs      a run as one call: compiled, checked against eager once, then launched
replays   a hot run as CUDA graphs
"""

from emberjit.runtime.cuda.planning import with_runs

__all__ = ["with_runs"]
