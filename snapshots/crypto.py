"""restic's envelope: nonce, AES-256-CTR ciphertext, Poly1305-AES tag."""

import secrets
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.poly1305 import Poly1305

_NONCE = _TAG = 16


class NotAuthentic(ValueError):
    """Sealed with another key, or altered since."""


@dataclass(frozen=True, repr=False)
class Key:
    encrypt: bytes
    mac_k: bytes
    mac_r: bytes

    @classmethod
    def from_bytes(cls, material: bytes) -> "Key":
        return cls(material[:32], material[32:48], material[48:64])

    def seal(self, plain: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE)
        body = self._ctr(nonce, plain)
        return nonce + body + Poly1305.generate_tag(self._mac_key(nonce), body)

    def open(self, sealed: bytes) -> bytes:
        if len(sealed) < _NONCE + _TAG:
            raise NotAuthentic("too short")
        nonce, body, tag = sealed[:_NONCE], sealed[_NONCE:-_TAG], sealed[-_TAG:]
        try:
            Poly1305.verify_tag(self._mac_key(nonce), body, tag)
        except InvalidSignature:
            raise NotAuthentic("it fails authentication") from None
        return self._ctr(nonce, body)

    def _ctr(self, nonce: bytes, data: bytes) -> bytes:
        return Cipher(algorithms.AES(self.encrypt), modes.CTR(nonce)).encryptor().update(data)

    def _mac_key(self, nonce: bytes) -> bytes:
        pad = Cipher(algorithms.AES(self.mac_k), modes.ECB()).encryptor().update(nonce)
        return self.mac_r + pad
