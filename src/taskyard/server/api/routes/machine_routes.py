"""The API for machines."""

from collections import defaultdict

from taskyard.model.api import WorkerView
from taskyard.model.machines import MachineView, NewMachine, Removal
from taskyard.model.reporting import worker_words
from taskyard.model.reporting.reports import MachinesQuery
from taskyard.model.text import natural_key
from taskyard.server.api.routing import Call, Operations
from taskyard.server.auth.rules import Rule
from taskyard.server.monitoring import use_views
from taskyard.server.streams.machines import Machine

operations = Operations()


@operations.add("GET", "/hosts", Rule.USER)
async def list_hosts(call: Call) -> list[MachineView]:
    """Each machine once, with its GPUs, their holders and its version of Taskyard."""
    added, workers = call.server.machines.by_name, call.scheduler.workers
    by_host: defaultdict[str, list[list[WorkerView]]] = defaultdict(list)
    for sharing in workers.machine_page(MachinesQuery(limit=2**31), call.user).machines:
        use_views.add_to_workers(call.server.use, sharing)
        by_host[sharing[0].host].append(sharing)
    views, unlisted = [], dict(added)
    for host, capacities in by_host.items():
        view = _view_of_host(host, capacities)
        view.versions = sorted({workers[name].offer.version for name in view.workers} - {""})
        for name in [name for name in view.workers if name in added]:
            view.python = workers[name].offer.python or None
            _add_connection(view, unlisted.pop(name), workers.is_connected(name), call.caller.is_admin)
        views.append(view)
    for name, machine in unlisted.items():
        views.append(MachineView(name=name, state="connecting", ssh=None))
        _add_connection(views[-1], machine, False, call.caller.is_admin)
    return sorted(views, key=lambda view: natural_key(view.name))


def _view_of_host(host: str, capacities: list[list[WorkerView]]) -> MachineView:
    """Add up the workers of one host. Those in one list offer the same CPUs and memory, which count once."""
    workers, distinct = [each for sharing in capacities for each in sharing], [sharing[0] for sharing in capacities]
    best = worker_words.best_first(workers)[0]
    return MachineView(
        name=host,
        state=worker_words.shown_state(best),
        ssh=None,
        workers=sorted(each.name for each in workers),
        cpus=sum(each.cpus for each in distinct),
        cpus_used=sum(each.cpus_used for each in distinct),
        mem=sum(each.mem for each in distinct),
        mem_used=sum(each.mem_used for each in distinct),
        gpus=worker_words.machine_gpus(workers),
        running=sum(each.running for each in workers),
        problem=" ".join(worker_words.notes(best)) or None,
    )


def _add_connection(view: MachineView, machine: Machine, is_attached: bool, is_admin: bool) -> None:
    """Add what is known of a machine's connection over SSH. Only admins are told the details."""
    report, problem, shown = machine.report, machine.problem, view.state
    view.name, view.ssh = machine.record.request.name, machine.record.request.destination
    if machine.phase or report is None:
        view.state = machine.phase or "connecting"
    elif machine.record.is_removing:
        view.state = "removing"
    elif report.is_upgrading:
        view.state = "upgrading"
    elif not (is_attached and report.is_current):
        view.state, problem = "failed" if report.problem else "connecting", report.problem
    if view.state != shown:  # the worker's own state, and its remedy, would mislead
        view.problem = None
    if is_admin:
        view.problem = problem or view.problem
        view.folder, view.notice = (report.folder, report.notice or None) if report else (None, None)


@operations.add("POST", "/hosts", Rule.ADMIN)
async def add_host(call: Call, body: NewMachine) -> None:
    """Add a machine that the server's account can reach with `ssh`. The answer comes before it has connected."""
    await call.server.machines.add(body, call.user)


@operations.add("POST", "/hosts/{machine}/remove", Rule.ADMIN)
async def remove_host(call: Call, machine: str, body: Removal) -> None:
    """Begin to drain a machine that was added over SSH. Then Taskyard is deleted from it."""
    await call.server.machines.remove(machine, force=body.force)
