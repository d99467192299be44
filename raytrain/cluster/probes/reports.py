"""The answers that `raytrain doctor` gets from a node."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProbeFailure:
    """The reason why a probe gave no answer."""

    reason: str
    silent: bool = False
    """Whether no answer came in time, as opposed to an error."""


@dataclass(frozen=True)
class StorageReport:
    """What a node could do with the job's storage."""

    shared: bool
    """Whether the node sees a file that the driver wrote. If not, it tries nothing else."""
    intact: bool = True
    """Whether it reads back what it wrote."""
    exclusive: bool = True
    """Whether it can create a new file, and is refused one that exists."""
    lent_keys: bool = False
    """Whether it has no credentials of its own for the store, and took the driver's."""
    lent_keys_expire: bool = False


@dataclass
class NodeReport:
    """The answers of one node. A field is None if the node was not asked."""

    name: str
    resources: dict[str, float]
    free: dict[str, float]
    versions: dict[str, str] | ProbeFailure | None = None
    cuda: str | ProbeFailure | None = None
    """The CUDA version that its torch was built for, which is None for a CPU build, or why torch does not load."""
    cards: list[tuple[str, str]] | ProbeFailure = field(default_factory=list)
    """The name and the driver's version of each GPU."""
    computes: bool | ProbeFailure | None = None
    """Whether one of its GPUs gave the right product."""
    storage: StorageReport | ProbeFailure | None = None
    all_reduce: float | ProbeFailure | None = None
    """The seconds that an all-reduce with the other nodes took."""

    @property
    def loads_torch(self) -> bool:
        return isinstance(self.versions, dict) and not isinstance(self.cuda, ProbeFailure)


@dataclass(frozen=True)
class AllReduce:
    """How the all-reduce was tried. Each node's report has the outcome."""

    backend: str
    ranks: int
    size_bytes: int
