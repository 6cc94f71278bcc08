"""Creates the TLS key and certificate with which a run's agents authenticate each other."""

import contextlib
import os

# The name in the certificate. Peers are checked by their key, not by their host name.
SUBJECT = "psboot"
_CERTIFICATE = b"-----BEGIN CERTIFICATE-----"
# The pid of the child that is generating a key, and the pipe to read the key from.
_key_generators: list[tuple[int, int]] = []


def generate_ahead() -> None:
    """Fork a child that prepares the next `generate`. Call this before any thread is started.

    Importing cryptography is a fifth of a launcher's start, and a thread would hold the GIL.
    """
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        if (child := os.fork()) == 0:
            try:
                os.closerange(0, 3)
                os.write(writer, generate())
            finally:
                os._exit(0)
        _key_generators.append((child, os.dup(reader)))
    os.close(reader)
    os.close(writer)


def generate() -> bytes:
    """Return a fresh key and its self-signed certificate, as PEM."""
    if _key_generators:
        child, reader = _key_generators.pop()
        with open(reader, "rb") as pipe:
            pregenerated = pipe.read()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)
        if pregenerated:
            return pregenerated
    # Imported here because agents only read credentials, and this would cost each 10 MB.
    import datetime as dt

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SUBJECT)])
    now = dt.datetime.now(dt.timezone.utc)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - dt.timedelta(days=30))
        .not_valid_after(now + dt.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SUBJECT)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private + certificate.public_bytes(pem)


def split(pem: bytes) -> tuple[bytes, bytes]:
    """Return the key and the certificate."""
    key, _, certificate = pem.partition(_CERTIFICATE)
    return key, _CERTIFICATE + certificate
