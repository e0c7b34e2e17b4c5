"""Find the exact nearest neighbours of queries in an embedding directory."""

from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.retrieval_config import QueryConfig, SearchConfig
from megatron_ext.cli.model_flags import add_model_flags, build_loader_options
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.launchers import translate_launcher_environment
from megatron_ext.utils.log import is_rank_zero
from megatron_ext.utils.outputs import reserve_standard_output


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext search` with the arguments `argv`."""
    parser = Parser("megatron-ext search", __doc__)
    parser.add_config("queries and output", QueryConfig)
    parser.add_config("search", SearchConfig)
    add_model_flags(parser)
    arguments = vars(parser.parse_args(argv))
    config = build_config(SearchConfig, arguments)
    queries = build_config(QueryConfig, arguments)
    reserve_standard_output(queries.output_path)
    translate_launcher_environment()
    if not is_rank_zero():
        return
    from megatron_ext.tasks.embedder.search_job import search_to_file  # keeps --help fast

    search_to_file(config, queries, **build_loader_options(arguments))
