"""Usage: stand_in.py ADDRESS ARGUMENT... Stands for a rank that `fork_server.py` runs."""

import marshal
import os
import socket
import sys

server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(sys.argv[1])
namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in ("user", "mnt", "net")]
request = marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd()))
socket.send_fds(server, [request], [0, 1, 2, *namespaces])
status = int(server.recv(16))
if status < 0:
    os.execvp("sh", ["sh", "-c", f"kill {status} $$"])
os._exit(status)
