"""The baselines of embedding.py. Each factory returns a function that embeds texts in memory."""

import functools
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from megatron_ext.embedding import BertEmbedder

Encode = Callable[[list[str], int], np.ndarray]  # (texts, batch size) to embeddings
_INPUT_NAMES = ["input_ids", "attention_mask"]


def create_sentence_transformers_encoder(embedder: BertEmbedder) -> Encode:
    from sentence_transformers import SentenceTransformer

    baseline = SentenceTransformer(embedder.config.load, device=str(embedder.mesh.device))
    baseline.to(getattr(torch, embedder.config.dtype_name))
    baseline.max_seq_length = embedder.vector_config.seq_length
    return lambda texts, batch_size: baseline.encode(
        texts, batch_size=batch_size, show_progress_bar=False
    )


def create_onnx_runtime_encoder(embedder: BertEmbedder, int8: bool = False) -> Encode:
    """Run with all graph optimizations on. `int8` adds dynamic per-channel quantization."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    graph = _export_onnx(embedder.config.load)
    if int8:
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "int8.onnx"
            quantize_dynamic(
                onnx.load_from_string(graph),
                path,
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=True,  # avoids saturation without VNNI, and costs no speed
            )
            graph = path.read_bytes()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, session_options)
    return _create_sorting_encoder(embedder, lambda inputs: session.run(None, inputs)[0])


def create_openvino_int8_encoder(embedder: BertEmbedder, calibration_texts: list[str]) -> Encode:
    """Quantize statically with NNCF, as the OpenVINO backend of sentence-transformers does."""
    import nncf
    import openvino

    core = openvino.Core()
    tokenize = _create_tokenizer(embedder)
    quantized = nncf.quantize(
        core.read_model(_export_onnx(embedder.config.load)),
        nncf.Dataset([tokenize([text]) for text in calibration_texts]),
        subset_size=len(calibration_texts),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    compiled = core.compile_model(
        quantized, "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    )
    return _create_sorting_encoder(embedder, lambda inputs: compiled(inputs)[0])


@functools.cache
def _export_onnx(model: str) -> bytes:
    from transformers import AutoModel

    class MeanPooledEncoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = AutoModel.from_pretrained(model, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            hidden = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
            return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    graph = io.BytesIO()
    mask = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
    torch.onnx.export(
        MeanPooledEncoder().eval(),
        (mask * 7, mask),
        graph,
        input_names=_INPUT_NAMES,
        dynamic_axes={name: {0: "texts", 1: "tokens"} for name in _INPUT_NAMES},
        dynamo=False,
    )
    return graph.getvalue()


def _create_tokenizer(embedder: BertEmbedder) -> Callable[[list[str]], dict[str, np.ndarray]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(embedder.config.load)
    max_length = embedder.vector_config.seq_length

    def tokenize(texts: list[str]) -> dict[str, np.ndarray]:
        inputs = tokenizer(
            texts, padding=True, truncation=True, max_length=max_length, return_tensors="np"
        )
        return {name: inputs[name] for name in _INPUT_NAMES}

    return tokenize


def _create_sorting_encoder(
    embedder: BertEmbedder, run_batch: Callable[[dict[str, np.ndarray]], np.ndarray]
) -> Encode:
    """Return an encoder that calls `run_batch` on padded batches of similar length."""
    tokenize = _create_tokenizer(embedder)

    def encode(texts: list[str], batch_size: int) -> np.ndarray:
        order = np.argsort([-len(text) for text in texts])
        outputs = [
            run_batch(tokenize([texts[index] for index in order[start : start + batch_size]]))
            for start in range(0, len(texts), batch_size)
        ]
        return np.concatenate(outputs)[order.argsort()]

    return encode
