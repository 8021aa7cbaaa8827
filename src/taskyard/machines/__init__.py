"""Workers on machines that the server reaches over SSH.

On the server, `ssh.py` runs `bootstrap.py` on the machine, which installs the release that `bundle.py` packs. That
release then runs `link.py`, which keeps the worker running. `tunnel.py` carries the worker's connections.
"""
