"""A fleet's own certificate authority, its server's certificate, and its clients' keys, all as PEM."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from drod.fleet.folders.address import LOOPBACK, Address

_LIFETIME = timedelta(days=20 * 365)
_CLOCK_SLACK = timedelta(days=1)


class Pair(NamedTuple):
    public: str
    """A certificate, or a bare key."""
    private: str


def new_client_key() -> Pair:
    key = ec.generate_private_key(ec.SECP384R1())
    return Pair(_public_text(key.public_key()), _private_text(key))


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name(f"drod fleet {secrets.token_hex(4)}")
    uses = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment")
    unused = dict.fromkeys((*uses, "key_agreement", "encipher_only", "decipher_only"), False)
    builder = (
        _builder(name, name, key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(x509.KeyUsage(key_cert_sign=True, crl_sign=True, **unused), critical=True)
    )
    return _signed(builder, key, key)


def server_certificate(authority: Pair, address: Address) -> Pair:
    """A new certificate and key, valid for `address` and for loopback, where the proxy reaches Flower."""
    key = ec.generate_private_key(ec.SECP256R1())
    signer = read_private_key(authority.private)
    issuer = read_certificate(authority.public).subject
    places = {address._replace(port=0), Address(LOOPBACK, 0)}
    names = [x509.IPAddress(place.ip) if place.ip else x509.DNSName(place.host) for place in places]
    builder = (
        _builder(_name("drod server"), issuer, key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    return _signed(builder, key, signer)


def read_private_key(text: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(text.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def read_public_key(text: str) -> ec.EllipticCurvePublicKey:
    key = serialization.load_pem_public_key(text.encode())
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("not an elliptic-curve key")
    return key


def read_certificate(text: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(text.encode())


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    public = key.public_key()
    return x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), now - _CLOCK_SLACK, now + _LIFETIME
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def _signed(
    builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey
) -> Pair:
    certificate = builder.sign(signer, hashes.SHA256())
    return Pair(certificate.public_bytes(serialization.Encoding.PEM).decode(), _private_text(key))


def _public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()


def _private_text(key: ec.EllipticCurvePrivateKey) -> str:
    encoding = serialization.Encoding.PEM
    layout = serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, layout, serialization.NoEncryption()).decode()
