"""A real Slurm on this machine."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.engines.daemons import daemons
from tests.rig import needs

_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_CONFIGURATION = """\
ClusterName=t
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={dir}/munge.sock
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool-%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=4096
PartitionName=p Nodes={host} Default=YES State=UP
{more}
"""


class Slurm:
    def __init__(self, processes):
        self.daemons, self.dir = processes, processes.dir
        self.env = {"SLURM_CONF": str(self.dir / "slurm.conf")}  # all that Slurm's commands need to find it

    def run(self, *command, check=True, env=None, **options):
        """One of Slurm's own commands, whatever else of that name is on PATH."""
        outside = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "SBATCH_", "SQUEUE_"))}
        done = subprocess.run(
            [shutil.which(command[0], path=_PATH), *map(str, command[1:])],
            env=outside | self.env | (env or {}),
            **{"capture_output": True, "text": True, "timeout": 120, "cwd": self.dir} | options,
        )
        assert not (check and done.returncode), f"{command} exited with {done.returncode}:\n{done.stderr}"
        return done


@contextmanager
def running_slurm(cpus=2, more="", gpu_nodes=()):
    """`more` is added to slurm.conf. Until the end, the caller is in Slurm's network, where only loopback is up.

    The `gpu_nodes` make up the partition `gpu`. Each has two harmless devices, which Slurm takes for GPUs.
    """
    needs(shutil.which("slurmctld", path=_PATH) and shutil.which("munged", path=_PATH), "slurm-wlm and munge")
    with daemons() as processes:
        slurm, folder = Slurm(processes), processes.dir
        env = slurm.env | {"PATH": _PATH}
        folder.chmod(0o755)  # munged insists that every account can reach its socket
        # With 127.0.0.1 alone, getaddrinfo says that the machine has no address.
        subprocess.run(["ip", "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        host = socket.gethostname().partition(".")[0]
        if gpu_nodes:
            alike = f"NodeHostname={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=4096 Gres=gpu:2"
            lines = [f"NodeName={name} Port={port} {alike}" for port, name in enumerate(gpu_nodes, 7001)]
            more = "\n".join([more, "GresTypes=gpu", *lines, f"PartitionName=gpu Nodes={','.join(gpu_nodes)}"])
            devices = (f"NodeName={','.join(gpu_nodes)} Name=gpu File=/dev/{name}\n" for name in ("zero", "full"))
            (folder / "gres.conf").write_text("".join(devices))
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=host, dir=folder, cpus=cpus, more=more))
        slurm.run("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        processes.start("munged", ["munged", "--foreground", f"--socket={folder}/munge.sock", *files], env)
        processes.until((folder / "munge.sock").exists, "munged")
        processes.start("slurmctld", ["slurmctld", "-D"], env)
        processes.until(lambda: "Running as primary" in processes.log("slurmctld"), "slurmctld")
        for name in (host, *gpu_nodes):
            processes.start(f"slurmd-{name}", ["slurmd", "-D", "-N", name], env)
        processes.until(lambda: slurm.run("sinfo", "-h", "-p", "p,gpu", "-o", "%T").stdout == "idle\n", "Slurm's nodes")
        yield slurm
