"""DeiT (Touvron et al. 2021): ViT with a distillation token, for inference."""

from dataclasses import replace

from megatron_ext.checkpoint.families.builtin.vit import VIT, create_encoder_names, create_heads
from megatron_ext.checkpoint.families.family import Head

DEIT = replace(
    VIT,
    model_type="deit",
    base_model_prefix="deit",
    weight_names=create_encoder_names("deit"),
    heads=[
        Head(
            class_name="DeiTForImageClassificationWithTeacher",
            module="distillation",
            kind="vision",
            weight_names={
                "classifier": "cls_classifier",
                "distillation": "distillation_classifier",
            },
        ),
        *create_heads("DeiT"),
    ],
)
