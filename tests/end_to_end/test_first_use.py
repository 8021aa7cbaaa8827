import gzip

from tests.rig import until


def test_the_first_command_starts_all_that_it_needs_and_stop_ends_it(rig):
    first, second = rig.cli("run", "--", "echo", "hello"), rig.cli("run", "--", "echo", "again")
    assert (first.stdout, second.stdout) == ("hello\n", "again\n")
    assert "started a local server" in first.stderr
    assert "started" not in second.stderr
    rig.cli("server", "stop")
    until(lambda: not rig.processes())


def test_each_line_of_a_file_becomes_a_task(yard):
    names = [f"file {number}.txt" for number in range(20)]
    for name in names:
        (yard.dir / name).write_text(name)
    (yard.dir / "files.txt").write_text("\n".join(names))
    yard.cli("run", "--each", "files.txt", "--", "gzip", "-k", "{}")
    assert [gzip.decompress((yard.dir / f"{name}.gz").read_bytes()).decode() for name in names] == names
