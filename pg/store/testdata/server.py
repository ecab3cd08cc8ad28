"""Serves a new PyTorch store on loopback for each line of input, and prints its address."""
import socket
import sys

import torch.distributed as dist

stores = []
for _ in sys.stdin:
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    stores.append(dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()))
    print(f"127.0.0.1:{port}", flush=True)
