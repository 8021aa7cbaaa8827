"""Paths that are given to the `server` commands."""

from tests.access.test_strangers import certificate


def test_a_tilde_is_the_home_folder(rig, tmp_path):
    certificate(tmp_path / "own", "localhost")
    options = ["--no-worker", "--listen=127.0.0.1:0", "--tls-cert=~/own.crt", "--tls-key=~/own.key"]
    rig.cli("server", "start", *options, env={"HOME": str(tmp_path)})
    assert rig.home.options().tls_cert == str(tmp_path / "own.crt")
    rig.cli("server", "backup", "~/copy.db", env={"HOME": str(tmp_path)})
    assert (tmp_path / "copy.db").stat().st_size
