"""The resources that a group of workers holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ActorResources:
    """The number of actors, and the CPUs, GPUs and concurrent tasks of each."""

    count: int
    cpus: float = 1
    gpus: float = 0
    max_concurrency: int = 1
