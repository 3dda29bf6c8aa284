"""Private certificate authorities."""

import datetime
import hashlib
import ipaddress
import ssl

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def create_server_context(pem_file):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem_file)
    return context


class CertificateAuthority:
    """A conforming CA, whose certificate is at `certificate_path`."""

    def __init__(self, directory):
        directory.mkdir(parents=True)
        self.directory, self.certificate_path, self.ca = directory, directory / "ca.pem", trustme.CA()
        self.ca.cert_pem.write_to_path(self.certificate_path)

    def create_server_certificate(self, *names, **options):
        """Issue a server certificate for `names`. Return the path of a PEM file with it and its key."""
        certificate = self.ca.issue_cert(*names or ("127.0.0.1", "localhost"), **options)
        certificate.private_key_and_cert_chain_pem.write_to_path(path := self.directory / "server.pem")
        return path

    def create_client_certificate(self, name, password=None):
        """Issue a client certificate for `name`. Return the paths of the certificate and its key."""
        client_certificate = self.ca.issue_cert(f"{name}@example.com", common_name=name)
        encryption = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
        key = serialization.load_pem_private_key(client_certificate.private_key_pem.bytes(), None)
        client_certificate.cert_chain_pems[0].write_to_path(cert_file := self.directory / f"{name}.crt")
        (key_file := self.directory / f"{name}.key").write_bytes(
            key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, encryption)
        )
        return cert_file, key_file

    def create_hashed_directory(self):
        """Return a directory in `openssl rehash` layout: the file name is a hash of the lowercased subject."""
        subject = x509.load_pem_x509_certificate(self.certificate_path.read_bytes()).subject
        encoded_attributes = (
            x509.Name([x509.NameAttribute(attribute.oid, attribute.value.lower())]).public_bytes()[2:]
            for attribute in subject
        )
        subject_hash = int.from_bytes(hashlib.sha1(b"".join(encoded_attributes)).digest()[:4], "little")
        (directory := self.directory / "hashed").mkdir(exist_ok=True)
        (directory / f"{subject_hash:08x}.0").write_bytes(self.certificate_path.read_bytes())
        return directory


def create_nonconforming_ca(directory):
    """Create a typical corporate CA: no key usage, no key identifiers, and non-critical basic constraints.

    Return the paths of its certificate and of a server PEM file for 127.0.0.1.
    """
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name, name = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in ("Example CA", "server"))
    now, one_day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)

    def sign_certificate(subject, subject_key, extension):
        builder = x509.CertificateBuilder(ca_name, subject, subject_key.public_key(), x509.random_serial_number())
        builder = builder.not_valid_before(now - one_day).not_valid_after(now + one_day).add_extension(extension, False)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM)

    alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    private_key_pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "sloppy-ca.pem").write_bytes(sign_certificate(ca_name, ca_key, x509.BasicConstraints(True, None)))
    (directory / "sloppy-server.pem").write_bytes(private_key_pem + sign_certificate(name, key, alternative_name))
    return directory / "sloppy-ca.pem", directory / "sloppy-server.pem"
