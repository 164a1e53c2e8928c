"""Runs nginx as a reverse proxy in front of test servers."""

import shutil
import socket
import subprocess

from processes import find_free_port, wait_until

NGINX_CONFIG_TEMPLATE = """
daemon off; master_process off; pid nginx.pid; error_log stderr error;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    map $http_upgrade $connection_upgrade {{ default upgrade; '' ''; }}
    upstream replicas {{ {servers} keepalive 8; }}
    server {{
        listen 127.0.0.1:{port} {tls};
        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection $connection_upgrade;
            client_max_body_size 0;
            client_body_buffer_size 1m;
        }}
    }}
}}
"""
TLS_DIRECTIVES = "ssl; ssl_certificate certificate.pem; ssl_certificate_key key.pem"


class NginxProxy:
    """An nginx that balances `servers`. With `tls`, it uses the self-signed certificate at `certificate_path`."""

    def __init__(self, directory, servers, tls=False):
        self.port = find_free_port()
        self.certificate_path = directory / "certificate.pem"
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -subj /CN=test"
            options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", self.certificate_path]
            subprocess.run(["openssl", *command.split(), *options], cwd=directory, check=True, capture_output=True)
        replicas = " ".join(f"server 127.0.0.1:{server.port} fail_timeout=1s;" for server in servers)
        config = NGINX_CONFIG_TEMPLATE.format(servers=replicas, port=self.port, tls=TLS_DIRECTIVES if tls else "")
        (directory / "nginx.conf").write_text(config)
        nginx = shutil.which("nginx") or "/usr/sbin/nginx"
        self._process = subprocess.Popen([nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"])
        wait_until(self._is_listening)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def _is_listening(self):
        assert self._process.poll() is None, "nginx did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
