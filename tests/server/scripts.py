"""Shell for tasks that a test paces through files in their directory."""


def await_file(name):
    return f"until [ -e {name} ]; do sleep 0.05; done"


GATED = f"echo $$ >> started; {await_file('go')}; echo done"
