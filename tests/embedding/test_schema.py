"""The stored keys of an embedding directory, which existing directories depend on."""

import json

import h5py

from megatron_ext.embedding.schema import BlockMetadata, IndexMetadata, JobIdentity
from tests.golden.golden_commands import FILES_DIRECTORY

RELEASED_DIRECTORY = FILES_DIRECTORY / "embeddings"


def read_stored_metadata(name):
    with h5py.File(RELEASED_DIRECTORY / name, locking=False) as file:
        return file.attrs["megatron_ext"]


def test_released_metadata_round_trips_byte_for_byte():
    for schema, stored in [
        (BlockMetadata, read_stored_metadata("04-08.hdf5")),
        (IndexMetadata, read_stored_metadata("embeddings.h5")),
        (JobIdentity, (RELEASED_DIRECTORY / ".embedding-job.json").read_text()),
    ]:
        assert json.dumps(schema.from_json(json.loads(stored)).to_json()) == stored
