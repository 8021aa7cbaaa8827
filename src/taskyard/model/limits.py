"""The documented limits on input. Input past one is refused before any work is done on it."""

MAX_TASKS = 10_000_000  # in one job
MAX_SPREAD = 10_000  # tasks of --nodes or --parts
MAX_INDEX = 2**53 - 1  # the last integer that every JSON reader holds exactly
MAX_ITEM_BYTES = 64 * 1024  # a line or row; Linux passes at most 128 KiB in one argument or variable
MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # one argument, or one variable with its name
MAX_COMMAND_BYTES = 2 * 1024 * 1024  # arguments and environment together
MAX_SCRIPT_BYTES = 4 * 1024 * 1024  # a script that is stored with its job
MAX_BODY_BYTES = 128 * 1024 * 1024  # an HTTP request's body, or a file of items
MAX_SELECTOR_BYTES = 60_000  # all the ids of one request; they travel in its address
MAX_NAME_LENGTH = 256  # names, keys and labels
MAX_AMOUNT = 1_000_000_000  # CPUs, GPUs, named resources, counts and priorities
MAX_SIZE_BYTES = 2**60  # any size that a user gives, such as --mem
MAX_DURATION_SECONDS = 100 * 365 * 86400
MAX_INPUT_BYTES = 1024 * 1024  # one piece of what is piped to a task
MAX_POOL_WORKERS = 10_000
MAX_POOL_WORKER_GPUS = 64
MAX_MEMBER_INDEX = 10**9 - 1  # of `sbatch --array`, since it is part of the member's id
MAX_SPELLED_OUT = 100_000  # hosts or members in Slurm's brackets, where they must be listed one by one
MAX_TRACE_LINE_BYTES = 16 * 1024 * 1024  # one line of a trace for `simulate`
MAX_SIMULATED_WORKERS = 100_000
MAX_SIMULATED_GPUS = 1_000_000
MAX_FILL_TASKS = 2_000_000  # the tasks that `simulate --fill` offers
MAX_COMPARED_RUNS = 12  # the runs of `simulate --compare`
