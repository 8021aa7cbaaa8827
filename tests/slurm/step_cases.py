"""The cases of MPI, `--multi-prog`, `--jobid` and `salloc` that are run on both Slurm and Taskyard. See `cases.py`."""

from pathlib import Path

_TOOLS = Path(__file__).parent / "tools"
_LINES = r"""'# all' '0 echo first %t' '3,1 echo odd %t %o' "* echo 'the %t rest' %t %o a\ b" """
_PROGRAMS = rf"printf '%s\n' {_LINES} > programs"
# The number of tasks on each node. Which node has the odd one depends, in Slurm, on what else runs there.
_COUNTS = "sh -c 'echo $SLURM_NODEID $SLURM_NTASKS' | sort | uniq -c | awk '{ print $1, $3 }' | sort"

STEPS = {
    "uneven tasks": (f"#!/bin/bash\necho $SLURM_NTASKS\nsrun {_COUNTS}\n", "sbatch -p gpu -N2 -n3 job.sh"),
    "srun of uneven tasks": f"srun -p gpu -N2 -n3 {_COUNTS}",
    "an MPI world": (
        f"#!/bin/bash\nmpicc.mpich '{_TOOLS}/world.c' -o world\nsrun --mpi=pmi2 ./world | sort\nrm world\n",
        "sbatch -n2 job.sh",
    ),
    "PMI 2 on two nodes": f"srun --mpi=pmi2 -p gpu -N2 --ntasks-per-node=2 python3 '{_TOOLS}/with_pmi2.py' x | sort",
    "several programs": f"{_PROGRAMS}; srun -n5 -l --multi-prog programs more | sort",
    "several programs in a step": f"{_PROGRAMS}; sbatch -p gpu -N2 -n4 --wrap 'srun -l --multi-prog programs | sort'",
    "as many tasks as programs": r"printf '0 echo a\\\nb\n1-2 echo %%o\n' > two; srun -l --multi-prog two | sort;"
    " sbatch -c3 --wrap 'srun -c1 -l --multi-prog two | sort'",
    "a step in another job": "j=$(sbatch --parsable -n2 -o none --wrap 'exec await go'); running $j; mkdir sub; cd sub;"
    " WORD=mine srun --jobid=$j sh -c 'echo $SLURM_JOB_ID $SLURM_PROCID $WORD $(pwd)'; touch ../go",
    "a step that names its own job": "sbatch --wrap 'srun --jobid $SLURM_JOB_ID printenv SLURM_STEP_ID'",
    "salloc": "salloc -n2 -J held sh -c 'vars > out; squeue -h -j $SLURM_JOB_ID -O BatchFlag;"
    " srun printenv SLURM_PROCID | sort'",
    "salloc on two nodes": f"salloc -p gpu -N2 -n3 srun {_COUNTS}",
    "salloc that fails": "salloc sh -c 'exit 4'",
    "salloc with no shell": "j=$(salloc --no-shell 2>&1 | grep -o 'Granted.*' | tr -dc 0-9);"
    " srun --jobid $j printenv SLURM_PROCID; scancel $j",
    "a member's own id": "sbatch -a 1-2 -o %a.out --wrap 'echo $((SLURM_JOB_ID < 2147483648))'",
}
