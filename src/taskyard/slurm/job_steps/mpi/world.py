"""Serve PMI, in versions 1 and 2, to a step's tasks on one node.

PMI is a table of keys and values with a barrier. Each rank publishes its address, all pass the barrier, and each then
looks up the others. A task finds its socket to this server in PMI_FD, and a task that is no MPI program ignores it.
"""

import selectors
import socket
import time
from functools import partial
from itertools import groupby

from taskyard.model.text import quoted
from taskyard.slurm.job_steps.mpi.exchange import Broken, Exchange
from taskyard.slurm.job_steps.mpi.pmix import PmixDecoy
from taskyard.slurm.job_steps.mpi.wire import Link, Message
from taskyard.slurm.job_steps.relay import Part

# MPICH 5 refuses to choose where it finds the variables of both PMI and PMIx. A build without PMI 1 ignores a 1 here.
_MPICHS_CHOICE = "MPIR_CVAR_PMI_VERSION"


def process_mapping(counts: list[int]) -> str:
    """Describe which ranks share a node as PMI does, in blocks of (first node, number of nodes, ranks on each)."""
    blocks, first = [], 0
    for count, alike in groupby(counts):
        blocks.append(f"({first},{(nodes := len(list(alike)))},{count})")
        first += nodes
    return f"(vector,{','.join(blocks)})"


class World:
    """The PMI server of one node's part of a step. `serve` and `note_end` raise Broken if the step must be stopped."""

    def __init__(self, part: Part) -> None:
        self._size, self._local_size = sum(part.counts), len(part.ranks)
        self._name = f"{part.variables['SLURM_JOB_ID']}.{part.variables['SLURM_STEP_ID']}"
        self._exchange = Exchange(part) if part.counts[1:] else None
        self._selector = selectors.DefaultSelector()  # the data of each entry is what to call when it is readable
        self._decoy = PmixDecoy(self._selector)
        self._mpichs_choice = part.variables.get(_MPICHS_CHOICE, "1")
        self._links: dict[int, Link] = {}  # by rank
        self._table = {"PMI_process_mapping": process_mapping(part.counts), "universeSize": str(self._size)}
        self._published: dict[str, str] = {}  # by this node's ranks, since the last barrier
        self._node_table: dict[str, str] = {}  # version 2 has a second table, which only this node sees
        self._awaiting: dict[str, list[tuple[Link, Message]]] = {}  # the requests for each key that it lacks so far
        self._in_barrier: list[tuple[Link, Message]] = []
        self._joined: set[int] = set()  # the ranks that are between MPI_Init and MPI_Finalize
        self._ended: list[int] = []

    def admit(self, rank: int) -> tuple[socket.socket, dict[str, str]]:
        """Return a socket for a task to inherit, and the variables that tell the task about it."""
        ours, theirs = socket.socketpair()
        self._links[rank] = Link(ours)
        self._selector.register(ours, selectors.EVENT_READ, partial(self._read, rank))
        values = {"FD": theirs.fileno(), "RANK": rank, "SIZE": self._size, "JOBID": self._name}
        variables = {f"PMI_{name}": str(value) for name, value in values.items()}
        return theirs, variables | self._decoy.variables(rank) | {_MPICHS_CHOICE: self._mpichs_choice}

    def serve(self, seconds: float) -> None:
        """Answer the tasks for this long."""
        deadline = time.monotonic() + seconds
        while True:
            for key, _ in self._selector.select(max(deadline - time.monotonic(), 0)):
                key.data()
            if time.monotonic() >= deadline:
                break
        if self._exchange and (published := self._exchange.poll()) is not None:
            self._pass_barrier(published)
        if self._in_barrier and self._ended:
            raise Broken(f"task {self._ended[0]} has ended, and the others wait for it in MPI")

    def note_end(self, rank: int, status: int) -> None:
        """Note that a task has exited. If it was still part of the world, the others would wait for it for ever."""
        self.serve(0)  # it may have asked for an abort as its last act
        self._ended.append(rank)
        if rank in self._joined:
            raise Broken(f"task {rank} has ended without calling MPI_Finalize", status or 1)
        if len(self._ended) == self._local_size:
            self.leave()

    def fail(self, status: int) -> None:
        """Tell the other nodes that the world is broken."""
        if self._exchange:
            self._exchange.fail(status)

    def leave(self) -> None:
        """Tell the other nodes that this node's tasks have ended."""
        if self._exchange:
            self._exchange.leave()
            self._exchange = None

    def close(self) -> None:
        """Close every socket, once the tasks have gone."""
        for link in self._links.values():
            link.socket.close()
        self._decoy.close()
        self._selector.close()

    def _read(self, rank: int) -> None:
        """Answer the requests that a task has sent."""
        link = self._links[rank]
        if not link.receive():
            self._selector.unregister(link.socket)
        try:
            while (request := link.next_message()) is not None:
                self._answer(rank, link, request)
        except (KeyError, ValueError):
            raise Broken(f"task {rank} has written something other than PMI to the descriptor in PMI_FD") from None

    def _answer(self, rank: int, link: Link, request: Message) -> None:
        """Carry out one request. Those with a hyphen in their name, and `fullinit`, are of version 2."""
        match command := request.get("mcmd") or request["cmd"]:
            case "init":
                self._joined.add(rank)
                version = 2 if request["pmi_version"] == "2" else 1
                link.send("response_to_init", pmi_version=version, pmi_subversion=2 - version)
                link.version = version
            case "fullinit":
                versions = {"pmi-version": 2, "pmi-subversion": 0, "debugged": "FALSE", "pmiverbose": "FALSE"}
                _reply(link, request, rank=rank, size=self._size, appnum=0, **versions)
            case "get_maxes":
                link.send("maxes", kvsname_max=256, keylen_max=64, vallen_max=1024)
            case "get_appnum":
                link.send("appnum", appnum=0)
            case "get_universe_size":
                link.send("universe_size", size=self._size)
            case "get_my_kvsname":
                link.send("my_kvsname", kvsname=self._name)
            case "job-getid":
                _reply(link, request, jobid=self._name)
            case "put" | "kvs-put":
                self._table[request["key"]] = self._published[request["key"]] = request["value"]
                _reply(link, request)
            case "get" | "kvs-get" | "info-getjobattr":
                _reply_with(link, request, self._table.get(request["key"]))
            case "info-putnodeattr":
                self._node_table[request["key"]] = request["value"]
                _reply(link, request)
                for waiter in self._awaiting.pop(request["key"], ()):
                    _reply_with(*waiter, request["value"])
            case "info-getnodeattr" if request["key"] not in self._node_table and request.get("wait") == "TRUE":
                self._awaiting.setdefault(request["key"], []).append((link, request))
            case "info-getnodeattr":
                _reply_with(link, request, self._node_table.get(request["key"]))
            case "barrier_in" | "kvs-fence":
                self._enter_barrier(link, request)
            case "finalize":
                self._joined.discard(rank)
                _reply(link, request)
            case "abort":
                raise Broken(f"task {rank} has aborted the MPI world", int(request.get("exitcode", 1)) % 256 or 1)
            case _:
                raise Broken(f"srun does not support the PMI request {quoted(command)}. Start the program with mpirun.")

    def _enter_barrier(self, link: Link, request: Message) -> None:
        """Hold a rank in the barrier. Once all on this node are there, pass it or wait for the other nodes."""
        self._in_barrier.append((link, request))
        if len(self._in_barrier) == self._local_size:
            published, self._published = self._published, {}
            if self._exchange:
                self._exchange.enter(published)
            else:
                self._pass_barrier(published)

    def _pass_barrier(self, published: dict[str, str]) -> None:
        """Let the ranks go on, now that they can look up what all have published."""
        self._table |= published
        while self._in_barrier:
            _reply(*self._in_barrier.pop())


_REPLIES = {"put": "put_result", "get": "get_result", "barrier_in": "barrier_out", "finalize": "finalize_ack"}


def _reply(link: Link, request: Message, **fields: object) -> None:
    """Answer a request. In version 2, the answer repeats the id of the thread that has asked."""
    command = _REPLIES[request["cmd"]] if link.version == 1 else f"{request['cmd']}-response"
    link.send(command, **({"thrid": request["thrid"]} if "thrid" in request else {}), **fields)


def _reply_with(link: Link, request: Message, value: str | None) -> None:
    """Answer a look-up with its value, which is None if there is none."""
    if link.version == 2:
        _reply(link, request, **({"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}))
    elif value is None:
        _reply(link, request, rc=-1, msg="key_not_found", value="unknown")
    else:
        _reply(link, request, msg="success", value=value)
