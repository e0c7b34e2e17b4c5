"""The stored format of an embedding directory.

Every file name and key is a string literal here, so renaming a Python identifier changes neither
a file nor a job's identity. Changing one of these strings breaks existing directories.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# Not ".hdf5": Retro reads every file with that suffix as a block.
INDEX_FILE_NAME = "embeddings.h5"
JOB_FILE_NAME = ".embedding-job.json"

# HDF5 datasets and attributes, in both the blocks and the index file.
VECTORS_DATASET = "data"
IDS_DATASET = "ids"
# Only in a block: whether each id was an integer. If the dataset is absent, none was.
INTEGER_IDS_DATASET = "id_is_integer"
METADATA_ATTRIBUTE = "megatron_ext"  # JSON; its presence identifies a file of this package
OVERLONG_COUNT_ATTRIBUTE = "texts_over_limit"
FORMAT_VERSION_ATTRIBUTE = "format_version"
FORMAT_VERSION = 2  # Format 1 has neither this attribute nor checksums.


class SettingKey:
    """The keys of a job's settings. Most are flag names, because error messages include them."""

    EMBEDDER_TYPE = "--bert-embedder-type"
    WEIGHTS = "weights"
    ARCHITECTURE = "architecture"
    TOKENIZER = "tokenizer"
    PRECISION = "precision (--bf16, --fp16)"
    SEQ_LENGTH = "--seq-length"
    LONG_TEXTS = "--long-texts"
    POOLING = "--pooling"
    NORMALIZE = "--normalize"
    PROMPT = "--prompt"
    POOLS_PROMPT = "pools_prompt"
    LOWER_CASE = "lower_case"
    DROPS_ENDOFTEXT = "drops_endoftext"
    OUTPUT_LAYERS = "output_layers"  # stored only for a model that has output layers
    BLOCK_SIZE = "--block-size"
    OUTPUT_DTYPE = "--output-dtype"


@dataclass(frozen=True, kw_only=True)
class BlockMetadata:
    """The metadata of one block file.

    Attributes:
        rows: The corpus rows that the block holds.
        model_name: The value of --load, for messages only; `settings` identifies the model.
        settings: The model and embedder settings that define the vectors, keyed by `SettingKey`.
        input_flags: The flags that select the texts from the records.
        records_digest: SHA-256 of the unparsed records.
        texts_digest: SHA-256 of the parsed texts and their ids.
        overlong_count: Number of texts longer than --seq-length.
    """

    rows: range
    model_name: str
    settings: dict[str, Any]
    input_flags: str
    records_digest: str
    texts_digest: str
    overlong_count: int

    def to_json(self) -> dict[str, Any]:
        return {
            "start": self.rows.start,
            "stop": self.rows.stop,
            "model": self.model_name,
            "settings": self.settings,
            "reading": self.input_flags,
            "records": self.records_digest,
            "texts": self.texts_digest,
            "over_limit": self.overlong_count,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> BlockMetadata:
        return cls(
            rows=get_stored_rows(stored),
            model_name=stored["model"],
            settings=stored["settings"],
            input_flags=stored["reading"],
            records_digest=stored["records"],
            texts_digest=stored["texts"],
            overlong_count=stored["over_limit"],
        )


@dataclass(frozen=True)
class JobOrigin:
    """Where a job found its model and its texts. This is not part of the job's identity.

    Attributes:
        model_name: A hub name, or the absolute path of the checkpoint.
        inputs: The serialized `DumpConfig` with absolute input paths; None for a Python sequence.
    """

    model_name: str
    inputs: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class IndexMetadata:
    """The metadata of the index file.

    Attributes:
        texts_digests: Each block's `texts_digest` keyed by its row range, in row order.
        settings: The settings that all blocks share; empty if there are no blocks.
        origin: The model and the inputs of the latest job; None in format 1.
    """

    texts_digests: dict[range, str]
    settings: dict[str, Any]
    origin: JobOrigin | None

    @classmethod
    def from_blocks(cls, blocks: Sequence[BlockMetadata], origin: JobOrigin) -> IndexMetadata:
        return cls(
            texts_digests={block.rows: block.texts_digest for block in blocks},
            settings=blocks[0].settings if blocks else {},
            origin=origin,
        )

    def to_json(self) -> dict[str, Any]:
        origin = (
            {"model": self.origin.model_name, "inputs": self.origin.inputs} if self.origin else {}
        )
        return {
            "start": 0,
            "stop": sum(map(len, self.texts_digests)),
            "blocks": [
                (rows.start, rows.stop, digest) for rows, digest in self.texts_digests.items()
            ],
            "settings": self.settings,
            **origin,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> IndexMetadata:
        return cls(
            texts_digests={range(start, stop): digest for start, stop, digest in stored["blocks"]},
            settings=stored["settings"],
            origin=JobOrigin(stored["model"], stored["inputs"]) if "model" in stored else None,
        )


@dataclass(frozen=True, kw_only=True)
class JobIdentity:
    """The content of the job file. Jobs with equal identities write the same vectors.

    Attributes:
        settings: The settings that determine the vectors, as in `BlockMetadata.settings`.
        corpus_digest: Digest of every block's `records_digest`.
    """

    settings: dict[str, Any]
    corpus_digest: str

    def to_json(self) -> dict[str, Any]:
        return {"settings": self.settings, "corpus": self.corpus_digest}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> JobIdentity:
        return cls(settings=stored["settings"], corpus_digest=stored["corpus"])


def get_stored_rows(stored: dict[str, Any]) -> range:
    """Return the row range in the stored metadata of a block or of the index file."""
    return range(stored["start"], stored["stop"])
