"""Each format of trace and of cluster, with its oddities."""

import gzip

import pytest

from taskyard.model.errors import BadInput
from taskyard.simulate import traces
from tests.simulate.lab import NODES, PODS, history, swf, swf_row

LOG = swf(4, (0, 100, 4, 200), (10, 50, 2, 60))
SACCT = """\
JobID|JobName|User|Partition|Submit|Eligible|Start|End|Elapsed|Timelimit|State|AllocTRES
7|a|b|ann|gpu|2024-05-01T10:00:00|2024-05-01T10:00:00|2024-05-01T10:00:30|2024-05-02T11:00:30|1-01:00:00|2-00:00:00|\
COMPLETED|billing=8,cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=62.50G,node=2
7.batch|batch|||2024-05-01T10:00:30|2024-05-01T10:00:30|2024-05-01T10:00:30|2024-05-02T11:00:30|1-01:00:00||COMPLETED|cpu=4
8_1|"x|bob|cpu|2024-05-01T10:01:00|2024-05-01T10:05:00|2024-05-01T10:05:00|2024-05-01T10:06:30|01:30|UNLIMITED|\
CANCELLED by 0|cpu=2K,node=1
8_[2-9]|x|bob|cpu|2024-05-01T10:01:00|Unknown|Unknown|Unknown|00:00:00|Partition_Limit|PENDING|
9|x|bob|cpu|2024-05-01T10:01:00|2024-05-01T10:01:00|None|2024-05-01T10:02:00|00:00:00|10:00|CANCELLED by 5|
10|x|bob|cpu|2024-05-01T10:01:00|2024-05-01T10:01:00|2024-05-01T10:02:00|Unknown|00:09:00|10:00|RUNNING|cpu=1,node=1
"""


def read(lab, text, **options):
    return traces.read(lab.file("trace", text), **options)


def sizes(workload):
    return [
        (each.task_config.request.cpus / 1000, *each.seconds, each.task_config.time_limit_seconds)
        for each in workload.arrivals
    ]


def test_a_logs_gaps_are_filled_or_its_rows_skipped_and_counted(lab):
    rows = [
        swf_row(50, 10, -1, 20, allocated=3),
        "; a comment among the rows\n",
        swf_row(0, 7.5, 2, user=-1, allocated=4),
        *(swf_row(0, 0, 1), swf_row(0, -1, 1), swf_row(0, 5, -1), swf_row(-1, 5, 1), swf_row(60, 5, 9, 5)),
        *(swf_row(70, s, 1, 30, number=9, status=status) for s, status in ((20, 1), (12, 2), (8, 3))),
    ]
    workload = read(lab, swf(8, *rows))
    assert sizes(workload) == [(2, 7.5, 7.5), (3, 10, 20), (9, 5, 5), (1, 20, 30)]
    assert [each.user for each in workload.arrivals[:2]] == ["unknown", "user1"]
    assert lab.figures(swf(8, *rows))["skipped_by_reason"] == {
        "no run time": 2,
        "no size": 1,
        "no submit time": 1,
        "too large for the cluster": 1,
        "part of a job that also has a row as a whole": 2,
    }


@pytest.mark.parametrize(
    ("header", "cpus"),
    [("; MaxProcs: 64 (48 16)\n", 64), (";MaxNodes: 10\n; MaxProcs: -1\n", 10), ("; MaxNodes: 2\n", 6), ("", 6)],
)
def test_the_size_of_a_logs_machine(lab, header, cpus):
    assert lab.figures(header + swf_row(0, 5, 6))["cpus"] == cpus


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(LOG.encode()),
        "\ufeff" + LOG.replace("\n", "\r\n\r\n"),
        LOG.replace(" ", "\t").rstrip(),
        "; Acknowledge: G\xf6ran\n".encode("latin-1") + b";\n" * 200 + LOG.encode(),
    ],
    ids=["gzip", "windows", "tabs", "long header"],
)
def test_a_log_reads_alike_however_it_was_saved(lab, saved):
    assert lab.figures(saved) == lab.figures(LOG)


def test_the_order_of_a_logs_rows_does_not_matter(lab):
    rows = [swf_row(0, 10 * number, 1, number=number) for number in (1, 2, 3)]
    assert lab.starts(swf(1, *reversed(rows)), order="fifo") == [0, 10, 30]


def test_sacct_gives_jobs_that_ended_and_not_their_steps(lab):
    workload = read(lab, SACCT)
    assert sizes(workload) == [(8, 90_000, 172_800), (2048, 90, None)]
    first, second = workload.arrivals
    assert (first.user, first.queue, first.hosts, first.waits) == ("ann", "gpu", 2, (30,))
    assert (first.task_config.request.gpus, first.task_config.request.mem_bytes) == (2000, 62.5 * 2**30)
    assert second.at - first.at == 300
    assert workload.skipped == {"a step of a job": 1, "never ran": 2, "not ended": 1}
    found = lab.figures(SACCT)
    assert (found["cpus"], found["gpus"], found["max_wait"], found["recorded"]["max_wait"]) == (2056, 2, 0, 30)


@pytest.mark.parametrize(("asked", "gigabytes"), [("2Gc", 8), ("2Gn", 4), ("2G", 2), ("2048", 2), ("0?", 0)])
def test_sacct_with_other_columns(lab, asked, gigabytes):
    workload = read(lab, f"Submit|ElapsedRaw|TimelimitRaw|NCPUS|NNodes|ReqMem|\n1700000000|75|2|4|2|{asked}|\n")
    assert sizes(workload) == [(4, 75, 120)]
    assert workload.arrivals[0].task_config.request.mem_bytes == gigabytes * 2**30


def test_a_job_of_sacct_may_be_named_like_a_spreadsheets_last_row(lab):
    assert sizes(read(lab, "JobName|Submit|ElapsedRaw|NCPUS\nsum|1700000000|75|4\n")) == [(4, 75, None)]


def test_a_job_that_is_too_wide_for_any_worker_is_spread_over_several(lab):
    found = lab.figures(swf(16, (0, 100, 12, 100), (0, 10, 8, 10), (0, 1, 17)), "[[workers]]\ncount = 2\ncpus = 8")
    assert (found["jobs"], found["max_wait"], found["skipped"]) == (2, 100, 1)
    assert found["utilization"] == pytest.approx((1200 + 80) / (16 * 110))


def test_alibabas_tasks_keep_to_the_models_that_they_name(lab):
    nodes = NODES + "a,8000,1024,1,T4\nb,8000,1024,2,V100\nc,8000,1024,0,\n"
    pods = PODS + "".join(
        f"p,{row}\n"
        for row in (
            "1000,1,2,1000,V100|A10,LS,Running,0,100,0",
            "1000,1,1,500,V100,LS,Running,1,51,1",
            "1000,1,1,500,nan,LS,Running,2,52,2",
            "8000,0,0,0,,BE,Running,3,53,3",
            "1000,1,1,1000,P100,LS,Running,4,54,4",
            "1000,1,1,1000,,LS,Pending,5,55,",
        )
    )
    assert lab.starts(pods, nodes) == [0, 100, 2, 3]
    assert lab.figures(pods, nodes)["skipped_by_reason"] == {"could never start": 1, "never ran": 1}
    spreadsheet = (
        "Pods of May\n\n"
        + pods.replace(",", " ; ").replace("cpu_milli", "CPU milli")
        + ";;;;;;;;;;\nTotal;1;1;1;1;;;;1;1;1"
    )
    assert lab.figures(spreadsheet, nodes) == lab.figures(pods, nodes)


def test_a_cluster_file_replaces_the_traces_workers_or_adds_to_them(lab):
    trace = history([{"cpus": 4, "gpus": 1}], {"gpus": 1, "tasks": [10] * 5})
    more = '[[workers]]\nname = "new"\ncpus = 4\ngpus = 4\n'
    assert lab.starts(trace) == [0, 10, 20, 30, 40]
    assert lab.starts(trace, more) == [0, 0, 0, 0, 10]
    assert lab.starts(trace, f"keep = true\n{more}") == [0] * 5


@pytest.mark.parametrize(
    ("trace", "cluster", "words"),
    [
        ("", None, "trace is empty"),
        ("hello\n", None, "line 1, is in no format"),
        (LOG.encode("utf-16"), None, "UTF-16"),
        (gzip.compress(LOG.encode())[:-12], None, "cut short"),
        (LOG + "\n3 20 0 5\n", None, "line 5: it has 4 fields, not 18"),
        (LOG + swf_row(5, "soon", 1), None, "line 4: the run time is 'soon', which is not a number"),
        (LOG + swf_row("nan", 1, 1), None, "line 4: the time of submission"),
        (LOG + swf_row(1, "1e300", 1), None, "line 4: the run time is '1e300', which is outside"),
        (swf(4, (0, 0, 1)), None, "has no job that ran"),
        (SACCT.replace("10:05:00", "noon"), None, "line 4: eligible is '2024-05-01Tnoon'"),
        (SACCT + "11|x\n", None, "line 8, has 2 cells"),
        ("JobID|JobName|State\n1|x|FAILED\n", None, "has no column Submit.\nMake it with `sacct"),
        (PODS + "p,12.000,1,0,0,,,,0,1,0\n", NODES, "line 2: cpu_milli is '12.000'"),
        (PODS + "p,1,1,1,1500,,,,0,1,0\n", NODES, "line 2: gpu_milli"),
        (PODS + "p,1,1,0,0,,,,0,1,0\n", None, "Give the list of nodes as --cluster"),
        ("cpu_milli,memory_mib,num_gpu,gpu_milli\n1,1,1,1\n", None, "Add --fill"),
        (NODES + "a,1,1,1,T4\n", None, "Give it as --cluster"),
        (history([], {"tasks": [-1]}), None, "line 2: Expected `float` >= 0"),
        (history([], {"tasks": [1]}, {"tasks": [1], "mem": "4"}), None, "line 3: --mem: '4' has no unit"),
        (history([], {"tasks": [1]})[:-9], None, "line 2: Input data was truncated"),
        (LOG, "\n[[workers]]\ncpus = many\n", r"cluster describes no cluster: .*line 3"),
        (LOG, "[[workers]]\ncpus = 1\ngpu = 1\n", "unknown field `gpu`"),
        (LOG, "[[workers]]\ncpus = 0\n", "cluster: worker 'worker1': 0 is out of range"),
        (LOG, "[[workers]]\ncpus = 1\ncount = 1000000000\n", "past the limit of 100,000 workers"),
        (LOG, NODES + "a,1,1,1,T4\na,1,1,1,T4\n", "2 workers are named 'a'"),
        (LOG, NODES + "a,1,1,one,T4\n", "cluster, line 2: gpu is 'one'"),
    ],
    ids=lambda value: "",
)
def test_bad_input_is_named(lab, trace, cluster, words):
    with pytest.raises(BadInput, match=words) as caught:
        lab.study(trace, cluster)
    assert str(caught.value).count("\n") <= 1
