"""A throwaway nginx on loopback, in front of servers that the caller has started."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

# Buffering is left on, and even events are compressed: a proxy at its least helpful.
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    gzip on;
    gzip_types *;
    gzip_proxied any;
    map $http_upgrade $hop {{ default upgrade; "" close; }}
    upstream nodes {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://nodes;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $hop;
            {directives}
        }}
    }}
}}
"""


@contextlib.contextmanager
def nginx(*urls, directives=""):
    """Yields the URL of a proxy that shares requests among `urls`."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        raise RuntimeError("nginx is not on PATH. ./run test installs it.")
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in urls)
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        # Bound and not listening: nginx can have the port, and no other test is given it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        config = _CONFIG.format(servers=servers, port=port, directives=directives)
        Path(folder, "nginx.conf").write_text(config)
        process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
        try:
            while not Path(folder, "nginx.pid").exists():  # It is written after `listen`.
                if process.poll() is not None:
                    raise RuntimeError("nginx did not start.")
                time.sleep(0.005)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()
