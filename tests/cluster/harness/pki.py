"""A throwaway certificate authority, and a kubeconfig for each identity."""

import json
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address, ip_network

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from tests.cluster.harness.layout import ADDRESS, API, NODES, SERVICES, SPARE, STATE

_AUTHORITY = "CN=test-ca"


def create():
    signer = new_key("ca")
    signs = x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    _certify("ca", signer, _AUTHORITY, signer, x509.BasicConstraints(True, None), signs)
    new_key("tokens")

    def identity(name, subject, *addresses):
        both = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        extensions = [x509.ExtendedKeyUsage(both)]
        if names := [x509.IPAddress(ip_address(address)) for address in addresses]:
            extensions.append(x509.SubjectAlternativeName(names))
        _certify(name, new_key(name), subject, signer, *extensions)
        files = {"client-certificate": f"{STATE}/{name}.crt", "client-key": f"{STATE}/{name}.key"}
        write_kubeconfig(STATE / f"{name}.conf", files)

    identity("admin", "CN=admin,O=system:masters")
    identity("api", "CN=apiserver", ADDRESS["control"], ip_network(SERVICES)[1])
    for node in (*NODES, SPARE):
        identity(node, f"CN=system:node:{node},O=system:nodes", ADDRESS[node])


def write_kubeconfig(path, user):
    cluster = {"server": API, "certificate-authority": f"{STATE}/ca.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
    }
    path.write_text(json.dumps(config))
    return path


def new_key(name):
    key = ec.generate_private_key(ec.SECP256R1())
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL)
    (STATE / f"{name}.key").write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    return key


def _certify(name, key, subject, signer, *extensions):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(_AUTHORITY),
        subject_name=x509.Name.from_rfc4514_string(subject),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(hours=1),
        not_valid_after=now + timedelta(days=30),
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
    certificate = builder.sign(signer, hashes.SHA256())
    (STATE / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
