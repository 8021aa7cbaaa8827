"""The fields of `squeue`."""

from collections.abc import Callable
from math import inf

from taskyard.slurm import notation, rows
from taskyard.slurm.columns import Field, fixed
from taskyard.slurm.fields import facts
from taskyard.slurm.notation import NULL, duration, host_list, moment
from taskyard.slurm.options import CLUSTER
from taskyard.slurm.rows import Row

# The fields for which Taskyard has no data, under what Slurm prints for a job that has none.
_WITHOUT_DATA = {
    NULL: """admin_comment allocnodes=ALLOC_NODES burstbuffer=BURST_BUFFER burstbufferstate=BURST_BUFFER_STATE
        clusterfeature=CLUSTER_FEATURES container W,licenses mcslabel network prefer v,reservation Y,schednodes""",
    "N/A": """X,corespec=CORE_SPEC deadline hetjobid=HET_JOB_ID hetjobidset=HET_JOB_ID_SET hetjoboffset=HET_JOB_OFFSET
        lastschedeval=LAST_SCHED_EVAL ntpercore=NTASKS_PER_CORE ntpersocket=NTASKS_PER_SOCKET preempttime=PREEMPT_TIME
        resizetime=RESIZE_TIME segmentsize=SEGMENT_SIZE sluid tres-bind tres-freq tres-per-socket tres-per-step""",
    "NA": """origin originraw=ORIGIN_RAW siblingsactive=ACTIVE_SIBLINGS siblingsactiveraw=ACTIVE_SIBLINGS_RAW
        siblingsviable=VIABLE_SIBLINGS siblingsviableraw=VIABLE_SIBLINGS_RAW""",
    "0": """allocsid=ALLOC_SID associd=ASSOC_ID boardspernode=BOARDS_PER_NODE O,contiguous ntperboard=NTASKS_PER_BOARD
        reboot reqswitch=REQ_SWITCH sperboard=SOCKETS_PER_BOARD""",
    "0:00": "delayboot=DELAY_BOOT mintime=TIME_MIN wait4switch",
    "*": "I,cores=CORES_PER_SOCKET H,sockets=SOCKETS_PER_NODE J,threads=THREADS_PER_CORE",
    "*:*:*": "z,sct=S:C:T",
    "OK": "h,oversubscribe=OVER_SUBSCRIBE",
    "NotSet": "profile",
    "": "s,selectjobinfo= cronjob=CRON_JOB",
}


def _where_or_why(row: Row) -> str:
    """Return the NODELIST(REASON) column: the job's hosts, or why it waits or has failed."""
    return f"({row.reason})" if row.state == "PENDING" or row.reason != "None" else host_list(row.hosts)


def _or_null(fact: Callable[[Row], str]) -> Callable[[Row], str]:
    """Make a field's value from a fact that may be empty."""
    return lambda row: fact(row) or NULL


def _per_gpu(name: str) -> Callable[[Row], str]:
    """Make a field's value from a variable that has an amount of GPUs, or an amount for each."""
    return lambda row: f"gres:gpu:{amount}" if (amount := facts.variable(row, name)) else "N/A"


def _wait_status(row: Row) -> int:
    """Return the row's exit as the system call `wait` encodes it."""
    return row.exit_code[0] << 8 | row.exit_code[1]


FIELDS: list[Field[Row]] = [
    Field("i jobarrayid", "JOBID", lambda row: row.id),
    Field("A jobid", "JOBID", lambda row: row.raw_id),
    Field("F arrayjobid", "ARRAY_JOB_ID", lambda row: row.job.id),
    Field("K arraytaskid", "ARRAY_TASK_ID", lambda row: row.members or "N/A"),
    Field("j name", "NAME", lambda row: row.job.name),
    Field("u username", "USER", lambda row: row.job.user),
    Field("U userid", "UID", lambda row: facts.identity(row.job.user)[0] or NULL),
    Field("G groupid", "GROUP", lambda row: facts.identity(row.job.user)[1] or NULL),
    Field("g groupname", "GROUP", lambda row: facts.identity(row.job.user)[2] or NULL),
    Field("P partition", "PARTITION", lambda row: row.job.queue),
    Field("T state", "STATE", lambda row: row.state),
    Field("t statecompact", "ST", lambda row: rows.SHORT_STATES[row.state]),
    Field("r", "REASON", lambda row: row.reason),
    # PSI/J reads this field, and fails on a reason that it does not know.
    Field("reason", "REASON", lambda row: row.reason.replace("OutOfMemory", "NonZeroExitCode")),
    Field("R reasonlist", "NODELIST(REASON)", _where_or_why),
    Field("N nodelist", "NODELIST", lambda row: host_list(row.hosts)),
    Field("n reqnodes", "REQ_NODES", lambda row: facts.hosts_of(row, row.asks.on)),
    Field("x excnodes", "EXC_NODES", lambda row: facts.hosts_of(row, row.asks.avoid)),
    Field("B batchhost", "EXEC_HOST", lambda row: row.hosts[0] if row.hosts else "n/a"),
    Field("D numnodes", "NODES", lambda row: row.nodes),
    Field("maxnodes", "MAX_NODES", lambda row: row.nodes),
    Field("C numcpus", "CPUS", lambda row: f"{row.cpus:g}"),
    Field("maxcpus", "MAX_CPUS", lambda row: f"{row.cpus:g}"),
    Field("c mincpus", "MIN_CPUS", lambda row: f"{row.asks.cpus:g}"),
    Field("numtasks", "TASKS", facts.tasks),
    Field("cpus-per-task", "CPUS_PER_TASK", facts.cpus_per_task),
    Field("ntpernode", "NTASKS_PER_NODE", facts.tasks_per_node),
    Field("m minmemory", "MIN_MEMORY", lambda row: notation.size(row.asks.mem), key=lambda row: row.asks.mem or 0),
    Field("d mintmpdisk", "MIN_TMP_DISK", lambda row: notation.size(row.asks.tmp), key=lambda row: row.asks.tmp or 0),
    Field("b tres-per-node gres", "TRES_PER_NODE", lambda row: facts.gres(row) or "N/A"),
    Field("tres-per-job", "TRES_PER_JOB", _per_gpu("SLURM_GPUS")),
    Field("tres-per-task", "TRES_PER_TASK", _per_gpu("SLURM_GPUS_PER_TASK")),
    Field("cpus-per-tres", "CPUS_PER_TRES", _per_gpu("SLURM_CPUS_PER_GPU")),
    Field("mem-per-tres", "MEM_PER_TRES", _per_gpu("SLURM_MEM_PER_GPU")),
    Field("tres-alloc tres", "TRES_ALLOC", lambda row: row.tres),
    Field("f feature", "FEATURES", _or_null(facts.features)),
    Field("E dependency", "DEPENDENCY", _or_null(facts.dependencies)),
    Field("M timeused", "TIME", lambda row: duration(row.seconds)),
    Field("l timelimit", "TIME_LIMIT", lambda row: duration(row.asks.time), key=lambda row: row.asks.time or inf),
    Field("L timeleft", "TIME_LEFT", lambda row: duration(row.asks.time and row.asks.time - row.seconds)),
    Field("pendingtime", "PENDING_TIME", lambda row: facts.waited_seconds(row, row.job.submitted_at)),
    Field("V submittime", "SUBMIT_TIME", lambda row: moment(row.job.submitted_at, "N/A")),
    Field("eligibletime", "ELIGIBLE_TIME", lambda row: moment(facts.eligible_at(row), "N/A")),
    Field("accruetime", "ACCRUE_TIME", lambda row: moment(facts.eligible_at(row), "N/A")),
    Field(
        "S starttime",
        "START_TIME",
        lambda row: moment(facts.starts_at(row), "N/A"),
        key=lambda row: facts.starts_at(row) or inf,
    ),
    Field(
        "e endtime",
        "END_TIME",
        lambda row: moment(facts.ends_at(row), "N/A"),
        key=lambda row: facts.ends_at(row) or inf,
    ),
    Field("Q p prioritylong priority", "PRIORITY", lambda row: row.asks.priority, key=lambda row: row.asks.priority),
    Field("y nice", "NICE", lambda row: -row.asks.priority, key=lambda row: -row.asks.priority),
    Field("o command", "COMMAND", _or_null(facts.command)),
    Field("Z workdir", "WORK_DIR", lambda row: row.job.cwd or NULL),
    Field("stdin", "STDIN", _or_null(facts.stdin)),
    Field("stdout", "STDOUT", _or_null(facts.stdout)),
    Field("stderr", "STDERR", _or_null(facts.stderr)),
    Field("batchflag", "BATCH_FLAG", lambda row: int(facts.is_batch(row))),
    Field("requeue", "REQUEUE", lambda row: int(facts.may_requeue(row))),
    Field("exit_code", "EXIT_CODE", _wait_status),
    Field("derivedec", "DERIVED_EC", _wait_status),
    Field("restartcnt", "RESTART_COUNT", lambda row: row.restarts),
    Field("cluster", "CLUSTER", lambda row: CLUSTER),
    Field("a account", "ACCOUNT", _or_null(facts.account)),
    Field("q qos", "QOS", _or_null(facts.qos)),
    Field("k comment", "COMMENT", _or_null(facts.comment)),
    Field("w wckey", "WCKEY", _or_null(facts.wckey)),
    Field("system_comment", "SYSTEM_COMMENT", lambda row: (row.attempt and row.attempt.detail) or NULL),
    *fixed(_WITHOUT_DATA),
]

# A running job has one step on record, which is its script. These fields replace or add to those of the job.
STEP_FIELDS: list[Field[Row]] = [
    *FIELDS,
    Field("i stepid", "STEPID", lambda row: f"{row.id}.batch"),
    Field("j stepname", "NAME", lambda row: "batch"),
    Field("stepstate", "STATE", lambda row: row.state),
    Field("N nodes", "NODELIST", lambda row: host_list(row.hosts[:1])),
    *fixed({"1": "A,numtasks=TASKS", "N/A": "cpufreq=CPU_FREQ", NULL: "resvport=RESERVED_PORTS"}),
]
