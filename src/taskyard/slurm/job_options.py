"""The options that `sbatch` and `srun` share, and how options from several sources are merged."""

import os
from collections.abc import Iterable

from taskyard.model.errors import BadInput
from taskyard.slurm.options import Given, Grammar

SUPPORTED = """
    D,chdir= C,constraint= cpus-per-gpu= c,cpus-per-task= d,dependency= e,error= x,exclude= exclusive? export=
    G,gpus= gpus-per-node= gpus-per-task= gres= H,hold  J,job-name= mem= mem-per-cpu= mem-per-gpu= mincpus=
    nice? w,nodelist= N,nodes= n,ntasks= ntasks-per-gpu= ntasks-per-node= tasks-per-node= open-mode= o,output=
    O,overcommit p,partition= priority= Q,quiet signal= test-only t,time= gpu-bind= b,begin= tmp=
"""
IGNORED = """
    A,account= acctg-freq= cluster-constraint= M,clusters= comment= contiguous S,core-spec= cores-per-socket=
    cpu-freq= delay-boot= m,distribution= B,extra-node-info= gpu-freq= gres-flags= hint=
    mcs-label= mem-bind= network= k,no-kill? ntasks-per-core= ntasks-per-socket= s,oversubscribe power=
    prefer= profile= q,qos= reservation= sockets-per-node= spread-job switches= thread-spec= threads-per-core=
    time-min= use-min-nodes v,verbose wckey=
"""
REFUSED = {
    "deadline=": "Use --time, or cancel the job when it is too late.",
    "bb= bbf= reboot propagate?": "Drop the option.",
    "container=": "Start the container in the command.",
    "gid= uid=": "Submit the job as that user.",
    "gpus-per-socket=": "Use --gpus.",
    "L,licenses=": "Give a worker `--resource NAME=N`, and use --gres=NAME:N.",
    "F,nodefile=": "Use --nodelist.",
}

# These ignored options are kept in variables of the job, so that `squeue` and `sacct` can show them.
KEPT = {"comment": "TASKYARD_SLURM_COMMENT", "wckey": "TASKYARD_SLURM_WCKEY"}

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_SAME = {"tasks-per-node": "ntasks-per-node", "cpu_bind": "cpu-bind"}
_ODD_VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "time": "TIMELIMIT"}


def from_environment(grammar: Grammar, prefix: str, names: str) -> list[tuple[str, str]]:
    """Return the options, among `names`, that are set by variables such as SBATCH_PARTITION."""
    found = []
    for name in names.split():
        variable = prefix + _ODD_VARIABLES.get(name, name.upper().replace("-", "_"))
        if (value := os.environ.get(variable)) is None:
            continue
        if grammar.takes[name] == "=":
            found += grammar.parse([f"--{name}={value}"])[0]
        elif value.lower() not in ("0", "no"):
            found += grammar.parse([f"--{name}"])[0]
    return found


def merged(*layers: Iterable[tuple[str, str]]) -> Given:
    """Merge layers of options. A later layer overrides an earlier one, even if it asks for memory by another option."""
    given: Given = {}
    for layer in layers:
        options: Given = {}
        for name, value in layer:
            if name in ("requeue", "no-requeue"):
                name, value = "requeue", "yes" if name == "requeue" else "no"
            options[_SAME.get(name, name)] = value
        if len(ways := [name for name in _MEMORY if name in options]) > 1:
            raise BadInput(f"--{ways[0]} and --{ways[1]} both say how much memory. Keep one.")
        given = {name: value for name, value in given.items() if not (ways and name in _MEMORY)} | options
    return given
