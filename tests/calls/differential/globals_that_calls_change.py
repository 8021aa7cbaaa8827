from chosen import Pool

count = 0
seen = []


def add(value, history=[]):  # noqa: B006
    global count
    count += 1
    seen.append(value)
    history.append(value)
    return count, len(seen), len(history)


def look():
    return count, seen


with Pool(1) as pool:
    print(list(pool.map(add, "abc")), pool.submit(look).result(), pool.submit(add, "d").result(), count, seen)
