"""The user's secret, with which a log's fields that would spell its text are keyed."""

import contextlib
import functools
import hashlib
import os
import secrets
import tempfile
import warnings
from pathlib import Path

from jaxfront._core._errors import InputError

VARIABLE = "JAXFRONT_LOG_SECRET"
# Whoever has a log can test guesses of the secret against its key id, so a password would not do.
_MIN_CHARACTERS = 32
_MAC_NBYTES = 8


class Key:
    """Keyed BLAKE2b, with results of 64 bits.

    Attributes:
        id: names the key in a log, and says nothing of the secret.
    """

    def __init__(self, secret: bytes) -> None:
        self._hash = hashlib.blake2b(key=hashlib.blake2b(secret).digest(), digest_size=_MAC_NBYTES)
        self.id = self.mac("id")[:8]

    def mac(self, message: str) -> str:
        """16 hexadecimal digits that only a holder of the secret can work out."""
        state = self._hash.copy()
        state.update(message.encode())
        return state.hexdigest()

    def mask(self, nonce: str, value: int) -> int:
        """Encrypts or decrypts 64 bits. The `nonce` is a digest of the data that `value` describes."""
        return value ^ int(self.mac(f"mask {nonce}"), 16)


def existing_key() -> Key | None:
    """The user's key, if there is one that can be read. Writes nothing."""
    try:
        return _read_key()
    except (OSError, RuntimeError):  # The second is for a user without a home folder.
        return None


def recording_key() -> Key:
    """The user's key, whose secret is made on first use. If none can be kept, the process has its own."""
    if key := existing_key():
        return key
    try:
        _create_secret(_secret_path())
        return _read_key()
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"No secret for fingerprint logs can be kept ({error}), so this log compares with those of other "
            f"processes by its logits, and not by its tokens. Set {VARIABLE} to {_MIN_CHARACTERS} random "
            "characters.",
            stacklevel=3,
        )
        return _key_of_this_process()


def _secret_path() -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (settings if settings.is_absolute() else Path.home() / ".config") / "jaxfront" / "log" / "secret"


def _read_key() -> Key:
    given = os.environ.get(VARIABLE)
    secret = (os.fsencode(given) if given else _secret_path().read_bytes()).strip()
    if len(secret) < _MIN_CHARACTERS:
        source, remedy = (VARIABLE, "unset") if given else (_secret_path(), "delete")
        raise InputError(
            f"{source} holds {len(secret)} characters, so it could be guessed; give it at least "
            f"{_MIN_CHARACTERS} random ones, or {remedy} it."
        )
    return Key(secret)


def _create_secret(path: Path) -> None:
    """A rename onto a folder that holds a file fails. So of several processes one wins, without a lock."""
    parent = path.parent.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        with open(os.open(Path(folder, path.name), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            print(secrets.token_hex(32), file=file, flush=True)
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            os.rename(folder, path.parent)


@functools.cache
def _key_of_this_process() -> Key:
    return Key(secrets.token_bytes(32))
