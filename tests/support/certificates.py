"""Certificates for servers on loopback."""

import subprocess


def certificate(folder, name, *flags):
    """The paths of a certificate for 127.0.0.1, and of its key."""
    paths = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", paths[0], "-keyout", paths[1], *flags]
    subprocess.run(command, check=True, capture_output=True)
    return paths
