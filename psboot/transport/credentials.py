"""The key that a run's agents show each other."""

# The name in the certificate. It is the key that is checked, not where a node stands.
SUBJECT = "psboot"
_CERTIFICATE = b"-----BEGIN CERTIFICATE-----"


def generate() -> bytes:
    """Return a fresh key and its self-signed certificate, as PEM."""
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
