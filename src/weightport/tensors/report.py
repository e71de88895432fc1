"""What happened to every tensor."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """`loaded`, `missing`, `initialized` and `cast` hold target names; `unused` and `dropped` hold source names."""

    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    initialized: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    nbytes: int = 0
    """The size of the tensors that were written or loaded."""
    lossy: list[str] = field(default_factory=list)
    """What an inverse recipe could not restore or had to assume, a sentence each."""

    def __str__(self) -> str:
        groups = {
            kind: getattr(self, kind) for kind in ("loaded", "missing", "initialized", "cast", "unused", "dropped")
        }
        return ", ".join(f"{len(names):,} {group}" for group, names in groups.items() if names or group == "loaded")

    def __repr__(self) -> str:
        return f"<Report: {self}>"
