"""The lines with which `scontrol show` describes a job, a node or a partition, in Slurm's order."""

from collections.abc import Iterator

from taskyard.model.api import WorkerView
from taskyard.slurm import nodes, notation
from taskyard.slurm.fields import facts
from taskyard.slurm.nodes import Partition
from taskyard.slurm.notation import MIB, NULL, clock, moment, size
from taskyard.slurm.rows import Row


def job(row: Row, *, details: bool) -> Iterator[str]:
    """Yield the lines of a job's record. With `details`, they include what it has on each node."""
    job, asks = row.job, row.asks
    array = f" ArrayJobId={job.id} ArrayTaskId={row.members}" if row.indexes else ""
    throttle = f" ArrayTaskThrottle={job.max_running}" if row.indexes and job.max_running else ""
    uid, gid, group = facts.identity(job.user)
    eligible = moment(facts.eligible_at(row), "Unknown")
    yield f"JobId={row.raw_id}{array}{throttle} JobName={job.name}"
    yield f"UserId={job.user}({uid}) GroupId={group}({gid}) MCS_label=N/A"
    yield (
        f"Priority={asks.priority} Nice={-asks.priority} "
        f"Account={facts.account(row) or NULL} QOS={facts.qos(row) or NULL}"
    ) + (f" WCKey={key}" if (key := facts.wckey(row)) else "")
    yield f"JobState={row.state} Reason={row.reason} Dependency={facts.dependencies(row) or NULL}"
    yield (
        f"Requeue={facts.may_requeue(row):d} Restarts={row.restarts} BatchFlag={facts.is_batch(row):d} Reboot=0 "
        f"ExitCode={row.exit_code[0]}:{row.exit_code[1]}"
    )
    yield f"RunTime={clock(row.seconds)} TimeLimit={clock(asks.time)} TimeMin=N/A"
    yield f"SubmitTime={moment(job.submitted_at, '')} EligibleTime={eligible}"
    yield f"AccrueTime={eligible}"
    start, end = (moment(at, "Unknown") for at in (facts.starts_at(row), facts.ends_at(row)))
    yield f"StartTime={start} EndTime={end} Deadline=N/A"
    yield f"Partition={job.queue}"
    yield f"ReqNodeList={facts.hosts_of(row, asks.on) or NULL} ExcNodeList={facts.hosts_of(row, asks.avoid) or NULL}"
    yield f"NodeList={notation.host_list(row.hosts)}"
    yield from (f"BatchHost={host}" for host in row.hosts[:1])
    yield (
        f"NumNodes={row.nodes} NumCPUs={row.cpus:g} NumTasks={facts.tasks(row)} CPUs/Task={facts.cpus_per_task(row)} "
        "ReqB:S:C:T=0:0:*:*"
    )
    yield f"TRES={row.tres}"
    yield f"Socks/Node=* NtasksPerN:B:S:C={facts.tasks_per_node(row)}:0:*:* CoreSpec=*"
    if details:
        yield from _allocations(row)
    yield f"MinCPUsNode={asks.cpus:g} MinMemoryNode={size(asks.mem)} MinTmpDiskNode={size(asks.tmp)}"
    yield f"Features={facts.features(row) or NULL} DelayBoot=00:00:00"
    yield f"OverSubscribe=OK Contiguous=0 Licenses={NULL} Network={NULL}"
    yield f"Command={facts.command(row) or NULL}"
    yield f"WorkDir={job.cwd or NULL}"
    comment, cause = facts.comment(row), row.attempt.detail if row.attempt else ""
    optional = {
        "SystemComment": comment and cause,
        "Comment": comment or cause,
        "StdErr": facts.stderr(row),
        "StdIn": facts.stdin(row),
        "StdOut": facts.stdout(row),
        "TresPerNode": facts.gres(row),
    }
    yield from (f"{key}={value}" for key, value in optional.items() if value)


def _allocations(row: Row) -> Iterator[str]:
    """Yield a line for each of a job's nodes, with the memory and the GPUs that it has there."""
    for group in row.parts:
        if attempt := group.attempt:
            gpus = f"gpu:{len(attempt.gpus)}(IDX:{','.join(attempt.gpus)})" if attempt.gpus else ""
            yield f"  Nodes={group.host} CPU_IDs= Mem={(row.asks.mem or 0) // MIB} GRES={gpus}"


def step(row: Row) -> Iterator[str]:
    """Yield the lines of the one step that is on record for a running job, which is its script."""
    start = moment(row.started_at, "Unknown")
    yield f"StepId={row.id}.batch UserId={facts.identity(row.job.user)[0]} StartTime={start} TimeLimit=UNLIMITED"
    yield f"State={row.state} Partition={row.job.queue} NodeList={notation.host_list(row.hosts[:1])}"
    yield f"Nodes=1 CPUs={row.asks.cpus:g} Tasks=1 Name=batch Network={NULL}"


def node(node: WorkerView, partitions: list[str]) -> Iterator[str]:
    """Yield the lines of a node's record."""
    yield f"NodeName={node.host} CoresPerSocket=1"
    yield f"CPUAlloc={node.cpus_used:g} CPUEfctv={node.cpus:g} CPUTot={node.cpus:g} CPULoad={nodes.load(node):.2f}"
    yield f"AvailableFeatures={nodes.features(node)}"
    yield f"ActiveFeatures={nodes.features(node)}"
    yield f"Gres={nodes.gres(node)}"
    yield f"GresUsed={nodes.gres_used(node)}"
    yield f"NodeAddr={node.host} NodeHostName={node.host} Version={node.version or 'N/A'}"
    yield (
        f"RealMemory={node.mem // MIB} AllocMem={node.mem_used // MIB} FreeMem={nodes.free_megabytes(node)} "
        f"Sockets={node.cpus:g} Boards=1"
    )
    yield (
        f"State={'+'.join(nodes.state_and_flags(node)).upper()} ThreadsPerCore=1 TmpDisk={(node.tmp or 0) // MIB} "
        f"Weight=1 Owner={'N/A' if node.serves_all else node.user} MCS_label=N/A"
    )
    yield f"Partitions={','.join(partitions)}"
    yield f"CfgTRES={notation.tres(node.cpus, node.mem // MIB * MIB, gpus=len(node.gpus))}"
    yield f"AllocTRES={notation.tres(node.cpus_used, node.mem_used, gpus=nodes.gpus_used(node))}"
    if reason := nodes.reason(node):
        yield f"Reason={reason}" + (f" [{node.drain.by}@{moment(node.drain.at, '')}]" if node.drain else "")


def partition(partition: Partition) -> Iterator[str]:
    """Yield the lines of a partition's record."""
    queue, members = partition.queue, partition.nodes
    cpus, gpus = sum(node.cpus for node in members), sum(len(node.gpus) for node in members)
    default_time = clock(queue.default_time) if queue.default_time else "NONE"
    yield f"PartitionName={partition.name}"
    yield "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL"
    yield f"AllocNodes=ALL Default={'YES' if partition.is_default else 'NO'} QoS=N/A"
    yield f"DefaultTime={default_time} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO"
    yield f"MaxNodes=UNLIMITED MaxTime={clock(queue.max_time)} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED"
    yield f"Nodes={notation.host_list(node.host for node in members) or NULL}"
    yield f"PriorityJobFactor={queue.weight:g} PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO"
    yield "OverTimeLimit=NONE PreemptMode=OFF"
    yield f"State=UP TotalCPUs={cpus:g} TotalNodes={len(members)} SelectTypeParameters=NONE"
    yield f"JobDefaults={NULL}"
    yield f"DefMemPerNode={queue.default_mem // MIB if queue.default_mem else 'UNLIMITED'} MaxMemPerNode=UNLIMITED"
    yield f"TRES={notation.tres(cpus, sum(node.mem // MIB for node in members) * MIB, nodes=len(members), gpus=gpus)}"
