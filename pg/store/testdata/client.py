"""Uses the store at 127.0.0.1:PORT through PyTorch's client."""
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist


def connect():
    return dist.TCPStore("127.0.0.1", int(sys.argv[1]), world_size=4, timeout=timedelta(seconds=120))


def raises(error, call, *args):
    try:
        call(*args)
    except error:
        return True
    return False


s = connect()
assert s.get("from go") == b"hello"
assert s.add("n", 5) == 5 and s.add("n", -7) == -2
s.append("text", "ab")
s.append("text", "cd")
s.multi_set(["a", "b"], ["1", ""])
assert s.multi_get(["b", "text", "a"]) == [b"", b"abcd", b"1"]
assert s.compare_set("swap", "old", "new") == b"old" and not s.check(["swap"])
assert s.compare_set("swap", "", "first") == b"first"
assert s.compare_set("swap", "other", "second") == b"first"
assert s.delete_key("swap") and not s.delete_key("swap")
assert sorted(s.list_keys()) == ["a", "b", "from go", "n", "text"]
assert s.num_keys() == 6
assert raises(dist.DistStoreError, s.wait, ["never"], timedelta(milliseconds=50))
assert raises(dist.QueueEmptyError, s.queue_pop, "q", False)

clients = [connect() for _ in range(3)]
with ThreadPoolExecutor(3) as pool:
    list(pool.map(lambda c: c.barrier("meet", 3), clients))
    pops = [pool.submit(c.queue_pop, "q") for c in clients]
    s.set("popping", "")
    assert sorted(p.result() for p in pops) == [b"0", b"1", b"2"]
assert s.queue_len("q") == 0

s.queue_push("to go", "bye")
dist.PrefixStore("p", s).set("big", b"x" * (8 << 20))
assert s.check(["p/big"])
