"""Print the rows of an embedded corpus that are nearest to a query, through the Python API.

megatron-ext dump-embeddings --load MODEL --input corpus.jsonl --id-key id --output vectors
python examples/nearest_neighbours.py MODEL vectors "Why is the sky blue?"
"""

import argparse

from megatron_ext import open_searcher
from megatron_ext.utils.errors import UserError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="The model that embedded the corpus")
    parser.add_argument("directory", help="The --output of dump-embeddings")
    parser.add_argument("query")
    parser.add_argument("--count", type=int, default=5, help="Number of rows to print")
    arguments = parser.parse_args()

    searcher = open_searcher(arguments.directory, load=arguments.model, top_k=arguments.count)
    (row,) = searcher.search([arguments.query])
    for result in row["results"]:
        text_id = "" if result["id"] is None else result["id"]
        print(f"{result['score']:.3f}  row {result['index']}  {text_id}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
