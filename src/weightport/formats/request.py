"""What a reader is told besides the bytes."""

from dataclasses import dataclass

from weightport.storage.locations import Location


@dataclass(frozen=True)
class Request:
    """Read the file or folder at `location`; without `verify`, attach no checksums."""

    location: Location
    verify: bool = True
    from_nodes: bool = False
    is_shard: bool = False
