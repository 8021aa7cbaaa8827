"""pandas' private table of options. This module does not import pandas."""

import sys
from functools import reduce
from operator import getitem


def changed_options() -> dict[str, object]:
    """Return the options that differ from their defaults. `get_option` would warn of each one that is deprecated."""
    config = sys.modules["pandas._config.config"]
    values = {name: reduce(getitem, name.split("."), config._global_config) for name in config._registered_options}
    return {name: value for name, value in values.items() if value != config._registered_options[name].defval}
