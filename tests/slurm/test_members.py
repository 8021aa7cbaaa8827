"""The numeric ids of the members of arrays, and the ports that programs derive from ids."""

from taskyard.model.addressing.serials import SERIALS
from tests.rig import until
from tests.server.scripts import await_file

_LIGHTNINGS_PORT = "${MASTER_PORT:-$((15000 + SLURM_JOB_ID % 10000))}"


def test_members_have_small_ids_of_their_own_that_outlast_a_restart(lab):
    first = SERIALS.start
    sparse = lab.submit("-a", "7,999999999", "-o", "%j.out", "--wrap", "echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID")
    assert sparse.wait() == "succeeded"
    assert [lab.rig.lines(f"{first + at}.out") for at in (0, 1)] == [[f"{first} 7"], [f"{first + 1} 999999999"]]
    assert f"{first + 1}.out" in lab.rig.cli("logs", "1.999999999").stderr
    lab.submit("-H", "--wrap", "true")
    lab.rig.cli("server", "restart", "--no-worker")
    lab.submit("-H", "-a", "0-4:2", "--wrap", "true")
    found = [lab.client.tasks(serial=first + at, since=0) for at in range(6)]
    assert [[job.id for job in jobs] for jobs in found] == [[1], [1], [3], [3], [3], []]
    assert found[3][0].serials.index_of(first + 3) == 2


def test_jobs_on_one_host_never_derive_the_same_port(lab):
    """A job is given its id by hand, since the server would have to take 10,000 jobs for two to end alike."""
    line = f"echo {_LIGHTNINGS_PORT} > port$TASKYARD_JOB_ID; {await_file('go')}"
    inner = "sbatch -W -o inner --wrap 'echo ${MASTER_PORT:-unset}'"
    jobs = []
    for id, then in (("4321", "true"), ("14321", inner), ("100004321", "true")):
        variables = {"SLURM_CLUSTER_NAME": "taskyard", "SLURM_JOB_ID": id}
        jobs.append(lab.rig.submit(["sh", "-c", f"{line}; {then}"], task_env=variables))
        until(lambda: lab.rig.lines(f"port{jobs[-1]}"))
    ports = [lab.rig.lines(f"port{job}")[0] for job in jobs]
    (lab.dir / "go").touch()
    assert [job.wait() for job in jobs] == ["succeeded"] * 3
    assert (ports[0], len(set(ports))) == ("19321", 3)
    assert not set(lab.rig.lines("inner")) & set(ports)
