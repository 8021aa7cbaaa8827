import asyncio

from chosen import Pool


async def main(pool):
    loop = asyncio.get_running_loop()
    return await asyncio.gather(*(loop.run_in_executor(pool, pow, 2, power) for power in range(4)))


seen = []
with Pool(2) as pool:
    print(asyncio.run(main(pool)))
    pool.submit(abs, -1).add_done_callback(lambda future: seen.append(future.result()))
print(seen)
