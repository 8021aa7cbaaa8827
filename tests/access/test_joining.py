import taskyard


def test_skeleton(site):
    alice = site.user("alice")
    alice.add_worker("a", "--cpus", 2, "--gpus", "none")
    out = alice.cli("run", "--", "sh", "-c", "taskyard run -- echo hi").stdout
    assert out == "hi\n"
    with taskyard.Executor(client=alice.client) as pool:
        assert pool.submit(bytes.upper, b"x" * 1000000).result(60) == b"X" * 1000000
