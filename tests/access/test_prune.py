"""`prune` of single jobs, which their owners may do."""

from tests.rig import until


def test_an_owner_prunes_one_job_and_nothing_else(site):
    alice, bob = site.user("alice"), site.user("bob")
    alice.add_worker("hers", "--gpus", "none")
    large, other = (alice.submit(["echo", word]) for word in ("large", "other"))
    held = alice.submit(["true"], hold=True)
    until(lambda: large.state == other.state == "succeeded")

    assert "belongs to alice" in bob.cli("prune", large, status=1).stderr
    assert "only an admin" in alice.cli("prune", "--older-than", "0s", status=1).stderr
    assert "as a whole" in alice.cli("prune", f"{large}.0", status=2).stderr
    assert "nothing to prune was named" in alice.cli("prune", status=2).stderr
    assert "cannot be pruned" in alice.cli("prune", "all", status=2).stderr
    assert large.logs() == b"large\n"

    said = alice.cli("prune", large, held, status=1).stderr
    assert "pruned 1 job" in said and f"job {held} had not finished" in said
    assert (large.show().pruned, other.logs(), held.state) == (True, b"other\n", "held")
