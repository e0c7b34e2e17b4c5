"""Baseline models behind one interface, each with its fastest settings.

A baseline is a module that maps a padded batch to a tuple of mean losses.
"""

import contextlib
import os
import tempfile

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from megatron_ext.ops.torch_versions import foreach

IGNORE_INDEX = -100


def create_padded_batch(samples, multiple=1):
    """Collate `samples`, padded to their maximum length rounded up to `multiple`."""
    length = -(-max(len(sample["tokens"]) for sample in samples) // multiple) * multiple
    tokens, types, attention_mask = np.zeros((3, len(samples), length), dtype=np.int64)
    labels = np.full_like(tokens, IGNORE_INDEX)
    for row, sample in enumerate(samples):
        count = len(sample["tokens"])
        tokens[row, :count] = sample["tokens"]
        types[row, :count] = sample["types"]
        attention_mask[row, :count] = 1
        labels[row, sample["masked_positions"]] = sample["masked_labels"]
    order_labels = np.array(
        [sample.get("is_random", IGNORE_INDEX) for sample in samples], dtype=np.int64
    )
    arrays = [tokens, types, attention_mask, labels, order_labels]
    if "decoder_tokens" in samples[0]:
        length = -(-max(len(sample["decoder_tokens"]) for sample in samples) // multiple) * multiple
        for name, padding_value in [("decoder_tokens", 0), ("decoder_labels", IGNORE_INDEX)]:
            rows = [
                np.pad(sample[name], (0, length - len(sample[name])), constant_values=padding_value)
                for sample in samples
            ]
            arrays.append(np.stack(rows))
        arrays.append(np.flatnonzero(labels != IGNORE_INDEX))
    return [torch.from_numpy(array) for array in arrays]


class TransformersBert(nn.Module):
    """`BertForPreTraining` with SDPA attention."""

    def __init__(self, config, compiled=False):
        from transformers import BertConfig, BertForPreTraining

        super().__init__()
        self.model = BertForPreTraining(
            BertConfig(
                vocab_size=-(-config.vocab_size // 128) * 128,  # aligned for faster GEMMs
                hidden_size=config.hidden_size,
                num_hidden_layers=config.num_layers,
                num_attention_heads=config.num_attention_heads,
                intermediate_size=config.mlp_size,
                max_position_embeddings=config.max_position_embeddings,
                hidden_dropout_prob=config.hidden_dropout,
                attention_probs_dropout_prob=config.attention_dropout,
                attn_implementation="sdpa",
            )
        )
        if compiled:
            # Regional compilation fuses the same operations, and compiles one layer instead of all.
            for module in (self.model.bert.embeddings, *self.model.bert.encoder.layer):
                module.compile()
            self.compute_losses = torch.compile(self.compute_losses)

    def forward(self, tokens, types, attention_mask, labels, order_labels):
        output = self.model.bert(
            input_ids=tokens, token_type_ids=types, attention_mask=attention_mask
        )
        return self.compute_losses(
            output.last_hidden_state, output.pooler_output, labels, order_labels
        )

    def compute_losses(self, hidden, pooled, labels, order_labels):
        logits, order_logits = self.model.cls(hidden, pooled)
        lm_loss = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
        return lm_loss, F.cross_entropy(order_logits.float(), order_labels)


class TransformersGlm(nn.Module):
    """Blenderbot plus BERT heads. As in megatron_ext, the LM head runs on masked tokens only."""

    def __init__(self, config, compiled=False):
        from transformers import BlenderbotConfig, BlenderbotModel

        super().__init__()
        hidden_size = config.hidden_size
        vocab_size = -(-config.vocab_size // 128) * 128
        stack_settings = {
            "layers": config.num_layers,
            "attention_heads": config.num_attention_heads,
            "ffn_dim": config.mlp_size,
        }
        self.model = BlenderbotModel(
            BlenderbotConfig(
                vocab_size=vocab_size,
                d_model=hidden_size,
                max_position_embeddings=config.max_position_embeddings,
                dropout=config.hidden_dropout,
                attention_dropout=config.attention_dropout,
                use_cache=False,
                attn_implementation="sdpa",
                **{
                    f"{stack}_{key}": value
                    for key, value in stack_settings.items()
                    for stack in ("encoder", "decoder")
                },
            )
        )
        self.lm_head = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.GELU(), nn.LayerNorm(hidden_size)
        )
        self.lm_bias = nn.Parameter(torch.zeros(vocab_size))
        self.order_head = nn.Sequential(
            nn.Linear(hidden_size, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 2)
        )
        if compiled:
            for layer in (*self.model.encoder.layers, *self.model.decoder.layers):
                layer.compile()
            self.compute_token_loss = torch.compile(self.compute_token_loss, dynamic=True)

    def forward(
        self,
        tokens,
        _,
        attention_mask,
        labels,
        order_labels,
        decoder_tokens,
        decoder_labels,
        masked_indices,
    ):
        output = self.model(
            input_ids=tokens, attention_mask=attention_mask, decoder_input_ids=decoder_tokens
        )
        encoded = output.encoder_last_hidden_state
        decoded = output.last_hidden_state
        hidden = self.lm_head(encoded.flatten(0, 1).index_select(0, masked_indices))
        order_logits = self.order_head(encoded[:, 0]).float()
        return (
            self.compute_token_loss(hidden, labels.flatten()[masked_indices], self.lm_bias),
            self.compute_token_loss(decoded.flatten(0, 1), decoder_labels.flatten(), None),
            F.cross_entropy(order_logits, order_labels, reduction="sum")
            / (order_labels >= 0).sum().clamp_min(1),
        )

    def compute_token_loss(self, hidden, labels, bias):
        return F.cross_entropy(F.linear(hidden, self.model.shared.weight, bias).float(), labels)


class MegatronCoreBert(nn.Module):
    """megatron-core's BERT with its local layers, without Transformer Engine or apex."""

    def __init__(self, config, device, dtype):
        super().__init__()
        initialize_megatron_core(device)
        from megatron.core.models.bert.bert_layer_specs import bert_layer_local_spec
        from megatron.core.models.bert.bert_model import BertModel
        from megatron.core.process_groups_config import ProcessGroupCollection
        from megatron.core.transformer import TransformerConfig

        on_gpu = device.type == "cuda"
        self.model = BertModel(
            TransformerConfig(
                num_layers=config.num_layers,
                hidden_size=config.hidden_size,
                num_attention_heads=config.num_attention_heads,
                hidden_dropout=config.hidden_dropout,
                attention_dropout=config.attention_dropout,
                use_cpu_initialization=not on_gpu,
                params_dtype=dtype,
                bf16=dtype == torch.bfloat16,
                attention_softmax_in_fp32=False,
                bias_activation_fusion=on_gpu,
                bias_dropout_fusion=on_gpu,
            ),
            num_tokentypes=2,
            transformer_layer_spec=bert_layer_local_spec,
            vocab_size=-(-config.vocab_size // 128) * 128,
            max_sequence_length=config.max_position_embeddings,
            share_embeddings_and_output_weights=True,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )

    def forward(self, tokens, types, attention_mask, labels, order_labels):
        losses, order_logits = self.model(
            tokens, attention_mask, types, lm_labels=labels.clamp_min(0)
        )
        loss_mask = labels != IGNORE_INDEX
        return (losses * loss_mask).sum() / loss_mask.sum(), F.cross_entropy(
            order_logits.float(), order_labels
        )


def initialize_megatron_core(device):
    from megatron.core import parallel_state, tensor_parallel

    store = f"file://{os.path.join(tempfile.mkdtemp(), 'store')}"
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, init_method=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        return
    # megatron-core calls these two CUDA functions even on a CPU. Neither computes anything.
    torch.cuda.current_device = lambda: "cpu"
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    tracker.fork = lambda *_: contextlib.nullcontext()


class MixedPrecisionAdamW:
    """Fused AdamW with gradient clipping, and fp32 main parameters for a half-precision model."""

    def __init__(self, model, learning_rate):
        self.model_params = list(model.parameters())
        self.is_mixed = self.model_params[0].dtype != torch.float32
        self.main_params = (
            [param.detach().float() for param in self.model_params]
            if self.is_mixed
            else self.model_params
        )
        self.optimizer = torch.optim.AdamW(self.main_params, learning_rate, fused=True)
        if self.is_mixed:
            for main_param in self.main_params:
                main_param.grad = torch.zeros_like(main_param)

    @torch.no_grad()
    def step(self):
        if self.is_mixed:
            foreach.copy_(
                [main_param.grad for main_param in self.main_params],
                [param.grad for param in self.model_params],
            )
        torch.nn.utils.clip_grad_norm_(self.main_params, 1.0, foreach=True)
        self.optimizer.step()
        if self.is_mixed:
            foreach.copy_(self.model_params, self.main_params)
        for param in self.model_params:
            param.grad = None
