"""`sbatch`: submit a script."""

import os

from taskyard.cli.items.itemfiles import read_script
from taskyard.client import BadInput, Client, Job
from taskyard.client.submission.surroundings import directory
from taskyard.model.command.launch_placeholders import literal
from taskyard.model.command.slurm_programs import NODE_PROGRAM
from taskyard.model.command.spec import JobSpec
from taskyard.model.states import Rerun, State
from taskyard.model.text import printable
from taskyard.slurm import directives, job_options, notation, submitting, variables
from taskyard.slurm.options import Grammar, several_components, unsupported
from taskyard.slurm.sizes import size_of

GRAMMAR = Grammar(
    "sbatch",
    "[OPTIONS] [SCRIPT [ARGUMENTS]]",
    summary="Submit a batch script. Without SCRIPT or --wrap, the script is read from standard input.",
    supported=job_options.SUPPORTED
    + "a,array= ignore-pbs mail-type= mail-user= no-requeue parsable requeue W,wait wrap=",
    ignored=job_options.IGNORED + "kill-on-invalid-dep= wait-all-nodes=",
    refused={
        **job_options.REFUSED,
        "i,input=": "Redirect the input in the script, with <.",
        "batch=": "Use --constraint.",
        "export-file=": "Use --export.",
        "get-user-env?": "Begin the script with #!/bin/bash -l.",
    },
)
_IN_THE_ENVIRONMENT = """
    account array batch clusters constraint container cpus-per-gpu error exclusive export get-user-env gpus
    gpus-per-node gpus-per-task gres hint ignore-pbs input job-name mem mem-per-cpu mem-per-gpu no-requeue open-mode
    output overcommit partition qos requeue reservation signal time wait wckey
    acctg-freq core-spec delay-boot distribution gpu-bind gpu-freq gres-flags mem-bind network no-kill power profile
    spread-job thread-spec threads-per-core use-min-nodes wait-all-nodes
"""


def sbatch(words: list[str]) -> int:
    """Run `sbatch` with these arguments, and return its exit status."""
    typed, others = GRAMMAR.parse(words)
    script, path = _script(dict(typed).get("wrap"), others)
    source = path or "the script"
    written, notices = directives.read(script, source, GRAMMAR)
    if "wrap" in dict(written):
        raise BadInput(f"--wrap makes a script, and {source} is one already. Drop it there.")
    given = job_options.merged(written, job_options.from_environment(GRAMMAR, "SBATCH_", _IN_THE_ENVIRONMENT), typed)
    if "ignore-pbs" not in given:
        directives.check_not_foreign(script, source)
    if (size := size_of(given)).nodes > 1 and "array" in given:
        raise unsupported(f"--array with {size.nodes} nodes for each member", "Submit the members one by one.")
    ranges, throttle = notation.array(given["array"]) if "array" in given else ([], None)
    name = given.get("job-name") or printable(os.path.basename(path or ("wrap" if "wrap" in given else "sbatch")))

    client = Client(revive=False)
    spec = submitting.spec_of(client, given, size, name, others[1:])
    spec.script = script
    spec.task_env |= {"ENVIRONMENT": "BATCH", "HOSTNAME": "{host}"}
    if path:
        spec.task_env[variables.SOURCE_VARIABLE] = literal(directory(os.path.normpath(path)))
    if given.get("requeue") == "no":
        spec.rerun = Rerun.NEVER
    if ranges:
        spec.array, spec.max_running = notation.array_text(ranges), throttle
        spec.task_env |= variables.of_array(ranges)
    submitting.send_to_files(spec, given, "slurm-%A_%a.out" if ranges else "slurm-%j.out")
    if size.nodes > 1:
        _run_on_the_first_node(spec)
    if "test-only" in given:
        GRAMMAR.note_ignored(given)
        return submitting.only_test(client, spec, "sbatch")
    if "mail-type" in given:
        from taskyard.slurm import mail

        notices += mail.subscribe(client, spec, given)
    job = submitting.submit(client, spec, "sbatch", given, [*GRAMMAR.notices(given), *notices])
    if "parsable" in given or "quiet" not in given:
        print(job.id if "parsable" in given else f"Submitted batch job {job.id}", flush=True)
    return _final_status(job) if "wait" in given else 0


def _run_on_the_first_node(spec: JobSpec) -> None:
    """Change a multi-node job so that only its first node runs the script and empties the output files."""
    spec.script = f"#!{NODE_PROGRAM}\n{spec.script}"
    for option, variable in variables.FILES_TO_EMPTY.items():
        if spec.truncate and getattr(spec, option) not in (None, "none"):
            spec.task_env[variable] = getattr(spec, option)
    spec.truncate = False


def _script(wrapped: str | None, others: list[str]) -> tuple[str, str | None]:
    """Return the text of the script to submit, and its path. The path is None for --wrap and standard input."""
    if others[:1] == [":"]:
        raise several_components()
    if wrapped is not None:
        if others:
            raise BadInput("--wrap takes one string, and more words follow it. Put all of it in quotes.")
        # The `:` keeps a #SBATCH in the command from being read as a directive.
        return f"#!/bin/sh\n:\n{wrapped}\n", None
    if not others or others[0] == "-":
        return read_script("-"), None
    path = others[0]
    if "/" not in path and not os.path.exists(path):
        on_path = (os.path.join(folder, path) for folder in os.get_exec_path())
        path = next(filter(os.path.isfile, on_path), path)
    return read_script(path), path


def _final_status(job: Job) -> int:
    """Wait for the job, and return the highest exit status of its tasks, with 1 if they were stopped or never ran."""
    if job.wait() is State.SUCCEEDED:
        return 0
    listed = job.client.tasks([job.id], since=0)
    attempts = (group.attempt for each in listed for group in each.groups if group.state is State.FAILED)
    return max((attempt.exit_code or 1 for attempt in attempts if attempt and not attempt.signal), default=1)
