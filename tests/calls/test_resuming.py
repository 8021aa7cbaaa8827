"""`Executor(resume=NAME)`, with real programs that are edited, killed and run again."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import wait

import pytest

import taskyard
from taskyard.model.errors import BadInput
from tests.calls import work
from tests.calls.bench import failure, result
from tests.calls.graph_work import LARGE, make, noted
from tests.rig import kill, until

PROGRAM = """
import dataclasses, os, random, sys, time
import taskyard
import library

SCALE = 2

@dataclasses.dataclass
class Cell:
    number: int

    def doubled(self):
        return 2 * self.number

def note(label):
    with open("ran", "a") as file:
        print(label, file=file)

def load(number, tags):
    note(f"load{number}")
    assert "a" in {"a", "b", "c", "d"} and len(tags) == 4
    return Cell(number)

def scale(cell):
    note(f"scale{cell.number}")
    return cell.number * SCALE

def total(numbers):
    note("total")
    return sum(numbers) + library.OFFSET + int(os.environ.get("BONUS", 0))

with taskyard.Executor(resume="sums") as pool:
    cells = [pool.submit(load, number, {"w", "x", "y", "z"}) for number in (1, 2)]
    answer = pool.submit(total, [pool.submit(scale, cell) for cell in cells])
    print(answer.result(), cells[0].result() == Cell(1))
"""
EVERYTHING = ["load1", "load2", "scale1", "scale2", "total"]


def ran_since(bench):
    lines = sorted(bench.rig.lines("ran"))
    (bench.dir / "ran").write_text("")
    return lines


@pytest.mark.slow
def test_only_what_an_edit_has_changed_runs_again(shared, monkeypatch):
    (shared.dir / "library.py").write_text("OFFSET = 0\n")

    def run(program):
        return *shared.run(program), ran_since(shared)

    assert run(PROGRAM) == ("6 True", EVERYTHING)
    assert run("# A comment moves every line.\n" + PROGRAM) == ("6 True", [])
    assert run(PROGRAM.replace("SCALE = 2", "SCALE = 3")) == ("9 True", ["scale1", "scale2", "total"])
    assert run(PROGRAM.replace("(1, 2)", "(1, 2, 3)")) == ("12 True", ["load3", "scale3", "total"])
    assert run(PROGRAM.replace("sum(numbers)", "max(numbers)")) == ("4 True", ["total"])
    monkeypatch.setitem(shared.rig.env, "BONUS", "100")
    assert run(PROGRAM) == ("106 True", ["total"])
    assert run(PROGRAM.replace("SCALE = 2", "SCALE = 2; library.OFFSET = 5")) == ("111 True", EVERYTHING)
    (shared.dir / "library.py").write_text("OFFSET = 10\n")
    assert run(PROGRAM) == ("116 True", EVERYTHING)


def test_a_map_and_submit_resume_each_other_and_names_are_apart(shared):
    with shared.executor(resume="squares") as pool:
        assert list(pool.map(work.square, range(600))) == [number**2 for number in range(600)]
    assert len(ran_since(shared)) == 600
    with shared.executor(resume="squares") as pool:
        assert result(pool.submit(work.square, 7)) == 49
        assert list(pool.map(work.square, range(602, 100, -1))) == [number**2 for number in range(602, 100, -1)]
    assert ran_since(shared) == ["600", "601", "602"]
    assert result(shared.executor(resume="other").submit(work.square, 7)) == 49
    assert ran_since(shared) == ["7"]


def test_equal_calls_stay_separate_calls(shared):
    with shared.executor(resume="samples") as pool:
        first = list(pool.map(os.urandom, [8] * 3))
    with shared.executor(resume="samples") as pool:
        second = list(pool.map(os.urandom, [8] * 5))
    assert second[:3] == first and len(set(second)) == 5


def test_equal_looking_arguments_are_told_apart(shared):
    numpy = pytest.importorskip("numpy")
    square = numpy.arange(4).reshape(2, 2)
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        (1,),
        [1],
        {1},
        frozenset({1}),
        ["1"],
        [b"1"],
        [bytearray(b"1")],
        square,
        square.T,
    ]
    for value in values:
        with shared.executor(resume="kinds") as pool:
            assert result(pool.submit(repr, value)) == repr(value)


def test_forked_programs_do_not_take_each_others_futures_for_their_own(shared):
    assert shared.run("""
        import os
        from taskyard import Executor
        for number in (1, 2):
            if not os.fork():
                with Executor() as plain, Executor(resume="forks") as pool:
                    print(pool.submit(abs, plain.submit(abs, number)).result())
                os._exit(0)
            os.wait()
    """) == ["1", "2"]


def test_a_failed_call_runs_again_with_all_that_follow_it(shared):
    def graph():
        pool = shared.executor(resume="mending")
        first = pool.submit(noted, "first")
        return pool.submit(noted, "last", first, pool.submit(os.stat, "data", follow_symlinks=first))

    assert isinstance(failure(graph()), FileNotFoundError)
    assert "Run the program again" in shared.rig.cli("retry", "last", status=1).stderr
    (shared.dir / "data").touch()
    assert result(graph()) == "last" and ran_since(shared) == ["first", "last"]


def test_running_and_waiting_calls_are_joined(shared):
    def graph(pool):
        first = pool.submit(work.wait_for_go, b"x" * LARGE)
        return first, pool.submit(noted, "second", first)

    earlier = graph(shared.executor(resume="joining"))
    shared.started()
    assert earlier[1].task
    pool = shared.executor(resume="joining")
    first, second = graph(pool)
    third = pool.submit(len, first)
    assert (first.task, second.task) == (earlier[0].task, earlier[1].task)
    until(first.running)
    assert not first.cancel()
    assert "of an earlier run, which it has joined" in shared.client.why(f"{pool.jobs[0]}.0").reasons[0].message
    shared.go()
    assert (result(third), result(second), len(result(first))) == (LARGE, "second", LARGE)
    assert (len(shared.rig.lines("pids")), shared.rig.lines("ran")) == (1, ["second"])


@pytest.mark.parametrize("echo", [True, False])
def test_a_joined_call_shows_what_it_prints_from_then_on(shared, capsys, echo):
    def talk(path):
        print("before", flush=True)
        while not os.path.exists(path):
            time.sleep(0.01)
        print("after", flush=True)

    name, path = f"talking-{echo}", str(shared.dir / "go")
    task = shared.executor(resume=name, echo=False).submit(talk, path).task
    until(shared.client.job(task).logs)
    with shared.executor(resume=name, echo=echo) as pool:
        assert pool.submit(talk, path).task == task
        shared.go()
    assert capsys.readouterr().out == "after\n" * echo


def test_prune_frees_the_results_and_what_followed_from_them_is_new(own):
    def run():
        with own.executor(resume="pruning") as pool:
            first = pool.submit(make)
            wait([first, last := pool.options(name="last").submit(noted, "last", first)])
            return first.task.partition(".")[0], last

    job, _ = run()
    assert run()[0] == job and ran_since(own) == ["last"]
    until(lambda: own.client.prune_jobs(job).jobs)
    assert run()[0] != job and ran_since(own) == ["last"]
    until(lambda: own.client.prune("0s") >= 0 and own.stored() == (0, 0, 0))


STALLED = """
import os, time, taskyard

def step(number):
    with open("ran", "a") as file:
        print(VERSION, number, file=file)
    while number == 0 and not os.path.exists("go"):
        time.sleep(0.01)

VERSION = "old"
with taskyard.Executor(1, resume="stalled") as pool:
    futures = [pool.submit(step, number) for number in range(4)]
    print(futures[-1].task.partition(".")[0])
    for future in futures:
        future.result()
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_waiting_calls_that_nobody_wants_any_more_do_not_run(shared, ending):
    program = shared.start(STALLED.replace('"stalled"', f'"stalled {ending}"'))
    job = program.stdout.readline().strip()
    until(lambda: shared.client.wait(job, timeout=0).counts.get("running"))
    program.send_signal(ending)
    program.wait()
    if ending == signal.SIGKILL:
        program = shared.start(STALLED.replace('"stalled"', f'"stalled {ending}"').replace('"old"', '"new"'))
    until(lambda: shared.client.wait(job, timeout=0).counts == {"running": 1, "cancelled": 3})
    shared.go()
    program.wait()
    assert [line for line in shared.rig.lines("ran") if "old" in line] == ["old 0"]


GRAPH = """
import os, time, taskyard

def note(line):
    descriptor = os.open("ran", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{line}\\n".encode())
    os.close(descriptor)

def step(stage, number, *parts):
    note(f"{stage}.{number}")
    while not os.path.exists(f"stage{stage}"):
        time.sleep(0.01)
    return str(sum(map(int, parts)) + number).ljust(300_000 * (number % 2))

with taskyard.Executor(resume="graph") as pool:
    level = []
    for stage in range(4):
        level = [pool.submit(step, stage, number, *level) for number in range(6)]
    print(level[-1].task.partition(".")[0])
    print([int(future.result()) for future in level])
"""


@pytest.mark.slow
def test_a_graph_survives_kills_of_the_server_the_worker_and_the_client(bare):
    rig, finished = bare.rig, set()
    worker = rig.add_worker("w", "--cpus", "2")
    program = bare.start(GRAPH)
    job = program.stdout.readline().strip()
    runs_at_finish = {}

    def finish_stage(stage):
        (bare.dir / f"stage{stage}").touch()
        until(lambda: bare.client.wait(job, timeout=0).counts.get("succeeded") == 6 * (stage + 1), f"stage {stage}")
        until(lambda: any(line.startswith(f"{stage + 1}.") for line in rig.lines("ran")), "the next stage to begin")
        finished.update(f"{stage}.{number}" for number in range(6))
        for name, count in Counter(rig.lines("ran")).items():
            if name in finished:
                runs_at_finish.setdefault(name, count)

    finish_stage(0)
    kill(rig.server_pid)
    rig.start(worker=False)
    finish_stage(1)
    agent = rig.agent_pid(worker.pid)
    kill(worker.pid)
    until(lambda: not any(each.pid == agent for each in rig.processes()), "the agent to follow its supervisor")
    rig.add_worker("w", "--cpus", "2")
    finish_stage(2)
    program.kill()
    program = bare.start(GRAPH)
    assert program.stdout.readline().strip() == job
    (bare.dir / "stage3").touch()

    level = []
    for _ in range(4):
        level = [sum(level) + number for number in range(6)]
    assert (program.stdout.readline().strip(), program.wait()) == (str(level), 0)
    runs = Counter(rig.lines("ran"))
    assert len(runs) == 24 and {name: runs[name] for name in finished} == runs_at_finish
    assert {name[0] for name, count in runs.items() if count > 1} <= {"2"}, "only the worker's death costs a run"


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 201, True])
def test_a_bad_name_is_refused(name):
    with pytest.raises(BadInput, match="resume"):
        taskyard.Executor(resume=name)
