"""Loads the tokenizer that --tokenizer-model, --vocab-file and --add-tokens describe."""

import unicodedata
from pathlib import Path

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import read_wordpiece
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)


def load_tokenizer(config: TokenizerConfig) -> Tokenizer | None:
    """Return the tokenizer of --tokenizer-model or --vocab-file, or None if neither is set."""
    if config.tokenizer_model:
        tokenizer = Tokenizer.open(config.tokenizer_model)
    elif config.vocab_file:
        lowercase_by_type = {"BertWordPieceLowerCase": True, "BertWordPieceCase": False}
        lowercase = lowercase_by_type.get(config.tokenizer_type or "")
        tokenizer = Tokenizer(read_wordpiece(config.vocab_file, lowercase))
    elif config.add_tokens:
        raise UserError(
            "--add-tokens extends an existing tokenizer. Pass --pretrained-checkpoint, "
            "--tokenizer-model or --vocab-file."
        )
    else:
        return None
    if config.add_tokens:
        tokenizer = tokenizer.with_added_tokens(read_token_list(config.add_tokens))
    return tokenizer.with_special_token_parsing(config.parse_special_tokens)


def read_token_list(path: Path) -> list[str]:
    """Return the tokens in the file of --add-tokens, which has one per line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read --add-tokens {path}: {error}.") from None
    if not (tokens := [token for line in lines if (token := line.strip())]):
        raise UserError(f"--add-tokens {path} lists no token. Write one token per line.")
    if decomposed := [token for token in tokens if not unicodedata.is_normalized("NFC", token)]:
        logger.warning(
            f"--add-tokens {path}: {decomposed[0]!r} is not in Unicode form NFC, so it may not "
            "match ordinary text. Save the file in the form that the corpus has."
        )
    return tokens
