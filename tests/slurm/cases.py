"""What is run on both Slurm and Taskyard. Each case is a line for bash, in an empty folder.

`vars` prints the SLURM_ variables. `await` waits for a file, and `running` until the scheduler knows that a job runs.
A case that is a pair has its script, `job.sh`, first.
"""

from tests.slurm.step_cases import STEPS


def script(*directives, body="vars", then="sbatch job.sh"):
    return "\n".join(["#!/bin/bash", *directives, body, ""]), then


def headed(*options, **more):
    return script(*(f"#SBATCH {option}" for option in options), **more)


_ASKS = "squeue -h -j $SLURM_JOB_ID -o '%j %l %m %C %D'"
_ARRAY = "vars; echo $SLURM_ARRAY_TASK_ID"

_SEEN = "sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID ${CUDA_VISIBLE_DEVICES:-none}' | sort"

_SLEEPER = "sbatch --parsable -o none --wrap 'touch up; exec sleep 300'"
_HELD = "sbatch --parsable -H --wrap true"
_WHERE = "--wrap 'echo $SLURMD_NODENAME | tr a-z A-Z'"  # in capitals, which are compared
# The fields of `squeue --Format`, less those in which the two differ on purpose or by chance.
_SQUEUE_FIELDS = """
    Account admin_comment ArrayJobID ArrayTaskID AssocID BatchFlag BatchHost BoardsPerNode BurstBuffer BurstBufferState
    ClusterFeature Command Comment Contiguous Container Cores CoreSpec cpus-per-task cpus-per-tres Deadline DelayBoot
    Dependency EligibleTime exit_code Feature GroupID GroupName HetJobID HetJobIDSet HetJobOffset JobArrayID JobID
    Licenses MaxNodes MCSLabel mem-per-tres MinMemory MinTime MinTmpDisk Name Network Nice NodeList NTPerBoard NTPerCore
    NTPerNode NTPerSocket NumCPUs NumNodes NumTasks Origin OriginRaw OverSubscribe Partition PreemptTime Prefer Profile
    QOS Reason ReasonList Reboot ReqNodes ReqSwitch Requeue Reservation ResizeTime RestartCnt SchedNodes SCT
    SelectJobInfo SiblingsActive SiblingsActiveRaw SiblingsViable Sockets SPerBoard StartTime State StateCompact STDERR
    STDIN STDOUT SubmitTime system_comment Threads TimeLimit tres-bind tres-freq tres-per-job tres-per-node
    tres-per-socket tres-per-task UserID UserName Wait4Switch WCKey WorkDir"""
_SINFO_FIELDS = """
    AllocMem AllocNodes Available Cluster Comment Cores CPUs CPUsState DefaultTime Extra Gres GresUsed Groups
    MaxCPUsPerNode NodeAI NodeAIOT NodeList Nodes OverSubscribe Partition PartitionName PreemptMode PriorityJobFactor
    PriorityTier Reason Root Size SocketCoreThread Sockets StateCompact StateLong StateComplete Threads Time TimeStamp
    User UserLong Weight"""
_JOB_KEYS = """JobId JobName UserId GroupId Nice Account QOS JobState Reason Dependency Requeue Restarts BatchFlag
    ExitCode TimeLimit EligibleTime StartTime Partition ExcNodeList NumCPUs NumTasks CPUs/Task MinMemoryNode
    MinTmpDiskNode Features Command WorkDir Comment StdErr StdIn StdOut TresPerNode"""


def each_field(command, names):
    """A command that prints these fields of a table, with each heading or value on a line of its own."""
    return f"{command} -O '{','.join(f'{name}:0|' for name in names.split())}' | tr '|' '\\n' | timeless"


def keys_of(command, names):
    """A command that prints these keys of a record of `scontrol show`."""
    return f"{command} | tr ' ' '\\n' | grep -E '^({'|'.join(names.split())})=' | timeless"


ALIKE = {
    # First, since Slurm checks time limits only every 30 seconds
    "a time limit": f"j=$({_SLEEPER} -t 1); await up; running $j; scontrol update JobId=$j EndTime=now+2",
    # Scripts
    "no directives": script(),
    "a typical head": headed(
        "--job-name=fit          # name of the job",
        "--nodes=1               # it's one node",
        "--ntasks-per-node=1     # one task per node",
        "--cpus-per-task=2",
        "--hint=nomultithread    # physical cores",
        "--time=01:30:00         # (HH:MM:SS)",
        "--output=%x-%j.out",
        "--error=%x-%j.err",
        "--account=abc@cpu",
        "--mail-type=END,FAIL",
        "--mail-user=someone@example.org",
        body=f"vars; {_ASKS}; echo oops >&2",
    ),
    "values after a space": headed("--job-name spaced", "--time 90", "--mem 2G", "--partition long", body=_ASKS),
    "short options": headed(
        "-J short", "-N 1", "-n 2", "-c 2", "-t 1-12:30", "-o o.%J", "-p long", body=f"vars; {_ASKS}"
    ),
    "short options, joined": headed("-Jjoined -n2 -t5:30", body=f"vars; {_ASKS}"),
    "abbreviations": headed("--job=brief", "--part=long", "--out=brief.log"),
    "quotes": headed('--job-name="two words"', "--output='a b#c.%j'", body="echo $SLURM_JOB_NAME"),
    "a comment with no space": headed("-J one#two", body=_ASKS),
    "escapes": headed(r'-J a\#b"c d"\"', body='echo "$SLURM_JOB_NAME"'),
    "nothing is expanded": headed("-J $USER`id`", "-o $HOME.%x", body='echo "$SLURM_JOB_NAME"'),
    "braces": headed("-J {job}{}", "-o {index}-{%j}-%x", "-a 1", body='echo "$@"', then="sbatch job.sh {} {index}"),
    "tabs": script("#SBATCH\t-J\ttabbed\t", body=_ASKS),
    "blank lines and comments between": script("", "# first", "#SBATCH -J a", "  # second", " ", "#SBATCH -c 2"),
    "directives that are comments": script("##SBATCH -c 2", "# SBATCH -c 2", " #SBATCH -c 2", "true", "#SBATCH -c 2"),
    "the last directive wins": headed("-J first", "-J second", body=_ASKS),
    "the command line wins": headed("-J script", "-t 5", body=_ASKS, then="SBATCH_JOB_NAME=env sbatch -J typed job.sh"),
    "the environment wins": headed("-t 5", body=_ASKS, then="SBATCH_TIMELIMIT=7 SBATCH_PARTITION=long sbatch job.sh"),
    "arguments": script(body='printf "[%s]" "$@"', then="sbatch job.sh 'a b' -c 2 ''"),
    "a script on stdin": headed("-c 2", "-J piped", then="sbatch < job.sh"),
    "a script that is deleted": script(
        body="echo kept", then="j=$(sbatch -H --parsable job.sh); rm job.sh; scontrol release $j"
    ),
    "another interpreter": ('#!/usr/bin/awk -f\n#SBATCH -J awk\nBEGIN { print "awk" }\n', "sbatch job.sh"),
    "an option for the shell": ("#!/bin/sh -e\nfalse\necho on\n", "sbatch job.sh"),
    "wrap": "sbatch --wrap 'vars; echo $0 | grep -c /'",
    # Times and sizes
    **{f"time {each}": headed(f"--time={each}", body=_ASKS) for each in ("0:10:0", "2:01", "2-3", "1-2:3:4", "0")},
    **{
        f"memory {each}": headed(f"--mem={each}", body=f"vars; {_ASKS}")
        for each in ("1g", "1GB", "954M", "1500", "200001K")
    },
    "memory for each CPU": headed("--mem-per-cpu=200M", "-n 2", "-c 2"),
    "a range of nodes": headed("--nodes=1-4", "--ntasks=1"),
    "tasks for each node": headed("--ntasks-per-node=3"),
    "this node": "sbatch -w $(sinfo -h -p long -o %N) --wrap 'scontrol show hostnames'",
    # GPUs, and several nodes
    **{
        f"GPUs by {each}": headed("-p gpu", each, body=f"vars; srun {_SEEN}")
        for each in ("--gres=gpu:2", "-G2 --cpus-per-gpu=2", "-n2 --gpus-per-task=1", "-N1 -G2 --ntasks-per-gpu=2")
    },
    "bound GPUs": headed("-p gpu -N1 -n2 --gres=gpu:2", body=f"srun --gpu-bind=single:1 {_SEEN}"),
    "two nodes": headed(
        "-p gpu --nodes=2 --ntasks-per-node=2 --gpus-per-node=2",
        body=f"vars; srun {_SEEN}; srun -o %t.out vars;"
        " srun -N1 -n1 -w $(scontrol show hostnames | tail -1) -o one vars",
    ),
    "two nodes, of which one fails": headed("-p gpu -N2", body="srun sh -c 'exit $((SLURM_PROCID * 3))' 2> /dev/null"),
    # Features, disks and times to begin
    **{f"constraint {each}": f"sbatch -p gpu -C '{each}' {_WHERE}" for each in ("a100|t4", "[h100|t4]", "h100&ssd")},
    "constraints apply from left to right": f"sbatch -p gpu -C 'a100|h100&ssd' {_WHERE}",
    "a constraint with parentheses": f"sbatch -p gpu -x west -C '(h100&ssd)|a100' {_WHERE}",
    "a choice for two nodes": "sbatch -p gpu -N2 -C 'a100|h100' --wrap 'echo $SLURM_NNODES'",
    "temporary disk": "sbatch -p gpu --tmp=20M --wrap 'squeue -h -j $SLURM_JOB_ID -o %d'",
    "begin soon": 't=$(date +%s); sbatch --begin=now+4 --wrap "test \\$(date +%s) -ge $((t + 4))"',
    "begin later": "j=$(sbatch --parsable -b 2040-03-01T22:00 --wrap true);"
    " until squeue -h -j $j -o %r | grep -q BeginTime; do sleep 0.2; done;"
    " squeue --start -j $j -o '%i %S %r'; squeue -j $j -O EligibleTime; scancel $j",
    # Queries and updates
    "the fields of a held job": script(
        then="a=$(" + _HELD + "); j=$(sbatch --parsable -H -p gpu -A lab --comment='a {b}' -C 'a100|t4' -x west -t 90"
        " -c2 --gres=gpu:1 --mem=1G --tmp=5M --nice=3 --no-requeue -d afterok:$a -o o -e e job.sh);"
        f" {each_field('squeue -j $j', _SQUEUE_FIELDS)}; {keys_of('scontrol show job $j', _JOB_KEYS)}; scancel $j $a"
    ),
    "the fields of a running job": f"j=$({_SLEEPER} -p long -o /dev/null --ntasks-per-node=2); await up; running $j;"
    f" {each_field('squeue -j $j', _SQUEUE_FIELDS)}; squeue -j $j -o %all | head -1; squeue -s -j $j -o '%i %j %P %u';"
    " sstat -j $j.batch -o JobID,NTasks,Nodelist,MaxRSSTask%3 | head -2; sstat -aP -j $j | cut -d'|' -f1;"
    " sstat -a -j $j | head -2; scontrol wait_job $j 2> /dev/null; scancel $j",
    "every state is known": f"j=$({_HELD}); squeue -h -j $j -o %t --states=PD,CF,RF,RH,RQ,SE;"
    " squeue -h -j $j -t BF,CA,CD,CG,DL,F,NF,OOM,PR,R,RD,RS,RV,SI,SO,ST,S,TO; scancel $j",
    "filters": f"j=$({_HELD} -A lab); for by in '-A lab' '-A other' '-L x' '-R x'; do squeue -h -j $j -o %i $by; done;"
    " squeue -j 999999; echo $?; scancel $j",
    "formats of times": "j=$(sbatch --parsable -b 2040-03-01T22:00 --wrap true);"
    " for f in relative '%d.%m. %H'; do SLURM_TIME_FORMAT=$f squeue -h -j $j -O EligibleTime; done; scancel $j",
    "a running job's time limit": f"j=$({_SLEEPER} -t 5); await up; running $j;"
    " for to in =2:00:00 =+30 -=10 +=1:00; do scontrol update JobId=$j TimeLimit$to; squeue -h -j $j -o %l; done;"
    " scancel $j",
    "updates of a held job": f"j=$({_HELD} -p gpu -J mine); scontrol update job $j ExcNodeList=east MinTmpDiskNode=7;"
    " scontrol upd JobName=mine Nice=4; squeue -h -j $j -o '%x %d %y'; scontrol update job $j Features=a100;"
    " scontrol update job $j ExcNodeList= Features=; squeue -h -j $j -o '%x %f'; scontrol release JobName=mine;"
    " true",  # on a busy machine Slurm's release can exit with 1 although it has worked, as the job's end shows
    # Its job ignores TERM, since Slurm sends KILL alone if the node has yet to carry out the last `resume`.
    "suspend and resume": "j=$(sbatch --parsable -o /dev/null --wrap 'trap \"\" TERM; touch up; exec sleep 300');"
    f" await up; running $j; h=$({_HELD});"
    " for line in 'resume j' 'suspend h' 'resume h' 'suspend j' 'suspend j' 'release j'; do"
    " set -- $line; scontrol $1 ${!2} 2> /dev/null; echo $line $?; done;"
    " squeue -h -j $j,$h -o '%i %t %T %R'; squeue -h -j $j -t S -o %i; squeue -h -s -j $j -o %i;"
    f" {keys_of('scontrol show job $j', 'JobState Reason')}; scontrol resume $j; squeue -h -j $j -o %t;"
    " scontrol update JobId=$j StartTime=now+100 2> /dev/null; echo $?; scancel $j $h",
    "a new time to begin": f"j=$({_HELD}); scontrol update JobId=$j StartTime=2040-03-01T22:00;"
    " squeue -h -j $j -O EligibleTime,StartTime,Reason; scontrol release $j;"
    " scontrol update JobId=$j EligibleTime=2039-03-01; squeue -h -j $j -O EligibleTime;"
    " scontrol update JobId=$j StartTime=now",
    # Arrays
    "array a-b": headed("--array=0-2", body=_ARRAY),
    "array a-b%n": headed("--array=1-3%2", "-o %A_%a.out", "-e %A_%a.err", body=_ARRAY),
    "array a,b,c": headed("-a 9,1,4", "-o %3a.out", body=_ARRAY),
    "array a-b:s%n": headed("--array=2-9:3%2", "-o %x.%j.out", body="vars | grep -v TASK_ID"),
    "array with overlaps": headed("--array=1-2,2-3", body=_ARRAY),
    "array with one failure": headed("--array=0-2", body="exit $((SLURM_ARRAY_TASK_ID % 2 * 7))"),
    # Files
    "every pattern": "sbatch -o '%A_%a_%j_%J_%N_%n_%s_%t_%u_%x_%%_%6j_%z' --wrap true",
    "a backslash stops patterns": r"sbatch -o 'b\%j' --wrap true",
    "stderr alone": "sbatch -e only.err --wrap 'echo out; echo err >&2'",
    "no output": "sbatch -o /dev/null -e /dev/null --wrap 'echo out'",
    "a file is emptied": "echo old > log; sbatch -o log --wrap 'echo new'",
    "a file is appended to": "echo old > log; sbatch -o log --open-mode=append --wrap 'echo new; vars'",
    "another directory": "mkdir sub; sbatch -D sub -o here.%j --wrap 'pwd; vars'",
    # The environment
    "export ALL and more": "A=1 B=2 sbatch --export=ALL,B=3,C=x=y --wrap 'echo $A $B $C'",
    "export some": "A=1 B=2 sbatch --export=A,C=3 --wrap 'echo $A/$B/$C/$SLURM_EXPORT_ENV'",
    "export NONE": "A=1 sbatch --export=NONE --wrap 'echo /$A/$SLURM_EXPORT_ENV'",
    "an exported function": script(body="greet", then="greet() { echo hello; }; export -f greet; sbatch job.sh"),
    # Endings
    "a failure": "sbatch --wrap 'exit 3'",
    "death by a signal": "sbatch --wrap 'kill -KILL $$'",
    "wait": "sbatch --wait --wrap 'exit 5'",
    "wait for an array": "sbatch -W -a 1-2 --wrap 'exit $SLURM_ARRAY_TASK_ID'",
    "cancel while held": "scancel $(sbatch -H --parsable --wrap true)",
    "cancel one member": "j=$(sbatch --parsable -a 1-2 -o none --wrap 'touch up$SLURM_ARRAY_TASK_ID; exec await go');"
    " await up1; await up2; scancel ${j}_2; until squeue -h -j ${j}_2 -t CA | grep -q .; do sleep 0.5; done; touch go",
    "cancel while running": "j=$(sbatch --parsable -o none --wrap 'touch up; exec sleep 300'); await up; scancel $j",
    "signal the script": script(
        body="trap 'echo got; exit 4' USR1; touch up; while :; do sleep 0.1; done",
        then="j=$(sbatch --parsable job.sh); await up; running $j; scancel -b -s USR1 $j",
    ),
    "signal the step": script(
        body="""srun bash -c "trap 'echo step; exit' USR1; : > up; while :; do read -t 0.1 <> <(:); done"; echo on""",
        then="j=$(sbatch --parsable job.sh); await up; running $j; scancel -s USR1 $j",
    ),
    "no requeue": "sbatch --no-requeue -o none --wrap 'scontrol requeue $SLURM_JOB_ID || exit 6'",
    # Dependencies
    "afterok": "a=$(sbatch --parsable --wrap 'echo 1 > f'); sbatch -d afterok:$a --wrap 'cat f; vars'",
    "afterany": "a=$(sbatch --parsable --wrap 'echo 1 > f; false'); sbatch --dependency=afterany:$a --wrap 'cat f'",
    "afternotok": "a=$(sbatch --parsable --wrap 'echo 1 > f; false'); sbatch -d afternotok:$a --wrap 'cat f'",
    "after": "a=$(sbatch --parsable --wrap 'await f'); sbatch -d after:$a --wrap 'touch f'",
    "aftercorr": "a=$(sbatch --parsable -a 1-2 --wrap 'echo 1 > f$SLURM_ARRAY_TASK_ID');"
    " sbatch -a 1-2 -d aftercorr:$a --wrap 'cat f$SLURM_ARRAY_TASK_ID'",
    "singleton": 'for n in 1 2; do sbatch -J alone -d singleton --wrap "echo $n >> f; sleep 1; echo $n >> f"; done',
    "never satisfied": "a=$(sbatch -H --parsable --wrap false);"
    " sbatch --kill-on-invalid-dep=yes -d afterok:$a --wrap true; scontrol release $a",
    # srun
    "a step": headed("-c 2", body="srun -c 2 vars"),
    "a step of several": headed("-n 3", body="srun -o task.%t.%s.%J vars; srun -l -n 2 echo hi | sort"),
    "a step that fails": headed("-n 2", body="srun bash -c 'exit $((SLURM_PROCID + 2))' 2> /dev/null"),
    "a step with no program": script(body="srun no-such-program 2> /dev/null"),
    "a step that is too large": script(body="srun -n 2 true 2> /dev/null"),
    "steps take turns": script(
        body="for n in 1 2; do srun -Q sh -c 'echo in >> f; sleep 1; echo out >> f' 2> /dev/null & done; wait"
    ),
    "srun": "srun -J direct vars > out",
    "srun with input": "echo hello | srun tr a-z A-Z > out",
    "a step with input": script(body="echo hello > in; srun -i in cat; echo lost | srun --input=none cat"),
    "srun of several": "srun -n 2 -o %t.out vars",
    "srun that fails": "srun sh -c 'exit 9'",
    **STEPS,
    # Refused by both
    "no #!": ("#SBATCH -J x\ntrue\n", "sbatch job.sh"),
    "an empty script": ("", "sbatch job.sh"),
    "a missing script": "sbatch missing.sh",
    "an open quote": headed("-J 'x"),
    "spaces around =": headed("--job-name = x"),
    "wrap and a script": script(then="sbatch --wrap true job.sh"),
    **{
        f"bad {each}": f"sbatch {each} --wrap true"
        for each in (
            *("--no-such-option", "-t 1.5", "--mem=1.5G", "-c 0", "-a 5-1", "-p none", "-w none", "-C none"),
            *("--signal=NONE", "--tmp=much", "--begin=soon", "-C '(a100'"),
            *("-d afterok:", "--mem=1G --mem-per-cpu=1G"),
        )
    },
}

# Commands that are run one after another on idle clusters. What they print, and their statuses, must be equal.
ON_IDLE_NODES = [
    "sinfo -p gpu; sinfo -p gpu -s; sinfo -p gpu -N; sinfo -p gpu -l | tail +2; sinfo -p gpu -o '%P %G %l %p %c'",
    each_field("sinfo -p gpu", _SINFO_FIELDS),
    "sinfo -o %all | head -1 | sed 's/ //g; s/RESERVATION|//'",  # which came with a later release
    "sinfo -p gpu,long -o '%D %c %t'; sinfo -p gpu -t mixed -o '%P %D %t %c %G'",
    "sinfo -t sleepy",
    "sbatch --test-only -p gpu -N2 -c2 -t5 --wrap true 2>&1 | timeless | sed -E 's/(Job|nodes) [^ ]+/\\1/g'",
    keys_of(
        "scontrol show node east", "NodeName CPU(Alloc|Efctv|Tot) Gres AllocMem Sockets State Partitions AllocTRES"
    ),
    "scontrol update PartitionName=gpu MaxTime=2-0 DefaultTime=90; sinfo -p gpu -o '%l %L';"
    " scontrol show part gpu | grep -v TRES",
    "scontrol update NodeName=east State=DRAIN Reason=fan; sinfo -p gpu;"
    " sinfo -p gpu -t drain -O StateComplete,NodeAIOT",
    "(sinfo -R; sinfo -Rl | tail +2; scontrol show node east | grep Reason) | timeless",
    "sinfo -T; scontrol show res; scontrol create reservation ReservationName=later StartTime=2040-03-01T22:00"
    " Duration=90 Nodes=east,west Users=root Flags=ignore_jobs; sinfo -T",
    keys_of("scontrol show res later", "ReservationName StartTime EndTime Duration Nodes NodeCnt Users State"),
    "scontrol create res ReservationName=fix StartTime=now Duration=9 Nodes=west Users=root Flags=maint;"
    " timeout 60 sh -c 'until sinfo -h -t maint -o %N | grep .; do sleep 0.2; done';"
    " sinfo -n west -p gpu -O StateLong,StateComplete:40",
    "scontrol delete ReservationName=later; scontrol delete reservation fix; sinfo -T; scontrol show res fix >&2",
    "scontrol update NodeName=east State=RESUME; scontrol show lic; scontrol show hostlistsorted a10,a9,a11",
    "sstat -e | xargs -n1 | sort",
    "sstat",
    # This Slurm has no accounting database, but its log of finished jobs gives `sacct` the same headings.
    *(f"sacct -c -j 999999 {fields}" for fields in ("-o $(cat ../sacct-fields)", "-o time,elapsed%-3")),
]

# By the words under which docs/reference/slurm.md lists it: the case, and whether Slurm and Taskyard accept it.
UNLIKE = {
    "CRLF": (("\ufeff#!/bin/sh\r\n#SBATCH -H\r\ntrue\r\n", "sbatch job.sh"), False, True),
    "an array on several nodes": ("sbatch -H -p gpu -N 2 -a 1-2 --wrap true", True, False),
    "more GPUs than any worker has": ("sbatch -p gpu --gres=gpu:3 --wrap true", False, True),
    "more temporary disk than any worker has": ("sbatch --tmp=900T --wrap true", False, True),
    "a feature that no worker has": ("sbatch -H -p gpu -C 'a100|none' --wrap true", False, True),
    "a job that does not exist": ("sbatch -H -d afterok:999999 --wrap true", True, False),
    "#PBS": (("#!/bin/sh\n#PBS -N x\ntrue\n", "sbatch -H job.sh"), True, False),
    "typographic": (headed("-H -J \u201cx\u201d"), True, False),
}
