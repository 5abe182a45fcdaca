"""Tiny configurations of transformers' architectures, and inputs for them at two shapes."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

VOCABULARY = 99
WIDTH = 32

# Each configuration takes those of these that it has.
TINY = {
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), VOCABULARY),
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "dim", "embedding_size"), WIDTH),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size", "projection_dim"), WIDTH),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim", "d_inner"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 48),
    "shared_expert_intermediate_size": 48,
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    "num_key_value_heads": 2,
    **dict.fromkeys(("head_dim", "d_kv"), 8),
    "rotary_dim": 4,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    "num_experts_per_tok": 2,
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 64),
    "image_size": 32,
    "patch_size": 8,
    "pad_token_id": 0,
    **dict.fromkeys(("bos_token_id", "decoder_start_token_id"), 1),
    "eos_token_id": 2,
}


def text(second):
    """The second batch is padded and the first is not, which masking code tells apart."""
    batch, length = (3, 11) if second else (2, 8)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length - 3 * second :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)), "attention_mask": mask}


def tokens(second):
    return {"input_ids": text(second)["input_ids"]}


def target(second):
    return {"decoder_input_ids": torch.randint(3, VOCABULARY, (3, 7) if second else (2, 5))}


def image(second):
    return {"pixel_values": torch.randn(2 + second, 3, 32, 32)}


def any_image(second):
    return {"pixel_values": torch.randn((3, 3, 48, 64) if second else (2, 3, 32, 32))}


def waveform(second):
    return {"input_values": torch.randn((3, 520) if second else (2, 400))}


def features(name, *sizes):
    return lambda second: {name: torch.randn(2 + second, *sizes)}


def both(one, other):
    return lambda second: one(second) | other(second)


class Architecture(NamedTuple):
    family: str
    model: str
    inputs: Callable[[bool], dict]
    settings: dict

    def build(self):
        cls = getattr(transformers, self.model)
        return cls(tiny_config(cls.config_class, self.settings)).eval()


def tiny_config(cls, settings):
    parameters = inspect.signature(cls.__init__).parameters
    return cls(**{name: value for name, value in TINY.items() if name in parameters} | settings)


ARCHITECTURES = []


def add(family, models, inputs, **settings):
    ARCHITECTURES.extend(Architecture(family, model, inputs, settings) for model in models.split())


def causal(names):
    return " ".join(f"{name}ForCausalLM" for name in names.split())


def conditional(names):
    return " ".join(f"{name}ForConditionalGeneration" for name in names.split())


add("decoder", "GPT2LMHeadModel OpenAIGPTLMHeadModel", text)
add("decoder", causal("Llama Mistral Qwen2 Qwen3 Gemma Phi Phi3 GPTNeoX GPTJ OPT Bloom"), text)
add("decoder", causal("Falcon Mpt StableLm Starcoder2 Olmo Olmo2 Cohere Granite"), text)
add("decoder", causal("GPTBigCode CodeGen XGLM BioGpt SmolLM3 Glm4"), text)
add("decoder", causal("Gemma2 Gemma3"), text, sliding_window=4)
add("decoder", causal("GPTNeo"), text, attention_types=[[["global", "local"], 1]], window_size=4)
add("decoder", causal("Mamba"), tokens, state_size=4)

add("encoder", "BertForMaskedLM RobertaModel DistilBertModel AlbertModel ElectraModel", text)
add("encoder", "DebertaModel XLMRobertaModel MPNetModel ConvBertModel RoFormerModel", text)
add("encoder", "LayoutLMModel ErnieModel", text)
add("encoder", "ModernBertModel", text, local_attention=4, cls_token_id=1, sep_token_id=2)
add("encoder", "DebertaV2Model", text, relative_attention=True, pos_att_type=["p2c", "c2p"])
add("encoder", "EsmModel", text, mask_token_id=3, position_embedding_type="rotary")
add("encoder", "LongformerModel", text, attention_window=4)
add("encoder", "XLNetModel", text, d_head=8)
add("encoder", "FNetModel", tokens)

add("experts", causal("Mixtral Qwen2Moe Qwen3Moe Olmoe GraniteMoe Phimoe"), text)
add("experts", causal("GptOss"), text, sliding_window=4)
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
GROUPS = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
add("experts", causal("DeepseekV3"), text, v_head_dim=8, **LATENT, **GROUPS)
SPARSE = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
add("experts", conditional("SwitchTransformers"), both(text, target), **SPARSE)

add("encoder-decoder", conditional("T5 MT5 Bart MBart Pegasus M2M100"), both(text, target))
add("encoder-decoder", conditional("Blenderbot LongT5") + " MarianMTModel", both(text, target))

add("vision", "ViTForImageClassification DeiTModel BeitModel SiglipVisionModel", image)
add("vision", "CLIPVisionModel ViTMAEModel", image)
add("vision", "Dinov2Model", any_image)
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
add("vision", "ResNetForImageClassification", any_image, **STAGES)
add("vision", "RegNetModel", any_image, groups_width=8, **STAGES)
add("vision", "ConvNextModel ConvNextV2Model", any_image, num_stages=2, patch_size=4, **STAGES)
WINDOWS = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4, "patch_size": 2}
add("vision", "SwinModel Swinv2Model", any_image, **WINDOWS)
add("vision", "MobileNetV2Model", any_image, depth_multiplier=0.25)
BLOCKS = {"num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]}
add("vision", "SegformerModel", any_image, **STAGES, **BLOCKS)
TOWER = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 4}
TOWERS = {
    "text_config": TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
    "vision_config": TOWER | {"image_size": 32, "patch_size": 8},
}
add("vision", "CLIPModel", both(text, image), **TOWERS)

CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8)}
CONVOLUTIONS |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
add("audio", "Wav2Vec2ForCTC HubertModel WavLMModel Data2VecAudioModel", waveform, **CONVOLUTIONS)
add("audio", "Wav2Vec2ConformerModel", waveform, **CONVOLUTIONS)
MELS = {"num_mel_bins": 16, "max_source_positions": 12, "max_target_positions": 16}
add("audio", conditional("Whisper"), both(features("input_features", 16, 24), target), **MELS)
add("audio", "ASTModel", features("input_values", 24, 16), num_mel_bins=16, max_length=24)
FILTERS = {"input_feat_per_channel": 16, "conv_channels": 16}
add("audio", "Speech2TextModel", both(features("input_features", 24, 16), target), **FILTERS)
