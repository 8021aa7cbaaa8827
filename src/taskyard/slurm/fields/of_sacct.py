"""The fields of `sacct` and `sstat`. Slurm measures each of a job's processes, and Taskyard each of its nodes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from taskyard.model.states import Cause
from taskyard.slurm import notation
from taskyard.slurm.fields import facts
from taskyard.slurm.fields.accounting_table import Bytes
from taskyard.slurm.notation import clock, moment
from taskyard.slurm.options import CLUSTER
from taskyard.slurm.rows import Row


class NodeUse(NamedTuple):
    """What a job has used on one of its nodes."""

    host: str
    amounts: dict[str, float]  # by Slurm's name for the resource: seconds for cpu, bytes for memory, and percent


class Record(NamedTuple):
    """One line of `sacct` or `sstat`."""

    row: Row
    nodes: list[NodeUse]  # with the peaks of memory
    present: list[NodeUse]  # with the memory that is in use now; for a job that has ended, the same as `nodes`


Value = Callable[[Record], object]
Fields = dict[str, tuple[int, Value]]
_RESOURCES = ("cpu", "gres/gpumem", "gres/gpuutil", "mem")
_INTERRUPTED = {Cause.EVICTED: "PREEMPTED", Cause.REQUEUED: "REQUEUED"}


def node_use(host: str, cpu: float | None, mem: int | None, gpu_percent: float | None, gpu_mem: int | None) -> NodeUse:
    """Collect those of a node's figures that have been measured."""
    figures = zip(_RESOURCES, (cpu, gpu_mem, gpu_percent, mem), strict=True)
    return NodeUse(host, {name: amount for name, amount in figures if amount is not None})


def record_of(row: Row) -> Record:
    """Return a row with the use that the server has recorded for it."""
    nodes = []
    for group in row.parts:
        if (attempt := group.attempt) and (use := attempt.usage):
            nodes.append(node_use(group.host, attempt.cpu_seconds, use.mem_bytes, use.gpu_percent, use.gpu_mem_bytes))
    return Record(row, nodes, nodes)


def total(record: Record, resource: str) -> float:
    """Return how much of a resource the job's nodes have used together."""
    return sum(node.amounts.get(resource, 0) for node in record.nodes)


def _figure(statistic: str, resource: str, record: Record) -> object:
    """Return a statistic of a resource over the nodes, such as `Ave` or `MaxNode`. It is empty without figures."""
    nodes = record.present if statistic in ("Ave", "Tot") else record.nodes
    amounts = {rank: node.amounts[resource] for rank, node in enumerate(nodes) if resource in node.amounts}
    if not amounts:
        return ""
    rank = (min if statistic.startswith("Min") else max)(amounts, key=amounts.__getitem__)
    if statistic.endswith(("Node", "Task")):
        return nodes[rank].host if statistic.endswith("Node") else rank
    whole = sum(amounts.values())
    amount = {"Ave": whole / len(amounts), "Tot": whole}.get(statistic, amounts[rank])
    return clock(amount) if resource == "cpu" else round(amount) if resource == "gres/gpuutil" else Bytes(amount)


def _tres_usage(statistic: str, record: Record) -> str:
    """Format a statistic of every resource that has been measured."""
    figures = ((name, _figure(statistic, name, record)) for name in _RESOURCES)
    texts = ((name, f"{value // 1024}K" if isinstance(value, Bytes) else value) for name, value in figures)
    return ",".join(f"{name}={text}" for name, text in texts if text != "")


def _without_data(widths: str) -> Fields:
    """Declare fields that are always empty, each written as NAME:WIDTH."""
    return {name: (int(width), lambda _: "") for name, width in (each.split(":") for each in widths.split())}


def _of_row(fields: dict[str, tuple[int, Callable[[Row], object]]]) -> Fields:
    """Declare fields that need only the row."""
    return {name: (width, partial(_apply_to_row, value)) for name, (width, value) in fields.items()}


def _apply_to_row(value: Callable[[Row], object], record: Record) -> object:
    return value(record.row)


def _use_fields() -> Iterator[tuple[str, tuple[int, Value]]]:
    """Yield the fields about the use of resources, which both commands have."""
    for statistic in ("Ave", "Max", "MaxNode", "MaxTask"):
        yield f"{statistic[:3]}RSS{statistic[3:]}", (10, partial(_figure, statistic, "mem"))
    for statistic in ("Ave", "Min", "MinNode", "MinTask"):
        yield f"{statistic[:3]}CPU{statistic[3:]}", (10, partial(_figure, statistic, "cpu"))
    for statistic in ("Ave", "Max", "MaxNode", "MaxTask", "Min", "MinNode", "MinTask", "Tot"):
        yield f"TRESUsageIn{statistic}", (11 + len(statistic), partial(_tres_usage, statistic))
        yield f"TRESUsageOut{statistic}", (12 + len(statistic), lambda _: "")


_SHARED = dict(_use_fields()) | _without_data("""
    AveCPUFreq:10 AveDiskRead:12 AveDiskWrite:12 AvePages:10 AveVMSize:10 ConsumedEnergy:14 ConsumedEnergyRaw:17
    MaxDiskRead:12 MaxDiskReadNode:15 MaxDiskReadTask:15 MaxDiskWrite:12 MaxDiskWriteNode:16 MaxDiskWriteTask:16
    MaxPages:8 MaxPagesNode:12 MaxPagesTask:14 MaxVMSize:10 MaxVMSizeNode:14 MaxVMSizeTask:14
    ReqCPUFreq:10 ReqCPUFreqGov:13 ReqCPUFreqMax:13 ReqCPUFreqMin:13
""")


def _cpus(row: Row) -> str:
    """Format the row's number of CPUs."""
    return f"{row.cpus:g}"


def _total_cpu(record: Record) -> str:
    """Format the CPU time that was used, with milliseconds if it is under an hour."""
    if 0 < (seconds := total(record, "cpu")) < 3600:
        return f"{int(seconds // 60):02}:{int(seconds % 60):02}.{int(seconds % 1 * 1000):03}"
    return clock(seconds)


def _raw_id(row: Row) -> int:
    """Return the row's JobIDRaw.

    In Slurm an array's last member has the id of the whole. Snakemake finds its arrays only by that.
    """
    return row.job.id if row.indexes and row.index == row.job.last_index else row.raw_id


def _exit_code(row: Row) -> str:
    """Format the row's exit as STATUS:SIGNAL."""
    return ":".join(map(str, row.exit_code))


def state(row: Row) -> str:
    """Return the row's state. That of an earlier attempt says what interrupted it."""
    if row.is_earlier and row.attempt and row.attempt.cause in _INTERRUPTED:
        return _INTERRUPTED[row.attempt.cause]
    return "RUNNING" if row.state == "COMPLETING" else row.state


def _waited_seconds(row: Row) -> int:
    """Return for how long the row waited while it was eligible."""
    return facts.waited_seconds(row, facts.eligible_at(row))


_WAITS: dict[str, Callable[[Row], object]] = {
    "": lambda row: clock(_waited_seconds(row)),
    "CPU": lambda row: clock(_waited_seconds(row) * row.cpus),
    "CPURAW": lambda row: int(_waited_seconds(row) * row.cpus),
}
SACCT_FIELDS: Fields = {
    **_SHARED,
    **_without_data("""
        AdminComment:15 AssocID:7 AveDiskRead:14 AveDiskWrite:14 BlockID:16 Container:19 DBIndex:-10 Extra:14 Flags:19
        Layout:9 Licenses:10 McsLabel:12 QOSRAW:6 ReqReservation:20 Reservation:20 ReservationId:8 SegmentSize:11
        SLUID:14 SubmitLine:20 Suspended:10 SystemCPU:10 UserCPU:10 WCKeyID:10
    """),
    "TotalCPU": (10, _total_cpu),
    **_of_row(
        {
            "Account": (10, facts.account),
            "AllocCPUS": (10, _cpus),
            "AllocNodes": (10, lambda row: row.nodes if row.started_at else 0),
            "AllocTRES": (10, lambda row: row.tres if row.started_at else ""),
            "Cluster": (10, lambda row: CLUSTER),
            "Comment": (14, facts.comment),
            "Constraints": (19, facts.features),
            "CPUTime": (10, lambda row: clock(row.seconds * row.cpus)),
            "CPUTimeRAW": (10, lambda row: int(row.seconds * row.cpus)),
            "DerivedExitCode": (15, _exit_code),
            "Elapsed": (10, lambda row: clock(row.seconds)),
            "ElapsedRaw": (10, lambda row: row.seconds),
            "Eligible": (19, lambda row: moment(facts.eligible_at(row), "Unknown")),
            "End": (19, lambda row: moment(row.ended_at, "Unknown")),
            "ExitCode": (8, _exit_code),
            "FailedNode": (10, lambda row: row.group.host if row.state == "NODE_FAIL" else ""),
            "GID": (6, lambda row: facts.identity(row.job.user)[1]),
            "Group": (9, lambda row: facts.identity(row.job.user)[2]),
            "JobID": (-12, lambda row: row.id),
            "JobIDRaw": (-12, _raw_id),
            "JobName": (10, lambda row: row.job.name),
            "NCPUS": (10, _cpus),
            "NNodes": (8, lambda row: row.nodes),
            "NodeList": (15, lambda row: notation.host_list(row.hosts) or "None assigned"),
            "NTasks": (8, facts.tasks),
            "Partition": (10, lambda row: row.job.queue),
            "Priority": (10, lambda row: row.asks.priority),
            "QOS": (10, facts.qos),
            "QOSREQ": (10, facts.qos),
            "Reason": (22, lambda row: row.reason),
            "ReqCPUS": (8, _cpus),
            "ReqMem": (10, lambda row: Bytes(row.asks.mem * row.nodes) if row.asks.mem else "0"),
            "ReqNodes": (8, lambda row: row.nodes),
            "ReqTRES": (10, lambda row: row.tres),
            "Restarts": (8, lambda row: row.restarts),
            "Start": (19, lambda row: moment(row.started_at, "Unknown")),
            "State": (10, state),
            "StdErr": (20, facts.stderr),
            "StdIn": (20, facts.stdin),
            "StdOut": (20, facts.stdout),
            "Submit": (19, lambda row: moment(row.job.submitted_at, "Unknown")),
            "SystemComment": (15, lambda row: row.attempt.detail if row.attempt else ""),
            "Timelimit": (10, lambda row: clock(row.asks.time)),
            "TimelimitRaw": (10, lambda row: -int(-row.asks.time // 60) if row.asks.time else "UNLIMITED"),
            "UID": (6, lambda row: facts.identity(row.job.user)[0]),
            "User": (9, lambda row: row.job.user),
            "WCKey": (10, facts.wckey),
            "WorkDir": (20, lambda row: row.job.cwd or ""),
            # Release 23.02 of Slurm renamed these.
            **{f"Resv{kind}" if kind else "Reserved": (10, value) for kind, value in _WAITS.items()},
            **{f"Planned{kind}": (10, value) for kind, value in _WAITS.items()},
        }
    ),
}
SSTAT_FIELDS: Fields = {
    **_SHARED,
    **_without_data("Pids:20"),
    "JobID": (-12, lambda record: f"{record.row.id}.batch"),
    "Nodelist": (20, lambda record: notation.host_list(record.row.hosts)),
    "NTasks": (8, lambda record: record.row.nodes),
}
# The fields that `sstat` prints by default, and `sacct --long` among others, in their order.
MEMORY_AND_CPU = """MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,
    MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks"""
FREQUENCIES = "AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov"
ENERGY_AND_DISK = """ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,
    MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite"""
TRES_IN = ",".join(name for name in _SHARED if name.startswith("TRESUsageIn"))
TRES_OUT = TRES_IN.replace("In", "Out")
