"""Bad options and settings for a shared cluster."""

import os
import shlex

import pytest

from tests.cli.test_bad_input import assert_refusal

# The command line, the cause, and the remedy.
REFUSED = [
    ("submit --nodes 0 -- true", "--nodes: 0", "from 1"),
    ("submit --nodes two -- true", "'two'", "--help"),
    ("submit --nodes 9999999 -- true", "--nodes is past the limit", "--array"),
    ("submit --nodes 2 --array 1-2 -- true", "--nodes already says", "Drop --array"),
    ("submit --nodes 2 --max-running 1 -- true", "--nodes already says", "Drop --max-running"),
    ("submit --nodes 2 --total-cpus 2 --parts 2 -- true", "--nodes already says", "Drop --parts"),
    ("submit --total-cpus 4 -- true", "--parts", "Give both"),
    ("submit --parts 2 -- true", "--total-cpus", "Give both"),
    ("submit --total-cpus -4 --parts 2 -- true", "--total-cpus: -4", "from 1"),
    ("submit --total-cpus 4 --parts 0 -- true", "--parts: 0", "from 1"),
    ("submit --total-cpus 2 --parts 3 -- true", "cannot give 3 parts", "Lower --parts"),
    ("submit --total-cpus 4 --parts 2 --cpus 1 -- true", "--parts already says", "Drop --cpus"),
    ("submit --total-cpus 4 --parts 2 --prefer-rack r -- true", "the freest workers", "--label"),
    ("submit --prefer-host '' -- true", "--prefer-host: ''", "1 to 256"),
    ("submit --prefer-rack a,,b -- true", "--prefer-rack: ''", "1 to 256"),
    ("submit --queue '' -- true", "--queue: ''", "1 to 256"),
    ("update 1 --queue ''", "--queue: ''", "1 to 256"),
    ("submit --key '' -- true", "--key: ''", "1 to 256"),
    ("run --pty -- bash", "needs a terminal", "Drop --pty"),
    ("worker --rack ''", "--rack: ''", "1 to 256"),
    ("config set placement least_lod", "'least_lod'", "least-load, round-robin, most-free, shortest-backlog, pack"),
    ("config set gpu_placement tight", "'tight'", "pack"),
    ("config set order lifo", "'lifo'", "fair, fifo"),
    ("config set backfill maybe", "'maybe'", "true, false"),
    ("config set sharing loose", "'loose'", "borrow, strict"),
    ("config set share_half_life 0s", "'0s'", "more than zero"),
    ("config set max_tasks_per_worker 0", "'0'", "from 1"),
    ("config set gpu_busy_above 1", "has no unit", "4G"),
    ("config set exclude_workers a/b", "cannot name a worker", "letters"),
    ("config set backlog.metric depth", "'depth'", "wait, length"),
    ("config set backlog.sigma -1", "'-1'", "not negative"),
    ("config set backlog.min soon", "'soon'", "90s"),
    ("config set backlog.max 1.5", "'1.5'", "90s"),
    ("config set backlog.top_k 0", "'0'", "from 1"),
    ("config set queues.ci 2", "whole queue", "queues.ci.weight"),
    ("config get queues.ci", "whole queue", "queues.ci.weight"),
    ("config set queues.ci.wieght 2", "'wieght'", "weight"),
    ("config unset queues.ci.wieght", "'wieght'", "weight"),
    ("config set 'queues.c i.weight' 2", "cannot name a queue", "letters"),
    ("config set queues.ci.weight 0", "queues.ci.weight: 0", "from 0.001"),
    ("config set queues.ci.labels big", "'big'", "kind=a100"),
    ("config set queues.ci.users a/b", "cannot name a user", "letters"),
    ("config set queues.ci.placement any", "'any'", "least-load"),
    ("config set queues.ci.max_cpus -1", "'-1'", "not negative"),
    ("config set queues.ci.max_gpus nan", "'nan'", "not negative"),
    ("config set queues.ci.max_gpus_per_user all", "'all'", "not negative"),
    ("config set queues.ci.default_mem 4", "has no unit", "4G"),
    ("config set queues.ci.default_time 0s", "'0s'", "more than zero"),
    ("config set queues.ci.max_time 2", "has no unit", "90s"),
]


@pytest.mark.parametrize(("line", "cause", "remedy"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_mistake_is_refused_before_anything_is_started(rig, line, cause, remedy):
    assert_refusal(rig.cli(*shlex.split(line), status=2), cause, remedy)
    assert not os.path.exists(rig.home.path)


def test_what_only_the_server_can_refuse_changes_nothing(team):
    team.do("config apply -", input='queues.ci.max_time = "1h"\nqueues.theirs.users = ["somebody-else"]')
    jobs = [team.submit(options) for options in ("--time 2h --array 1-2", "--nodes 2", "--total-cpus 4 --parts 2")]
    before = team.rig.client.config(), [job.show() for job in jobs]
    for line, status, cause, remedy in [
        ("submit --queue cj -- true", 2, "no queue named 'cj'", "ci, default, theirs"),
        ("submit --queue theirs -- true", 1, "only for somebody-else", "ci, default"),
        ("submit --queue ci --time 2h -- true", 2, "max_time of queue ci", "Ask for less"),
        ("update 1 --queue cj", 2, "no queue named 'cj'", "ci, default, theirs"),
        ("update 1 --queue theirs", 1, "only for somebody-else", "ci, default"),
        ("update 2 1 --queue ci", 2, "max_time of queue ci", "Ask for less"),
        ("update 1.1 --queue ci", 2, "all in one queue", "whole job"),
        ("update 2 --max-running 1", 2, "all run at once", "Drop --max-running"),
        ("update 3 --cpus 1", 2, "--total-cpus", "Submit it again"),
        ("config unset queues.cj", 1, "no queue named 'cj'", "taskyard queues"),
        ("config unset queues.cj.max_cpus", 1, "no queue named 'cj'", "taskyard queues"),
        ("config get queues.cj.weight", 1, "no queue named 'cj'", "taskyard queues"),
        ("config set queues.ci.default_time 2h", 2, "above its max_time", "Change the other"),
        ("config set backlog.min 5", 2, "needs a duration", "10ms"),
        ("config set backlog.min 1s", 2, "above backlog.max", "Raise that"),
    ]:
        assert_refusal(team.do(line, status=status), cause, remedy)
    assert (team.rig.client.config(), [job.show() for job in jobs]) == before
    assert len(team.rig.client.jobs()) == len(jobs)
