"""Put the server's use of its disk into words."""

from taskyard.model.api import DiskUse
from taskyard.model.units import format_size


def describe_disk_use(disk: DiskUse) -> str:
    """Return text such as "1.2G in use (database 200M, output 1G), 40G free". Empty parts are left out."""
    parts = {"database": disk.database, "output": disk.output, "large values": disk.values, "snapshots": disk.code}
    listed = ", ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
    return f"{format_size(disk.total)} in use ({listed}), {format_size(disk.free)} free"
