"""The flags of `megatron-core` 0.21 and of older releases that some training command lacks.

A command's own flags take precedence, so a flag that becomes implemented may stay in these tables.
`NAME` is a switch, `NAME=` takes one value, and `NAME=*` takes any number of values.
"""

# These flags cannot change the result of training. They select kernels, buffers, layouts, logging
# or Megatron's inference engine, or request behavior that is always on.
IGNORED_FLAGS = """
    account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split
    accumulate-allreduce-grads-in-fp32 activation-offload-fraction= adlr-autoresume
    adlr-autoresume-interval= app-tag-run-name= app-tag-run-version= apply-query-key-layer-scaling
    async-ckpt-cpu-priority= async-ckpt-io-priority= async-ckpt-use-cpu-shm async-save
    async-strategy= async-write-results-mp-mode= attention-backend= attention-softmax-in-fp32
    auto-detect-ckpt-format calc-ft-timeouts calculate-per-token-loss check-for-large-grads
    check-for-spiky-loss check-weight-hash-across-dp-replicas-interval=
    ckpt-assume-constant-structure ckpt-drop-redundant-extra-state ckpt-format=
    ckpt-fully-parallel-load ckpt-fully-parallel-load-exchange-algo=
    ckpt-fully-parallel-load-per-rank-objects ckpt-fully-parallel-load-process-group=
    ckpt-fully-parallel-save ckpt-fully-parallel-save-process-group= ckpt-pg-tensors-cache-create
    ckpt-pg-tensors-cache-path= config-logger-dir= coordinator-host= cp-comm-type=*
    cpu-offloading-num-layers= cpu-offloading-retain-pinned-cpu-buffers
    create-separate-param-all-gather-groups cross-entropy-fusion-impl= cross-entropy-loss-fusion
    cuda-graph-impl= cuda-graph-modules=* cuda-graph-pair-hybrid-layers cuda-graph-scope=*
    cuda-graph-thd-max-packed-sequences= cuda-graph-warmup-steps= data-impl=
    data-parallel-sharding-strategy= dataloader-defer-npy-index-mmap dataloader-fast-cache-load
    ddp-average-in-collective ddp-bucket-size= DDP-impl= ddp-num-buckets=
    ddp-pad-buckets-for-high-nccl-busbw ddp-param-name-patterns-for-fp32-local-accumulation=*
    ddp-reduce-scatter-with-fp32-accumulation decode-only-cuda-graphs
    decoder-first-pipeline-num-layers= decoder-last-pipeline-num-layers=
    defer-embedding-wgrad-compute delay-offload-until-cuda-graph delay-wgrad-compute
    delta-offload-bytes-across-pp-ranks= disable-align-grad-reduce
    disable-bf16-reduced-precision-matmul disable-check-optimizer-step-success
    disable-ckpt-load-validate-sharding-integrity disable-clone-scatter-output-in-embedding
    disable-data-sharding disable-flight-recorder-dump-on-timeout
    disable-flight-recorder-extra-dump-on-exec disable-flight-recorder-include-only-active
    disable-gloo-process-groups disable-jit-fuser disable-log-loss-scale-to-tensorboard
    disable-manual-gc-eval disable-msc disable-pad-vocab-size disable-persistent-workers
    disable-pin-memory disable-straggler-on-startup disable-strict-fsdp-dtensor-load
    disable-symmetric-registration disable-tp-comm-bulk-dgrad disable-tp-comm-bulk-wgrad
    disable-tp-comm-overlap-ag disable-tp-comm-overlap-rs disable-tp-comm-split-ag
    disable-tp-comm-split-rs disagg-kv-transport-backend= dist-ckpt-format=
    dist-ckpt-optim-fully-reshardable dist-ckpt-save-pre-mcore-014 dist-ckpt-strictness=
    dist-ckpt-workers= distrib-optim-fully-reshardable-mem-efficient
    distribute-checkpointed-activations distribute-saved-activations
    distributed-timeout-seconds-after-init= dump-param-to-param-group-map=
    empty-unused-memory-level= enable-chunked-prefill enable-cuda-graph enable-experimental
    enable-ft-package enable-full-sharding-in-hsdp eval-empty-cuda-cache eval-micro-batch-size=
    exit-signal-handler exit-signal-handler-for-dataloader exit-signal-handler-for-training
    expert-data-parallel-sharding-strategy= expert-num-distributed-optimizer-instances=
    expert-outer-dp-sharding-strategy= external-cuda-graph external-gpu-device-mapping
    fine-grained-activation-offloading fine-grained-offloading-buffer-size-gib=
    fine-grained-offloading-max-inflight-offloads= flash-attention-version= flash-decode
    flight-recorder-dump-path= flight-recorder-include-stack-trace
    flight-recorder-trace-buffer-size= fsdp-db-use-persist-buf-on-alloc-fail fsdp-double-buffer
    fsdp-manual-registration ft-num-warmup-iters= fused-residual-rmsnorm gpu-sniff-test-interval=
    gtp-expert-remat-nccl-ub=* gtp-remat-nccl-ub=* gtp-remat-reduce-scatter-with-fp32-accumulation
    hfsdp-param-gather-overlap high-priority-a2a-comm-stream high-priority-stream-groups=* host=
    inference-batch-times-seqlen-threshold= inference-coordinator-port=
    inference-cuda-graph-all-prefills inference-cuda-graph-max-tokens= inference-cuda-graph-scope=
    inference-disable-triton-nvls-kernels inference-dynamic-batching
    inference-dynamic-batching-allow-stale-multimodal-embeddings
    inference-dynamic-batching-async-sched-mode= inference-dynamic-batching-block-size=
    inference-dynamic-batching-buffer-size-gb=
    inference-dynamic-batching-cuda-graph-mixed-prefill-count=
    inference-dynamic-batching-cuda-graph-sizing-distribution=
    inference-dynamic-batching-logprobs-mode= inference-dynamic-batching-mamba-memory-ratio=
    inference-dynamic-batching-max-requests= inference-dynamic-batching-max-tokens=
    inference-dynamic-batching-media-cache-coordinator-policy=
    inference-dynamic-batching-media-cache-routing-weight=
    inference-dynamic-batching-num-cuda-graphs= inference-dynamic-batching-paused-buffer-size-gb=
    inference-dynamic-batching-prefix-cache-ttl-seconds= inference-dynamic-batching-prefix-caching
    inference-dynamic-batching-prefix-caching-coordinator-policy=
    inference-dynamic-batching-prefix-caching-eviction-policy=
    inference-dynamic-batching-prefix-caching-mamba-gb=
    inference-dynamic-batching-prefix-caching-routing-alpha=
    inference-dynamic-batching-sampling-backend=
    inference-dynamic-batching-track-generated-token-events
    inference-dynamic-batching-track-paused-request-events
    inference-dynamic-batching-unified-memory-level=
    inference-dynamic-batching-vision-embedding-cache-max-bytes=
    inference-flashinfer-mxfp8-token-capacity= inference-fuse-tp-communication inference-gc-mode=
    inference-grouped-gemm-backend= inference-kv-cache-management-mode=
    inference-logging-step-interval= inference-max-requests= inference-max-seq-length=
    inference-moe-disable-fused-quant-kernels inference-moe-nvfp4-recipe=
    inference-moe-router-backend= inference-moe-token-dispatcher-type= inference-rng-tracker
    inference-shards= inference-shortcut-moe-overlap inference-static-kv-memory-pointers
    inference-text-gen-server-logging inference-use-synchronous-zmq-collectives
    inference-wandb-logging init-model-with-meta-device inprocess-active-world-size=
    inprocess-barrier-timeout= inprocess-completion-timeout= inprocess-empty-cuda-cache
    inprocess-granularity= inprocess-hard-timeout= inprocess-heartbeat-interval=
    inprocess-heartbeat-timeout= inprocess-last-call-wait= inprocess-max-iterations=
    inprocess-monitor-process-interval= inprocess-monitor-thread-interval=
    inprocess-progress-watchdog-interval= inprocess-restart inprocess-soft-timeout=
    inprocess-termination-grace-time= keep-fp8-transpose-cache layer-wise-param-layout=
    lazy-mpu-init local-rank= local_rank= log-batch-size-to-tensorboard log-device-memory-used
    log-energy log-max-attention-logit log-memory-interval= log-memory-to-tensorboard
    log-num-zeros-in-grad log-params-norm log-progress log-straggler log-throughput
    log-timers-to-tensorboard log-validation-ppl-to-tensorboard log-world-size-to-tensorboard
    logging-level= make-vocab-size-divisible-by= mamba-inference-conv-states-dtype=
    mamba-inference-ssm-states-dtype= mamba-replay-buffer-len= mamba-replay-ssm manual-gc
    manual-gc-interval= max-tokens-to-oom= megatron-fsdp-enable-fine-grained-param-gather
    megatron-fsdp-max-pool-double-buffer megatron-fsdp-version= memory-snapshot-path=
    mhc-recompute-attn-cuda-graph-split microbatch-group-size-per-virtual-pipeline-stage=
    mid-level-dataset-surplus= min-offloaded-tensor-size= mlp-chunks-for-prefill=
    mlp-chunks-for-training= mmap-warmup moe-pad-experts-for-cuda-graph-inference
    moe-per-layer-logging moe-routing-trace-capture-hidden-states moe-routing-trace-capture-logits
    moe-routing-trace-dump-weights moe-routing-trace-max-training-iters= moe-routing-trace-path=
    muon-fp32-matmul-prec= muon-no-concurrent-groups muon-ns-batch-size= muon-tp-mode= muon-use-syrk
    nccl-all-reduce-for-prefill nccl-communicator-config-path= no-align-grad-reduce
    no-align-param-gather no-async-tensor-model-parallel-allreduce no-barrier-with-level-1-timing
    no-bias-dropout-fusion no-bias-gelu-fusion no-bias-swiglu-fusion
    no-check-for-nan-in-loss-and-grad no-check-optimizer-step-success no-ckpt-fully-parallel-save
    no-ckpt-load-validate-sharding-integrity no-clone-scatter-output-in-embedding
    no-contiguous-buffers-in-local-ddp no-create-attention-mask-in-dataloader no-data-sharding
    no-flight-recorder-dump-on-timeout no-flight-recorder-extra-dump-on-exec
    no-flight-recorder-include-only-active no-gradient-accumulation-fusion
    no-gradient-reduce-div-fusion no-inference-dynamic-batching-prefix-caching
    no-inference-shortcut-moe-overlap no-inference-static-kv-memory-pointers
    no-inference-text-gen-server-logging no-inference-use-synchronous-zmq-collectives
    no-inference-wandb-logging no-load-rng no-log-loss-scale-to-tensorboard no-manual-gc-eval
    no-masked-softmax-fusion no-megatron-fsdp-padded-shards no-mmap-bin-files no-one-logger
    no-overlap-p2p-communication no-pad-vocab-size no-persist-layer-norm no-persistent-workers
    no-pin-cpu-grads no-pin-cpu-params no-pin-memory no-query-key-layer-scaling
    no-rl-persist-cuda-graphs no-rope-fusion no-save-rng no-scatter-gather-tensors-in-pipeline
    no-strict-fsdp-dtensor-load no-tp-comm-bulk-dgrad no-tp-comm-bulk-wgrad no-tp-comm-overlap-ag
    no-tp-comm-overlap-rs no-tp-comm-split-ag no-tp-comm-split-rs num-dataset-builder-threads=
    num-distributed-optimizer-instances= num-speculative-tokens=
    num-virtual-stages-per-pipeline-rank= nvtx-ranges object-storage-cache-path= offload-modules=*
    one-logger-async one-logger-project= one-logger-run-name= optimizer-cuda-graph
    optimizer-offload-fraction= otel-enabled otel-service-name= otel-span-groups=
    outer-dp-sharding-strategy= overlap-cpu-optimizer-d2h-h2d
    overlap-dispatch-backward-with-experts-wgrad overlap-grad-reduce
    overlap-moe-expert-parallel-comm overlap-outer-communication overlap-p2p-communication
    overlap-p2p-communication-warmup-flush overlap-param-gather
    overlap-param-gather-with-optimizer-step override-lr-scheduler override-opt-param-scheduler
    override-opt_param-scheduler pad-packed-seq-alignment= padded-vocab-size=
    per-dataset-sequences-path= pipeline-model-parallel-comm-backend=
    pipeline-model-parallel-layout= profile profile-ranks=* profile-step-end= profile-step-start=
    pytorch-profiler-collect-callstack pytorch-profiler-collect-chakra
    pytorch-profiler-collect-shapes recompute-modules=* record-memory-history record-shapes
    rerun-mode= result-rejected-tracker-filename= reuse-grad-buf-for-mxfp8-param-ag
    rl-kv-cache-management-mode= rl-persist-cuda-graphs rmsnorm-impl= run-workload-inspector-server
    sharp-enabled-group= spiky-loss-factor= straggler-ctrlr-port= straggler-minmax-count=
    stream-ckpt-dequant suggested-communication-unit-size= symmetric-ar-type= te-rng-tracker
    tensor-metrics=* tensorboard-log-interval= tensorboard-queue-size= timing-log-level=
    timing-log-option= tokenizer-hf-no-use-fast torch-fsdp2-no-reshard-after-forward
    tp-comm-bootstrap-backend= tp-comm-overlap tp-comm-overlap-cfg= tp-comm-overlap-rs-dgrad
    train-sync-interval= transformer-impl= triton-autotune-block-sizes=* triton-autotune-chaos
    triton-autotune-config-invariant=* triton-autotune-enumerate-autotuners triton-autotune-mode=
    triton-autotune-modules=* triton-autotune-on-miss= triton-autotune-record-path=
    triton-autotune-table-path=* triton-autotune-verify-every= triton-autotune-verify-strict
    use-checkpoint-args use-cpu-initialization use-dist-ckpt use-flash-attn use-gigatoken
    use-legacy-models use-legacy-static-engine use-mcore-models use-megatron-fsdp use-nccl-ub
    use-persistent-ckpt-worker use-pytorch-profiler use-ring-exchange-p2p
    use-same-sampling-seed-across-dp-ranks use-sharp use-te-activation-func
    use-torch-optimizer-for-cpu-offload use-tp-pp-dp-mapping use-transformer-engine-op-fuser
    verify-integrity wandb-entity= wandb-exp-name= wandb-project= wandb-save-dir=
    wgrad-deferral-limit=
"""

# These flags could change the result. `NAME=VALUE` accepts VALUE, which is Megatron's default.
UNSUPPORTED_FLAGS = """
    activation-func-clamp-value= activation-func-tanh-clamp-scale=
    activation-func-tanh-clamp-scale-linear= add-qkv-bias allow-ambiguous-pad-tokens
    apply-layernorm-1p apply-residual-connection-post-layernorm apply-wd-to-qk-layernorm
    attention-cp-layout=zigzag attention-latent-norm-epsilon= attention-output-gate
    attn-logit-softcapping= batch-invariant-backend=te_native batch-invariant-collective=ordered
    batch-invariant-mode batch-invariant-peer-tp-size= bert-embedder-type=megatron cache-mla-latents
    chat-template= ckpt-convert-format= ckpt-convert-save=
    ckpt-convert-update-legacy-dist-opt-format ckpt-step= classes-fraction=1.0
    context-parallel-size=1 cross-entropy-mxfp8-grad csa-compress-ratios=
    csa-compress-rotary-base=40000.0 csa-dense-mode csa-window-size=128 data-args-path=
    data-cache-path= data-parallel-random-init data-path=* data-per-class-fraction=1.0
    dataloader-inter-document-masking dataloader-type=single decoupled-lr= decoupled-min-lr=
    decrease-batch-size-if-needed deterministic-mode dino-bottleneck-size=256
    dino-freeze-last-layer=1 dino-head-hidden-size=2048 dino-local-crops-number=10
    dino-local-img-size=96 dino-norm-last-layer dino-teacher-temp=0.07 dino-warmup-teacher-temp=0.04
    dino-warmup-teacher-temp-epochs=30 disable-dsa-indexer-kpool-always-select-tail
    disable-dsa-indexer-qk-proj-use-quantization disable-dsa-indexer-rotate-activation
    disable-dsa-indexer-scoring-relu disable-dsa-indexer-weights-proj-use-quantization
    disable-fp8-wgrad disable-mamba-mem-eff-path disable-mhc-learned-output-contract
    disable-moe-grouped-gemm disable-moe-router-aux-loss-fusion disable-save-tokenizer-assets
    disable-tokenizer-sentencepiece-ignore-extra-whitespaces
    disable-use-tokenizer-model-from-checkpoint-args dsa-fwd-use-dense-attn dsa-indexer-head-dim=
    dsa-indexer-k-norm-epsilon= dsa-indexer-k-norm-fp32 dsa-indexer-kpool=1
    dsa-indexer-kpool-use-quantization dsa-indexer-loss-coeff= dsa-indexer-mode=standard
    dsa-indexer-n-heads= dsa-indexer-rope-interleaved dsa-indexer-skip-topk-offset=0
    dsa-indexer-topk= dsa-indexer-topk-freq=1 dsa-indexer-use-sparse-loss
    dsa-indexer-weights-proj-output-dtype=bf16 dsa-kernel-backend= dsa-reset-indexer-on-load
    dynamic-context-parallel embedding-init-method-std= embedding-min-norm= enable-mhc-connections
    enable-msc end-weight-decay= eod-mask-loss ep-overlap-early-attn-memory-release
    error-injection-rate=0 error-injection-type=transient_error eval-global-batch-size=
    exit-on-missing-checkpoint exit-signal=15 exp-avg-dtype=fp32 exp-avg-sq-dtype=fp32
    experimental-attention-variant= expert-model-parallel-size=1
    expert-tensor-parallel-num-weight-shards= expert-tensor-parallel-size=1 fake-process-group
    fault-injector-delay-start-iteration= fault-injector-fault-delay=
    fault-injector-fault-probabilities= fault-injector-fault-types= fault-injector-mtti-seconds=
    fault-injector-num-ranks= fault-injector-offset-seconds= fault-injector-ranks=
    fault-injector-seed= fim-data fim-eod-token= fim-fragment-rate= fim-middle-token= fim-no-prefix=
    fim-pad-token= fim-prefix-token= fim-rate=0.5 fim-split-sample= fim-spm-rate=0.5
    fim-suffix-token= first-last-layers-bf16 fp16-lm-cross-entropy fp32-residual-connection
    fp4-format= fp4-param-gather fp4-quantizer-factory= fp4-recipe=nvfp4
    fp8-amax-compute-algo=most_recent fp8-amax-history-len=1 fp8-e4m3 fp8-format= fp8-hybrid
    fp8-interval=1 fp8-margin=0 fp8-output-proj fp8-param-gather fp8-quantizer-factory=
    fp8-recipe=delayed freeze-all-layers freeze-base-model-for-mtp full-validation
    gdn-conv-pad-alignment= gdn-gated-output-norm-fusion gdn-kernel-backend=fla
    gdn-pre-gated-delta-rule-fusion gdp-cutedsl-kernel gdp-g-clamp-value=
    gdp-num-chunk-states-to-recompute=2 gdp-num-householder=3 glu-linear-offset=0.0
    grad-reduce-in-bf16 group-query-attention grpo-clamp-eps-lower=0.01 grpo-clamp-eps-upper=0.01
    grpo-entropy-term-weight=0.0 grpo-filter-groups-with-same-reward grpo-group-size=2
    grpo-iterations=2 grpo-kl-beta=0.001 grpo-prompts-per-step=32 gtp-remat-opt-in-modules=*
    head-lr-mult=1.0 heterogeneous-layers-config-encoded-json= heterogeneous-layers-config-path=
    hierarchical-context-parallel-sizes=* hybrid-layer-pattern= hybrid-override-pattern= img-h=224
    img-w=224 init-method-xavier-uniform is-hybrid-model iter-per-epoch=1250 iterations-to-skip=*
    keep-mtp-in-bf16 kitchen-attention-backend=sdpa kv-lora-rank=32 langrl-env-config=
    linear-attention-freq= linear-conv-kernel-dim=4 linear-cp-layout=zigzag linear-cp-mode=headwise
    linear-key-head-dim=128 linear-num-key-heads=16 linear-num-value-heads=32
    linear-value-head-dim=128 lion-beta1=0.95 lion-beta2=0.98 load-main-params-from-ckpt
    logits-load-decode-threads=4 logits-load-dir= logits-load-ignore-errors logits-load-ignore-hash
    logits-load-kd-loss-alpha=1.0 logits-load-msc-prefetch-depth=2 logits-save-dir=
    logits-save-dtype=fp16 logits-save-top-k=128 logits-save-top-p= logits-save-top-p-min-k=1
    lr-warmup-init=0 main-grads-dtype=fp32 main-params-dtype=fp32 mamba-head-dim=64
    mamba-kernel-backend=triton mamba-num-groups=8 mamba-num-heads= mamba-state-dim=128
    mamba-training-ssm-states-dtype= mask-factor=1.0 mask-prob= mask-type=random
    max-seq-length-per-sample= max-seqlen-per-dp-cp-rank= max-steps=
    megatron-fsdp-grad-comm-dtype=auto megatron-fsdp-main-grads-dtype=auto
    megatron-fsdp-main-params-dtype=fp32 merge-file= mhc-fused-backend=auto
    mhc-init-gating-factor=0.01 mhc-keep-mappings-in-fp32 mhc-norm-eps-inside-sqrt
    mhc-num-residual-streams=4 mhc-recompute-layer-num= mhc-sinkhorn-iterations=20
    min-dynamic-context-parallel-size=1 mla-down-proj-fusion mock-data moe-apply-probs-on-input
    moe-aux-loss-coeff=* moe-combine-bwd-dtype=bf16 moe-deepep-num-sms= moe-dispatch-fwd-dtype=bf16
    moe-enable-deepep moe-enable-routing-replay moe-ep-invariant-combine moe-expert-capacity-factor=
    moe-expert-rank-capacity-factor= moe-ffn-hidden-size= moe-flex-dispatcher-backend=deepep
    moe-flex-dispatcher-num-sms= moe-grouped-gemm moe-hybridep-num-blocks-permute=
    moe-hybridep-num-blocks-unpermute= moe-hybridep-num-sms= moe-hybridep-num-sms-preprocessing=108
    moe-hybridep-pad-uneven-dispatch-inputs moe-hybridep-routing-map-mode=indices
    moe-input-jitter-eps= moe-latent-size= moe-layer-freq=1 moe-layer-recompute
    moe-megakernel-backend= moe-megakernel-backend-config= moe-mlp-glu-interleave-size=
    moe-ncclep-zero-copy moe-num-hash-layers=0 moe-pad-expert-input-to-capacity moe-paged-stash
    moe-paged-stash-buffer-size-factor-cpu=0.0 moe-paged-stash-buffer-size-factor-cuda=1.1
    moe-paged-stash-page-size=64 moe-permute-fusion moe-permute-fusion-into-hybridep
    moe-router-bias-update-rate=0.001 moe-router-dtype= moe-router-enable-expert-bias
    moe-router-force-biased= moe-router-force-load-balancing moe-router-fusion
    moe-router-group-topk= moe-router-load-balancing-type=* moe-router-num-groups=
    moe-router-padding-for-fp8 moe-router-padding-for-quantization moe-router-pre-softmax
    moe-router-qb-num-bins=1000 moe-router-quantile-balancing-ema=0.0
    moe-router-quantile-balancing-estimation-scope=micro_batch moe-router-score-function=softmax
    moe-router-skip-muon moe-router-topk=2 moe-router-topk-scaling-factor= moe-shared-expert-gate
    moe-shared-expert-glu-interleave-size= moe-shared-expert-intermediate-size=
    moe-shared-expert-overlap moe-shortcut-connection moe-shortcut-disable-mtp moe-shortcut-parallel
    moe-shortcut-post-norm moe-single-grouped-bias moe-single-grouped-weight
    moe-token-dispatcher-type=alltoall moe-token-drop-policy=probs moe-training-matches-inference
    moe-upcycling-granularity=1 moe-use-grouped-tensor moe-use-norm-before-up-proj moe-use-upcycling
    moe-virtual-expert-load-balance moe-z-loss-coeff= mrope-section=* mscale=1.0 mscale-all-dim=0.0
    mtp-ce-loss-weight=1.0 mtp-detach-heads mtp-hsm mtp-hybrid-override-pattern=
    mtp-kd-logit-temperature=1.0 mtp-kd-loss-scale= mtp-kl-loss-weight=0.0 mtp-loss-early-backward
    mtp-loss-scaling-factor=0.1 mtp-normalize-loss-by-main-tokens mtp-num-layers= mtp-standalone
    mtp-use-repeated-layer multi-latent-attention multiple-validation-sets muon-coefficient-type=
    muon-scalar-optimizer=adam muon-split-mla-qkv muon-split-qkv-per-head mup-attn-scale-power=1.0
    mup-base-head-dim= mup-base-hidden-size= mup-embedding-mult=1.0 mup-output-mult=1.0
    mup-width-mult=1.0 no-dsa-indexer-kpool-always-select-tail
    no-dsa-indexer-qk-proj-use-quantization no-dsa-indexer-rotate-activation
    no-dsa-indexer-scoring-relu no-dsa-indexer-weights-proj-use-quantization no-fp8-wgrad
    no-initialization no-mhc-learned-output-contract no-moe-grouped-gemm
    no-moe-router-aux-loss-fusion no-position-embedding no-rl-inference-logprobs-is-correction
    no-rl-offload-inference-model-weights no-rl-partial-rollouts no-rl-skip-bos-token
    no-rl-training-cuda-graphs no-rl-use-sequence-packing no-rl-verify-model-weights-swap
    no-rope-freq= no-save-tokenizer-assets no-tokenizer-sentencepiece-ignore-extra-whitespaces
    no-use-tokenizer-model-from-checkpoint-args no-yarn-correction-range-round-to-int
    non-persistent-ckpt-type= non-persistent-global-ckpt-dir=
    non-persistent-local-ckpt-algo=fully_parallel non-persistent-local-ckpt-dir=
    non-persistent-save-interval= null-tokenizer-eod-id= null-tokenizer-pad-id=-1 num-channels=3
    num-classes=1000 num-experts= num-layers-at-end-in-bf16=1 num-layers-at-start-in-bf16=1
    num-query-groups=1 onnx-safe= original-max-position-embeddings=4096 output-bert-embeddings
    output-logit-dtype= output-projection-groups=8 output-projection-lora-rank=1024
    override-ckpt-iteration= patch-dim=16 per-split-data-args-path= perform-rl-step
    persistent-save-interval= phase-transition-iterations= q-lora-rank= qk-clip qk-clip-alpha=0.5
    qk-clip-threshold=100 qk-head-dim=128 qk-l2-norm qk-layernorm qk-pos-emb-head-dim=64 quick-geglu
    refit-execution-batch-bytes= refit-method=gloo replication replication-factor=2
    replication-jump= reset-attention-mask reset-position-ids residual-stream-recompute-num-layers=
    rl-consumption-granularity=B rl-default-temperature=1.0 rl-default-top-k=-1 rl-default-top-p=0.0
    rl-durable-rollout-bank rl-generation-lag= rl-importance-sampling-truncation-coef=
    rl-inference-expert-model-parallel-size= rl-inference-expert-tensor-model-parallel-size=
    rl-inference-logprobs-is-correction rl-inference-model-unified-memory-level=0
    rl-inference-parsers=* rl-inference-pipeline-model-parallel-size=
    rl-inference-tensor-model-parallel-size= rl-max-inflight-requests=
    rl-offload-inference-model-weights rl-offload-optimizer-during-inference rl-partial-rollouts
    rl-profile rl-profile-dir= rl-prompts-per-eval=32 rl-rollout-bank-dir=
    rl-rollout-bank-max-bytes=0 rl-rollout-only rl-sequence-packing-algo=fifo
    rl-sequence-packing-max-sequences-per-bin=50 rl-skip-bos-token rl-submission-granularity=B
    rl-training-cuda-graphs rl-use-sequence-packing rl-verify-model-weights-swap
    rmsnorm-weight-decay-mult= rope-scaling-factor=8.0 rope-type= rotary-interleaved
    rotary-percent=1 rotary-scaling-factor=1.0 rotary-seq-len-interpolation-factor= sample-rate=1.0
    save-activations-interval= save-dgrads-interval= save-params-interval= save-retain-interval=
    save-tokens-per-expert-interval= save-wgrads-interval= sequence-packing-scheduler= sft
    sft-loss-log-mode=token-weighted sft-mock-dataset-config-json=
    sft-tokenizer-prompt-format=nemotron-h-aligned sgd-momentum= short-seq-prob=
    skip-sync-grad-norm-across-mp skip-train softmax-type=vanilla spec=local split= squared-relu
    start-eval-at-iter= start-weight-decay= step-lr-rescale-schedule=
    step-lr-rescale-warmup-samples=0 swin-backbone-type=tiny te-precision-config-file=
    tensor-parallel-num-sequence-shards= tensor-parallel-num-weight-shards= test-data-path=*
    test-mode tiktoken-num-special-tokens=1000 tiktoken-pattern=
    tokenizer-hf-no-include-special-tokens tokenizer-metadata= tokenizer-sentencepiece-legacy
    tokenizer-special-tokens=* train-data-path=* train-full-dataset trust-remote-code
    use-checkpoint-lr-scheduler use-checkpoint-opt-param-scheduler
    use-checkpoint-opt_param-scheduler use-fused-mhc use-fused-weighted-squared-relu
    use-grouped-gemm-for-dense-mlp use-grouped-gemm-for-shared-expert use-kitchen-attention
    use-mp-args-from-checkpoint-args use-mup use-precision-aware-optimizer use-rope-scaling
    use-varlen-dataset v-head-dim=128 valid-data-path=* validation-set-names=*
    varlen-mock-dataset-config-json= varlen-sbhd-validation vision-backbone-type=vit
    vision-pretraining vision-pretraining-type=classify vocab-extra-ids=0 wandb-run-id=
    weight-decay-incr-style=constant wide-residual= wide-residual-learned-retention
    wide-residual-retention-init=0.999 wide-residual-retention-max-forget=0.1
    wide-residual-streamwise-sigmoid-init-scale=0.01 window-attn-skip-freq= window-size= yaml-cfg=
    yarn-beta-fast= yarn-beta-slow= yarn-correction-range-round-to-int
    yarn-original-max-position-embeddings=
"""
