"""A rank that uses Slurm's libpmi2 directly, as MVAPICH2 and Intel MPI can. It publishes its rank and its argument."""

import os
import sys
from ctypes import CDLL, byref, c_int, create_string_buffer

pmi = CDLL("libpmi2.so.0")
spawned, size, rank, appnum, found = (c_int() for _ in range(5))
value = create_string_buffer(1024)


def read(function, *before, after=()):
    assert function(*before, value, len(value), byref(found), *after) == 0
    return value.value.decode()


assert pmi.PMI2_Init(byref(spawned), byref(size), byref(rank), byref(appnum)) == 0
assert pmi.PMI2_KVS_Put(b"key%d" % rank.value, f"{rank.value}{sys.argv[1]}".encode()) == 0
if os.environ["SLURM_LOCALID"] == "0":
    assert pmi.PMI2_Info_PutNodeAttr(b"leader", b"%d" % rank.value) == 0
leader = read(pmi.PMI2_Info_GetNodeAttr, b"leader", after=[1])
assert pmi.PMI2_KVS_Fence() == 0
others = [read(pmi.PMI2_KVS_Get, None, -1, b"key%d" % other) for other in range(size.value)]
mapping = read(pmi.PMI2_Info_GetJobAttr, b"PMI_process_mapping")
os.write(1, f"{rank.value} of {size.value}: {' '.join(others)} {mapping} {leader}\n".encode())
assert pmi.PMI2_Finalize() == 0
