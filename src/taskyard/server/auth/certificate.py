"""The server's certificate and key. They are kept in the store, so that a standby shows the same."""

import base64
import hashlib
import re
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

import msgspec

from taskyard.model.errors import BadInput
from taskyard.model.messages.endpoint import split_address
from taskyard.store.database import Connection, Store, fact, set_fact
from taskyard.system.home import ServerOptions

_FACT = "certificate"
_PEM = r"-----BEGIN {0}-----([^-]+)-----END {0}-----"


class Certificate(msgspec.Struct, frozen=True):
    """A certificate chain with its private key."""

    chain: str  # PEM
    key: str  # likewise
    self_made: bool  # by the server, and not given by its operator

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the first certificate, by which clients and workers pin it."""
        return hashlib.sha256(base64.b64decode(re.findall(_PEM.format("CERTIFICATE"), self.chain)[0])).hexdigest()


def stored(db: Connection) -> Certificate | None:
    """Return the certificate that the server last used, if any."""
    return fact(db, _FACT, Certificate)


def settle(store: Store, options: ServerOptions, addresses: list[str]) -> Certificate:
    """Choose and save the certificate to use: the operator's if it is named, or the last one, or a new one."""
    with store.reading() as db:
        known = stored(db)
    if options.tls_cert not in (None, "none"):
        chosen = from_files(options)
    elif known and (known.self_made or options.tls_cert is None):
        chosen = known
    else:
        chosen = _make(addresses)
    if chosen != known:
        with store.writing() as db:
            set_fact(db, _FACT, chosen)
    return chosen


def from_files(options: ServerOptions) -> Certificate:
    """Read the certificate that --tls-cert and --tls-key name, and check that the two belong together."""
    chain = _read(options.tls_cert or "", "CERTIFICATE", "--tls-cert", "certificate")
    key = _read(options.tls_key or options.tls_cert or "", "(?:RSA |EC )?PRIVATE KEY", "--tls-key", "unencrypted key")
    certificate = Certificate(chain, key, self_made=False)
    try:
        context_for(certificate)
    except ssl.SSLError as error:
        cause = (error.reason or "it is damaged").replace("_", " ").lower()
        raise BadInput(f"cannot use {options.tls_cert} ({cause}). Give a certificate and its own key.") from None
    return certificate


def _read(path: str, label: str, option: str, what: str) -> str:
    """Return the PEM blocks with this label from a file. `option` and `what` are for the error message."""
    try:
        text = Path(path).read_text("ascii", errors="ignore")
    except OSError as error:
        raise BadInput(f"{option}: cannot read {path}: {error.strerror}. Name a PEM file.") from None
    blocks = [found[0] for found in re.finditer(_PEM.format(label), text)]
    if not blocks:
        raise BadInput(f"{option}: {path} holds no {what}. Name a PEM file that does.")
    return "\n".join(blocks) + "\n"


def context_for(certificate: Certificate) -> ssl.SSLContext:
    """Return a server's TLS 1.3 context that shows this certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with tempfile.TemporaryFile("w") as file:  # ssl reads only files; this one has no name
        file.write(certificate.chain + certificate.key)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def _make(addresses: list[str]) -> Certificate:
    """Make a self-signed certificate for these addresses. Only browsers and curl look at its names and dates."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    def general_name(host: str) -> x509.GeneralName:
        try:
            return x509.IPAddress(ip_address(host))
        except ValueError:
            return x509.DNSName(host)

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Taskyard")])
    hosts = dict.fromkeys([*(split_address(address)[0] for address in addresses), "localhost"])
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=20 * 365))
        .add_extension(x509.SubjectAlternativeName(map(general_name, hosts)), critical=False)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return Certificate(signed.public_bytes(Encoding.PEM).decode(), private.decode(), self_made=True)
