"""MPI programs under `srun`, built with Debian's MPICH and Open MPI."""

import ctypes.util
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines.network import own_network
from tests.rig import needs, until
from tests.server.scripts import await_file

pytestmark = pytest.mark.slow
TOOLS = Path(__file__).parent / "tools"


@pytest.fixture
def pair(request):
    """Two nodes, with the MPICH program `world`. MPI listens on the network, so all of this gets one of its own."""
    needs(shutil.which("mpicc.mpich"), "mpich and libmpich-dev")
    with own_network():
        lab = request.getfixturevalue("lab")
        lab.rig.add_worker("v", "--cpus", 4, "--gpus", "none", "--host", "other")
        subprocess.run(["mpicc.mpich", TOOLS / "world.c", "-o", lab.dir / "world"], check=True)
        yield lab
        assert not list(lab.dir.glob(".slurm-*"))


def world(*counts):
    """What `world` prints, with these numbers of ranks on its nodes."""
    size, neighbours = sum(counts), [count for count in counts for _ in range(count)]
    return [f"rank {rank} of {size}, {neighbours[rank]} on its node, sum {sum(range(size))}" for rank in range(size)]


def test_an_mpich_program_is_one_world_on_one_node_and_on_several(pair):
    script = """
    srun ./world | sort
    srun -N1 -n2 --mpi=pmi2 ./world | sort
    srun -N1 -n2 --mpi=none ./world
    """
    assert pair.output_of(script, "-N2", "-n3") == [*world(2, 1), *world(2), *world(1), *world(1)]
    assert sorted(pair.lines("srun", "-N2", "./world")) == world(1, 1)


def test_a_world_that_has_lost_a_rank_ends_with_a_failure(pair):
    script = """
    try() { srun "$@" &> errors; echo $? $(grep -h '^srun' errors); }
    try ./world abort
    try ./world exit
    try sh -c '[ $SLURM_PROCID = 0 ] || exec ./world'
    try -N1 -n2 --overcommit sh -c '[ $SLURM_PROCID = 0 ] || exec ./world'
    """
    assert pair.output_of(script, "-N2") == [
        "7 srun: error: task 1 has aborted the MPI world",
        "1 srun: error: task 1 has ended without calling MPI_Finalize",
        "1 srun: error: the tasks on node 0 of the step have ended, and the others wait for them in MPI",
        "1 srun: error: task 0 has ended, and the others wait for it in MPI",
    ]


def test_slurms_own_pmi2_library_finds_the_other_ranks(pair):
    needs(ctypes.util.find_library("pmi2"), "libpmi2-0")
    lines = pair.output_of(f"srun --mpi=pmi2 {sys.executable} {TOOLS}/with_pmi2.py ';=' | sort", "-N2", "-n3")
    assert lines == [f"{rank} of 3: 0;= 1;= 2;= (vector,(0,1,2),(1,1,1)) {rank // 2 * 2}" for rank in range(3)]


@pytest.mark.parametrize(
    ("library", "call"), [("libmpi.so.40", "MPI_Init(0, 0)"), ("libpmix.so.2", "PMIx_Init(0, 0, 0)")]
)
def test_a_program_that_speaks_only_pmix_fails_and_is_sent_to_mpirun(pair, library, call):
    """The first is Open MPI. The second is how an MPICH that was built for PMIx begins."""
    needs(ctypes.util.find_library("pmix"), "libopenmpi3")
    program = f"import ctypes; ctypes.CDLL({library!r}, ctypes.RTLD_GLOBAL).{call}; print('alone')"
    done = pair.run("srun", "-n2", sys.executable, "-c", program, status=1)
    assert (done.stdout, "Start it with mpirun" in done.stderr) == ("", True)


def test_only_the_steps_own_tasks_can_stop_it_through_pmix(pair):
    job = pair.submit("-n2", "--wrap", f"srun sh -c 'echo $PMIX_SERVER_URI4 > uri$SLURM_PROCID; {await_file('go')}'")
    until(lambda: pair.rig.lines("uri0"))
    with socket.create_connection(("127.0.0.1", int(pair.rig.lines("uri0")[0].rpartition(":")[2]))) as stranger:
        stranger.sendall(b"taskyard-" + b"0" * 24)
        stranger.shutdown(socket.SHUT_WR)
        assert stranger.recv(1) == b""
    (pair.dir / "go").touch()
    assert job.wait() == "succeeded"
