"""Describe live use in words, for the command line and the web pages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from taskyard.model.reporting.use import Asked, Use
from taskyard.model.text import plural
from taskyard.model.units import format_duration, format_size

if TYPE_CHECKING:
    from taskyard.model.api import AttemptView, GpuView, WorkerView


def describe_use(usage: Use, asked: Asked | None = None) -> str:
    """Describe use in one line, beside the request if one is given, as in "0.9 of 2 CPUs, 1.2G/4G of memory"."""
    asked, parts = asked or Asked(), []
    if usage.cpus is not None:
        parts.append(f"{usage.cpus:.1f} of {plural(asked.cpus, 'CPU')}" if asked.cpus else f"{usage.cpus:.1f} CPUs")
    if usage.mem_bytes is not None:
        parts.append(f"{_part_of(usage.mem_bytes, asked.mem_bytes)} of memory")
    if usage.gpu_percent is not None:
        parts.append(f"GPU {usage.gpu_percent:.0f}%")
    if usage.gpu_mem_bytes is not None:
        parts.append(f"{_part_of(usage.gpu_mem_bytes, asked.gpu_mem_bytes)} of GPU memory")
    return ", ".join(parts)


def _part_of(used_bytes: int, asked_bytes: int) -> str:
    return format_size(used_bytes) + (f"/{format_size(asked_bytes)}" if asked_bytes else "")


def use_cells(attempt: AttemptView) -> tuple[str, str, str]:
    """Return an attempt's CPU, memory and GPU use for a table. Once it has ended, the first is its CPU time."""
    usage = attempt.usage or Use()
    cpu = "" if usage.cpus is None else f"{usage.cpus:.1f}/{attempt.cpus:g}"
    gpu = [] if usage.gpu_percent is None else [f"{usage.gpu_percent:.0f}%"]
    if usage.gpu_mem_bytes:
        gpu.append(format_size(usage.gpu_mem_bytes))
    return (
        cpu if attempt.cpu_seconds is None else format_duration(attempt.cpu_seconds),
        format_size(usage.mem_bytes) if usage.mem_bytes else "",
        " ".join(gpu + ["idle"] * bool(attempt.idle_gpus)),
    )


def describe_idle(seconds: float) -> str:
    """Return the flag of a GPU that is held but idle, as in "idle for 12m"."""
    return f"idle for {format_duration(seconds // 60 * 60 if seconds >= 60 else round(seconds))}"


def describe_gpu_load(gpu: GpuView) -> str:
    """Say how busy a GPU is, or for how long it has been idle. It is empty for one that is not in use."""
    if gpu.idle_seconds:
        return describe_idle(gpu.idle_seconds)
    return f"{gpu.percent:.0f}% busy" if gpu.percent is not None and (gpu.holders or gpu.outside_use) else ""


def describe_protection(worker: WorkerView) -> str:
    """Say how a worker keeps its tasks to their CPUs and memory. It is empty for a worker of an earlier release."""
    if worker.cpu_control is None or worker.cpu_control == worker.memory_control:
        return worker.cpu_control or ""
    return f"{worker.cpu_control}, {worker.memory_control}"
