from chosen import Pool

with Pool(2) as pool:
    print(list(pool.map(pow, range(9), (power for power in range(7)), chunksize=3)), list(pool.map(abs, [])))
    results = pool.map(divmod, [6, 6, 6], [2, 0, 3])
    print(next(results))
    try:
        next(results)
    except ZeroDivisionError:
        print("failed", list(results))
