"""The state of a client that its calls may depend on: how the client captures it, and how a runner adopts it."""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from taskyard.hooks.import_hooks import after_import
from taskyard.inheritance import settings
from taskyard.pickling import Purpose, classes, dumps, script

if TYPE_CHECKING:
    from taskyard.inheritance.frozen import Stored
    from taskyard.inheritance.logs import Relay
    from taskyard.inheritance.variables import Updater, Value

Initializer = tuple[Callable[..., object], tuple[object, ...]]


class Setup(NamedTuple):
    """The state that a client passes on to its runners.

    Some fields are pickles, which are opened only when needed, since that imports modules.
    """

    client: str  # the name of its session
    executor: str  # empty if the runner is shared among executors
    is_detached: bool  # its calls outlive the client, so results and logs do not go straight back to it
    argv: list[str]
    script_attributes: dict[str, object]  # `__file__` and `__doc__`
    interpreter: settings.InterpreterSettings
    libraries: dict[str, bytes]  # settings, by the module that they belong to
    variables: bytes | None  # of the user's own modules
    modules: frozenset[str]  # the names of the modules in `variables`
    logging: bytes | None
    initializer: bytes | None


def capture(
    client: str,
    executor: str = "",
    *,
    detach: bool = False,
    initializer: Initializer | None = None,
    with_variables: bool = True,
) -> bytes:
    """Return the pickled `Setup` of this process. `with_variables` includes the variables of its modules."""
    from taskyard.inheritance import logs, variables

    main = vars(sys.modules["__main__"])
    snapshot, log_config = variables.capture() if with_variables else None, logs.capture()
    setup = Setup(
        client=client,
        executor=executor,
        is_detached=detach,
        argv=[str(argument) for argument in sys.argv],
        script_attributes={name: main[name] for name in ("__file__", "__doc__") if isinstance(main.get(name), str)},
        interpreter=settings.capture_interpreter(),
        libraries=settings.capture_libraries(),
        variables=pickle.dumps(snapshot) if snapshot and snapshot.modules else None,
        modules=frozenset(snapshot.modules if snapshot else ()),
        logging=pickle.dumps(log_config) if log_config else None,
        initializer=_pickle_initializer(initializer) if initializer else None,
    )
    return pickle.dumps(setup, pickle.HIGHEST_PROTOCOL)


def variables_in(setup: Setup) -> "Iterator[tuple[str, tuple[str, ...], Value]]":
    """Yield each module variable of a setup: the module's name, the path within the module, and the value."""
    if setup.variables:
        for name, values in pickle.loads(setup.variables).modules.items():
            for path, value in values.items():
                yield name, path, value


def origin_of(captured: bytes) -> str:
    """Digest the parts of a captured setup by which a context's loader might choose what to load."""
    setup: Setup = pickle.loads(captured)
    versions = {(name, path): value.version for name, path, value in variables_in(setup)}
    return hashlib.sha256(ascii([setup.argv[1:], sorted(versions.items())]).encode()).hexdigest()


def _pickle_initializer(initializer: Initializer) -> bytes:
    from taskyard.pickling.memmaps import as_inherited

    function, arguments = initializer
    try:
        return dumps((function, tuple(map(as_inherited, arguments))), Purpose.CALL)
    except Exception as error:
        error.add_note(
            "The executor's initializer or its arguments cannot be sent to another process. "
            "To share a lock, a queue or a value, use a multiprocessing.Manager."
        )
        raise


class Heir:
    """Applies a client's `Setup` in a runner.

    Call `prepare` before a call is unpickled, and `complete` between that and running it. A replica adopts one setup
    after another. It takes over only what differs, so that its context's settings last.
    """

    def __init__(self) -> None:
        self._stored: Stored | None = None  # the client's own modules, as its job has stored them
        if "TASKYARD_MODULES" in os.environ:
            from taskyard.inheritance import frozen

            self._stored = frozen.install(
                os.environ.pop("TASKYARD_MODULES"), os.environ.get("TASKYARD_WORK_FOLDER", "")
            )
        self.relay: Relay | None = None
        self._setup: Setup | None = None
        self._earlier: Setup | None = None  # the last one to be completed
        self._updater: Updater | None = None
        self._initializer: Initializer | None = None
        self._initialized: set[str] = set()  # the executors whose initializer has run here
        self._libraries: dict[str, bytes] = {}  # the settings that are in force
        self._watched: set[str] = set()
        after_import(self._watched, self._on_import)

    def has_older_modules(self, checksums: bytes) -> bool:
        """Return whether a job with these checksums of its modules needs another process than this replica."""
        return self._stored is not None and self._stored.is_outdated(checksums)

    def prepare(self, setup: Setup) -> None:
        """Take over what modules may look at while they are imported."""
        self._setup = setup
        script.serve_client(setup.client)
        script.globals_of("__main__", setup.script_attributes)
        classes.known_to_client.clear()
        classes.client_collects = not setup.is_detached
        if self._differs("argv"):
            sys.argv[:] = setup.argv
        if self._differs("interpreter"):
            settings.adopt_interpreter(setup.interpreter)
        self._configure_logging(setup)
        self._watched.clear()
        if setup.modules and setup.variables and self._updater is None:
            from taskyard.inheritance.variables import Updater  # while nothing that it imports is watched

            self._updater = Updater()
        self._watched.update(setup.libraries, setup.modules)
        for name in self._watched & sys.modules.keys():
            self._on_import(sys.modules[name])
        is_due = setup.initializer and setup.executor not in self._initialized
        self._initializer = pickle.loads(setup.initializer) if setup.initializer and is_due else None

    def complete(self) -> None:
        """Take over what the imports may have changed since `prepare`, and run the initializer."""
        assert self._setup is not None
        if self._differs("interpreter"):
            settings.adopt_warning_filters(self._setup.interpreter)
        self._configure_logging(self._setup)
        if self._initializer:
            function, arguments = self._initializer
            try:
                with script.pinning_changes(getattr(getattr(function, "__code__", None), "co_names", ())):
                    function(*arguments)
            except BaseException as error:
                error.add_note("The executor's initializer raised this, so the call did not run.")
                raise
            self._initialized.add(self._setup.executor)
        self._earlier = self._setup

    def _differs(self, part: str) -> bool:
        """Return whether this field of the setup differs from that of the last completed one."""
        return self._earlier is None or bool(getattr(self._earlier, part) != getattr(self._setup, part))

    def explain(self, error: BaseException) -> None:
        """Add a note to a call's error if it may come from a variable that could not be sent."""
        if self._updater:
            self._updater.explain(error)

    def _configure_logging(self, setup: Setup) -> None:
        if (setup.logging or self.relay) and (self._differs("logging") or self._differs("is_detached")):
            from taskyard.inheritance.logs import Relay

            self.relay = self.relay or Relay()
            self.relay.configure(pickle.loads(setup.logging) if setup.logging else None, forwards=not setup.is_detached)

    def _on_import(self, module: ModuleType) -> None:
        """Give a module that has been imported the client's settings and variables."""
        assert self._setup is not None
        name, setup = module.__name__, self._setup
        if name in setup.libraries and self._libraries.get(name) != setup.libraries[name]:
            self._libraries[name] = setup.libraries[name]
            settings.adopt_library(module, setup.libraries[name])
        if name in setup.modules and setup.variables and self._updater:
            with script.only_adding():
                self._updater.update(module, setup.variables)
