from chosen import Pool

for options in ({"max_workers": 0}, {"initializer": 3}, {"max_tasks_per_child": 0}, {"max_tasks_per_child": 1.5}):
    try:
        Pool(**options)
    except (ValueError, TypeError) as error:
        print(isinstance(error, ValueError))
with Pool(1) as pool:
    try:
        pool.map(abs, [1], chunksize=0)
    except ValueError:
        print("no chunks")
try:
    pool.submit(abs, 1)
except RuntimeError as error:
    print(error)
