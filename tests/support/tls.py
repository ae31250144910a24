"""A private CA, and a certificate from it for loopback."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def private_ca(folder, *hosts):
    """Writes the server's files under MinIO's names, and returns the CA's file."""
    folder.mkdir()
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, issuer = datetime.now(UTC), x509.Name.from_rfc4514_string(f"CN={folder.name} CA")

    def certificate(name, own_key, *extensions):
        builder = x509.CertificateBuilder(
            issuer,
            name,
            own_key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),
            now + timedelta(days=1),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(own_key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        ):
            builder = builder.add_extension(extension, critical=False)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=True)
        return builder.sign(ca_key, SHA256()).public_bytes(Encoding.PEM)

    signs = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    loopback = x509.SubjectAlternativeName([address, *map(x509.DNSName, hosts)])
    ca = folder / "ca.pem"
    ca.write_bytes(certificate(issuer, ca_key, x509.BasicConstraints(True, None), signs))
    (folder / "public.crt").write_bytes(certificate(x509.Name([]), key, loopback))
    (folder / "private.key").write_bytes(
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    return ca
