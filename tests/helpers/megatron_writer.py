"""Runs `megatron-core`'s BertModel on CPU ranks, and saves it in each Megatron-LM format."""

import contextlib
import os
import re
from argparse import ArgumentParser, Namespace

import numpy as np
import torch

from tests.helpers.checkpoints import pad_samples, randomize_weights

HEAD_COUNT = 4
HEAD_SIZE = 8
LAYER_COUNT = 4
# Each changes the output of megatron-core's BERT, in a way that is not implemented here.
UNSUPPORTED_FLAGS = [
    "--softmax-type off-by-one",
    "--softmax-type learnable",
    "--use-mup",
    "--attn-logit-softcapping 30.0",
    "--activation-func-tanh-clamp-scale 2.0",
    "--qk-l2-norm",
    "--no-rope-freq 2",
    "--attention-output-gate",
    "--disable-bias-linear",
    "--qk-layernorm",
    "--num-experts 2",
    "--multi-latent-attention",
]
_LEGACY_NAMES = {
    r"^(embedding|encoder|pooler)\.": r"language_model/\1/",
    r"(_embeddings|^lm_head|^binary_head)\.": r"\1/",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
    "layer_norm": "layernorm",
    "output_layer.bias": "lm_head/bias",
    "output_layer.weight": "word_embeddings_for_head/weight",
}


def create_bert_model(tensor_size=1, pipeline_size=1, tanh=True, **options):
    """Patches `torch.cuda` permanently, so call it only in a subprocess."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_: tensor
    torch.compiler.set_stance("force_eager")
    load_from_bytes = torch.storage._load_from_bytes
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
    from megatron.core.models.bert.bert_model import BertModel
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import TransformerConfig

    # The replacement that megatron.core installs cannot unpickle the tensors that a rank returns.
    torch.storage._load_from_bytes = load_from_bytes
    type(tensor_parallel.get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
        parallel_state.initialize_model_parallel(tensor_size, pipeline_size)
    config = TransformerConfig(
        num_layers=LAYER_COUNT,
        hidden_size=HEAD_COUNT * HEAD_SIZE,
        num_attention_heads=HEAD_COUNT,
        use_cpu_initialization=True,
        bias_activation_fusion=tanh,
        tensor_model_parallel_size=tensor_size,
        pipeline_model_parallel_size=pipeline_size,
        pipeline_dtype=torch.float32,
    )
    torch.manual_seed(0)
    model = BertModel(
        config,
        num_tokentypes=2,
        transformer_layer_spec=bert_layer_local_spec,
        vocab_size=128,
        max_sequence_length=32,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        **options,
    )
    if model.position_embedding_type == "rope":  # `forward` adds a cache that needs a CUDA device
        model.rotary_pos_emb.forward = model.rotary_pos_emb.get_emb
    return model


def parse_megatron_arguments(flags):
    """Return all of Megatron-LM's arguments, as its own parser sets them for `flags`."""
    from megatron.training.arguments import add_megatron_arguments

    parser = ArgumentParser(allow_abbrev=False)
    add_megatron_arguments(parser)
    return parser.parse_args(["--num-attention-heads", str(HEAD_COUNT), *flags.split()])


def create_arguments(tensor_size=1, pipeline_size=1, **other_arguments):
    from megatron.core.enums import ModelType

    return Namespace(
        tensor_model_parallel_size=tensor_size,
        pipeline_model_parallel_size=pipeline_size,
        num_attention_heads=HEAD_COUNT,
        layernorm_epsilon=1e-5,
        bias_gelu_fusion=True,
        consumed_train_samples=48,
        global_batch_size=8,
        lr=1e-3,
        params_dtype=torch.float32,
        model_type=ModelType.encoder_or_decoder,
        **other_arguments,
    )


@torch.no_grad()
def compute_megatron_logits(model, samples):
    is_token = pad_samples(samples, "tokens", -1) >= 0
    tokens, sentences = model(
        pad_samples(samples, "tokens"), is_token.long(), pad_samples(samples, "types")
    )
    return [tokens[is_token][:, :101], sentences]


def write_unsharded_checkpoints(directory, samples):
    """Save each variant on one rank. Return the default model's weights, and all logits."""
    model = randomize_weights(create_bert_model())
    erf = randomize_weights(create_bert_model(tanh=False))
    _save_torch_dist(erf, directory / "bare", {})
    rotary = randomize_weights(create_bert_model(position_embedding_type="rope"))
    args = create_arguments(position_embedding_type="rope", max_position_embeddings=32)
    _save_torch_dist(rotary, directory / "rotary", create_common_state(args))
    _save_torch_dist(
        model, directory / "all arguments", create_common_state(parse_megatron_arguments(""))
    )
    args = parse_megatron_arguments(
        "--position-embedding-type rope --rotary-base 500 --max-position-embeddings 32"
    )
    _save_torch_dist(rotary, directory / "ignored rotary base", create_common_state(args))
    _save_torch_dist(model, directory / "ignored rotary positions", create_common_state(args))
    args = parse_megatron_arguments("--position-embedding-type yarn")
    _save_torch_dist(rotary, directory / "yarn", create_common_state(args))
    args = parse_megatron_arguments("--openai-gelu --no-bias-gelu-fusion")
    _save_torch_dist(erf, directory / "openai_gelu", create_common_state(args))
    for flags in UNSUPPORTED_FLAGS:
        _save_torch_dist(
            model, directory / flags, create_common_state(parse_megatron_arguments(flags))
        )
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return weights, *(compute_megatron_logits(variant, samples) for variant in (model, erf, rotary))


def write_sharded_checkpoints(directory, weights):
    """Save on four ranks, at tensor 2 x pipeline 2, sharded along each `partition_dim`."""
    model = create_bert_model(2, 2)
    stage, rank = divmod(int(os.environ["RANK"]), 2)
    weights = weights | {"output_layer.weight": weights["embedding.word_embeddings.weight"]}
    for name, parameter in model.named_parameters():
        unsharded = weights[_shift_layer_index(name, stage * LAYER_COUNT // 2)]
        is_sharded = parameter.shape != unsharded.shape
        parameter.data.copy_(
            unsharded.chunk(2, parameter.partition_dim)[rank] if is_sharded else unsharded
        )
    common_state = create_common_state(create_arguments(2, 2))
    _save_torch_dist(model, directory / "torch_dist", common_state)
    _save_torch_dist(
        model, directory / "torch_dist by layer", common_state, non_homogeneous_layers=True
    )
    rank_directory = f"mp_rank_{rank:02d}_{stage:03d}"
    shard = model.state_dict_for_save_checkpoint()
    save_rank(directory / "core names", rank_directory, common_state | {"model": shard})
    for version in (0, 1.0, 3.0):
        state = common_state | {
            "model": to_legacy_state_dict(shard, version),
            "checkpoint_version": version,
        }
        save_rank(directory / f"version {version:.0f}", rank_directory, state, is_zip=version > 0)


def create_common_state(args):
    return {
        "args": args,
        "checkpoint_version": 3.0,
        "iteration": 6,
        "opt_param_scheduler": {"num_steps": 40},  # as if fp16 had skipped a step
        "rng_state": [{"np_rng_state": np.random.RandomState(0).get_state()}],
    }


def to_legacy_state_dict(weights, version=3.0):
    """Return `weights` as nested dicts, under the legacy models' names."""
    nested = {}
    for name, weight in weights.items():
        if "_extra_state" in name or weight is None:
            continue
        if "linear_qkv" in name and version < 2:
            by_head = weight.unflatten(0, (-1, 3, HEAD_SIZE))
            weight = by_head.movedim(1, 0 if version == 0 else 2).reshape(weight.shape)
        version_0_names = (
            {"/encoder/": "/transformer/", "self_attention": "attention"} if not version else {}
        )
        for old, new in (_LEGACY_NAMES | version_0_names).items():
            name = re.sub(old, new, name)
        *parents, leaf = name.split("/")
        parent_dict = nested
        for parent in parents:
            parent_dict = parent_dict.setdefault(parent, {})
        parent_dict[leaf] = weight
    return nested


def create_interleaved_chunk(weights, layer):
    """Return the state dict of a virtual stage that holds only `layer`."""
    stage_weights = {
        _shift_layer_index(n, -layer): w for n, w in weights.items() if f".layers.{layer}." in n
    }
    for name, weight in weights.items():
        if ".layers." not in name and layer == (
            0 if name.startswith("embedding") else LAYER_COUNT - 1
        ):
            stage_weights[name] = weight
    return to_legacy_state_dict(stage_weights)


def save_rank(run, rank_directory, state, is_zip=True):
    path = _create_iteration_directory(run) / rank_directory / "model_optim_rng.pt"
    path.parent.mkdir(exist_ok=True)
    torch.save(state, path, _use_new_zipfile_serialization=is_zip)


def _save_torch_dist(model, run, common_state, **metadata):
    from megatron.core import dist_checkpointing

    state = common_state | {"model": model.sharded_state_dict(metadata=metadata)}
    dist_checkpointing.save(state, str(_create_iteration_directory(run)))


def _create_iteration_directory(run):
    (run / "iter_0000006").mkdir(parents=True, exist_ok=True)
    (run / "latest_checkpointed_iteration.txt").write_text("6")
    return run / "iter_0000006"


def _shift_layer_index(name, layer_offset):
    return re.sub(r"(?<=layers\.)\d+", lambda match: str(int(match[0]) + layer_offset), name)
