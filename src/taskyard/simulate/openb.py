"""Read the lists of tasks and nodes in Alibaba's cluster-trace-gpu-v2023."""

from collections.abc import Iterable

from taskyard.model.errors import BadInput
from taskyard.model.limits import MAX_AMOUNT
from taskyard.model.reporting.history import WorkerKind
from taskyard.model.resources import ResourceRequest, TaskConfig
from taskyard.model.units import WHOLE, amount
from taskyard.simulate.lines import Line, Row, at_line, count_in, is_given, number_in, rows
from taskyard.simulate.workload import UNKNOWN_USER, Arrival, Workload

TASK_COLUMNS = ("cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
NODE_COLUMNS = ("cpu_milli", "memory_mib", "gpu")
MODEL_LABEL = "model"
_MIB = 1024 * 1024


def read_tasks(name: str, head: list[Line], rest: Iterable[Line], *, timed: bool) -> Workload:
    """Read a list of tasks. Without `timed`, their times are ignored, and those that never ran count too."""
    workload, known = Workload(name), dict[TaskConfig, TaskConfig]()
    for number, row in rows(name, head, rest, TASK_COLUMNS):
        with at_line(name, number):
            task_config = TaskConfig(_request(row, workload))
            task_config = known.setdefault(task_config, task_config)
            if not (timed and "creation_time" in row and "deletion_time" in row):
                workload.has_times = False
                workload.arrivals.append(Arrival(0.0, UNKNOWN_USER, task_config, (0.0,)))
            elif arrival := _arrival(row, task_config):
                workload.arrivals.append(arrival)
            else:
                workload.skipped["never ran"] += 1
    return workload


def _request(row: Row, workload: Workload) -> ResourceRequest:
    """Return the resources that a row asks for, and add any GPU models that it insists on to the workload."""
    devices = count_in(row, "num_gpu", MAX_AMOUNT)
    gpus = count_in(row, "gpu_milli", WHOLE) if devices == 1 else devices * WHOLE
    labels = []
    if is_given(row, "gpu_spec") and gpus:
        models = frozenset(model.strip() for model in row["gpu_spec"].split("|"))
        label = f"{MODEL_LABEL} in {'|'.join(sorted(models))}"
        workload.models[label] = models
        labels.append((label, "yes"))
    cpus = max(count_in(row, "cpu_milli", MAX_AMOUNT), 1)  # every task takes some
    return ResourceRequest(cpus, count_in(row, "memory_mib", MAX_AMOUNT) * _MIB, gpus, labels=tuple(labels))


def _arrival(row: Row, task_config: TaskConfig) -> Arrival | None:
    """Convert a row into a job with its times, or return None if it never ran."""
    columns = "creation_time", "scheduled_time" if "scheduled_time" in row else "creation_time", "deletion_time"
    if not all(is_given(row, column) for column in columns[1:]):
        return None
    created, began, ended = (number_in(row[column], column, most=1e12) for column in columns)
    if ended < began:
        raise BadInput("the task ends before it begins. Fix or remove that line.")
    waits = (max(began - created, 0),) if "scheduled_time" in row else ()
    return Arrival(created, UNKNOWN_USER, task_config, (ended - began,), waits)


def read_nodes(name: str, head: list[Line], rest: Iterable[Line]) -> list[WorkerKind]:
    """Read a list of nodes, as one kind of worker for each."""
    kinds = []
    for number, row in rows(name, head, rest, NODE_COLUMNS):
        with at_line(name, number):
            cpus, mem, gpus = (count_in(row, column, MAX_AMOUNT) for column in NODE_COLUMNS)
            if not cpus:
                raise BadInput("the node has no CPUs. Fix or remove that line.")
        labels = {MODEL_LABEL: row["model"]} if is_given(row, "model") else {}
        kinds.append(WorkerKind(name=row.get("sn", ""), cpus=amount(cpus), mem=f"{mem}M", gpus=gpus, labels=labels))
    return kinds
