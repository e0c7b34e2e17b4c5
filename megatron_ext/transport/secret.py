"""The secret file, whose content is the pre-shared key of a user's machines."""

import hashlib
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

_RANDOM_BYTES = 32
_MIN_FILE_BYTES = 16
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Secret:
    """A pre-shared key, and the file that it was derived from."""

    path: Path
    key: bytes = field(repr=False)


def load_secret(path: Path | None = None) -> Secret:
    """Read the secret file at `path`, and create it first if it does not exist.

    Args:
        path: The value of --secret-file. Default: a file in the user's configuration directory.
    """
    if path is None:
        config_directory = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        path = Path(config_directory, "megatron_ext", "secret")
    path = Path(path).expanduser().absolute()
    try:
        if not path.exists():
            _create_secret_file(path)
        with path.open("rb") as file:
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(
            f"Cannot use the secret file {path}: {error.strerror}. Pass another --secret-file."
        ) from None
    # Copying the key through an editor may add a byte order mark or change the line ending.
    key_material = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(key_material) < _MIN_FILE_BYTES or len(content) > _MAX_FILE_BYTES:
        raise UserError(
            f"{path} is not a secret file, which has {_MIN_FILE_BYTES} to {_MAX_FILE_BYTES} random "
            "bytes. Copy it from rank 0 again, or pass a new path as --secret-file to create one."
        )
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        logger.warning(
            f"The secret file has mode {mode:o}, so other users may be able to join this job. "
            f"Run `chmod 600 {path}`.",
            extra=ANY_RANK,
        )
    return Secret(path, hashlib.sha256(key_material).digest())


def _create_secret_file(path: Path) -> None:
    """Create `path` with mode 600. If several ranks race, all of them read the first one's key."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}.") as file:
        file.write(secrets.token_hex(_RANDOM_BYTES) + "\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):  # Unlike a rename, a link never replaces a file.
            os.link(file.name, path)
            logger.info(
                f"Created the secret file {path}. Every rank needs the same file.", extra=ANY_RANK
            )
