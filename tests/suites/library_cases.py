"""Programs that use other people's libraries. Each imports what it needs when it runs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch


class Case(NamedTuple):
    name: str
    run: Callable
    needs: tuple[str, ...]
    watched: tuple[str, ...]


CASES = []
TRANSFORMERS = "transformers.models.llama.modeling_llama"


def case(*needs, watched=()):
    """Register a case that imports `needs`, and in whose replays `watched` packages stay idle."""

    def register(run):
        CASES.append(Case(run.__name__, run, needs, watched))
        return run

    return register


def language_model(name="LlamaForCausalLM", **settings):
    from tiny_transformers import ARCHITECTURES

    found = next(each for each in ARCHITECTURES if each.model == name)
    return found._replace(settings=found.settings | settings).build()


def prompts(batch, length, *, padding=0):
    ids, mask = torch.randint(3, 99, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    ids[0, :padding] = mask[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": mask}


def generates(trial, name, *, padding=0, **settings):
    """The jitted model's own `generate`, whose loop calls the compiled `forward`."""
    eager, jitted = trial.pair(language_model(name))
    settings |= {"max_new_tokens": 8, "min_new_tokens": 8}
    settings |= {"return_dict_in_generate": True, "output_logits": True}

    def generate(model, **inputs):
        output = model.generate(**inputs, **settings)
        return output.sequences, output.logits

    both = functools.partial(generate, eager), functools.partial(generate, jitted)
    for seed, length in enumerate((5, 7, 6)):
        trial.agree(*both, seed=seed, **prompts(2, length, padding=padding))
    trial.replays(*both, seed=3, **prompts(2, 9, padding=padding))


@case(TRANSFORMERS)
def generate_sampling(trial):
    generates(trial, "LlamaForCausalLM", do_sample=True, top_k=20, top_p=0.9, temperature=0.8)


@case(TRANSFORMERS)
def generate_beams(trial):
    generates(trial, "GPT2LMHeadModel", num_beams=3, num_return_sequences=2)


@case(TRANSFORMERS)
def generate_left_padded(trial):
    generates(trial, "LlamaForCausalLM", padding=2)


@case(TRANSFORMERS)
def generate_static_cache(trial):
    generates(trial, "LlamaForCausalLM", padding=2, cache_implementation="static")


@case(TRANSFORMERS)
def generate_encoder_decoder(trial):
    generates(trial, "T5ForConditionalGeneration", num_beams=2, decoder_start_token_id=1)


@case(TRANSFORMERS)
def generate_whole_loop(trial):
    """`generate` itself is jitted, with its logits processors and stopping criteria."""
    model = language_model()

    def generate(**inputs):
        return model.generate(
            **inputs, do_sample=True, top_k=20, max_new_tokens=6, min_new_tokens=6
        )

    jitted = trial.jit(generate)
    for seed in range(3):
        trial.agree(generate, jitted, seed=seed, **prompts(2, 5, padding=2))
    trial.replays(generate, jitted, seed=3, **prompts(2, 5, padding=2))


@case(TRANSFORMERS)
def experts_in_a_loop(trial):
    """Each expert that got a token is a trip of a Python loop, and the routing never repeats."""
    model = language_model("MixtralForCausalLM", num_local_experts=8, num_hidden_layers=6)
    model.set_experts_implementation("eager")
    eager, jitted = trial.pair(model)
    with torch.no_grad():
        for call in range(30):
            (trial.agree if call < 27 else trial.replays)(eager, jitted, **prompts(1, 6 + call % 9))


@case("peft", TRANSFORMERS, watched=("peft", "transformers", "torch.nn"))
def peft_lora(trial):
    import peft

    def config():
        return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    def swap_weights(model):
        weights = peft.get_peft_model_state_dict(model, adapter_name="default")
        fresh = {name: torch.randn_like(weight) for name, weight in weights.items()}
        peft.set_peft_model_state_dict(model, fresh, adapter_name="default")

    def replace_adapter(model):
        model.delete_adapter("other")
        model.add_adapter("other", config())
        model.set_adapter("other")

    eager, jitted = trial.pair(peft.get_peft_model(language_model(), config()).eval())
    inputs, logits = prompts(2, 6), []
    for change in [
        lambda model: None,
        lambda model: (model.add_adapter("other", config()), model.set_adapter("other")),
        lambda model: model.set_adapter("default"),
        swap_weights,
        replace_adapter,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.disable_adapter_layers(),
        lambda model: model.enable_adapter_layers(),
        lambda model: model.merge_and_unload(),
    ]:
        for model in (eager, jitted):
            torch.manual_seed(len(logits))
            change(model)
        with torch.no_grad():
            trial.settles(eager, jitted, **inputs)
            logits.append(eager(**inputs).logits)
    assert not any(torch.allclose(logits[i], logits[i + 1]) for i in range(4))


@case("diffusers.models.unets", watched=("diffusers", "torch.nn"))
def diffusers_unet(trial):
    import diffusers

    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
        norm_num_groups=4,
    )
    eager, jitted = trial.pair(unet.eval())
    with torch.no_grad():
        for batch, side, step in [(2, 8, 900), (3, 12, 500)]:
            sample, context = torch.randn(batch, 4, side, side), torch.randn(batch, 5, 16)
            trial.settles(eager, jitted, sample, step, context)
        trial.replays(eager, jitted, sample, 20, context)


def run_timm(name, settings, trial):
    import timm

    eager, jitted = trial.pair(timm.create_model(name, num_classes=10, **settings).eval())
    with torch.no_grad():
        for batch in (2, 3):
            trial.settles(eager, jitted, torch.randn(batch, 3, 64, 64))


TIMM_MODELS = {
    "resnet10t": {},
    "convnext_atto": {},
    "mobilenetv3_small_050": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "regnety_002": {},
    "vit_tiny_patch16_224": {"img_size": 64, "depth": 2},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 4, "depths": (2, 1, 1, 1)},
    "eva02_tiny_patch14_224": {"img_size": 64, "patch_size": 16, "depth": 2},
    "xcit_nano_12_p16_224": {"img_size": 64, "depth": 2},
}
for _name, _settings in TIMM_MODELS.items():
    _run = functools.partial(run_timm, _name, _settings)
    CASES.append(Case(f"timm_{_name}", _run, ("timm",), ("timm", "torch.nn")))


@case("pydantic")
def pydantic_models(trial):
    import pydantic

    class Scaling(pydantic.BaseModel):
        factor: float = 2.0
        axes: list[int] = [1]
        _calls: int = pydantic.PrivateAttr(0)

        @pydantic.computed_field
        @property
        def half(self) -> float:
            return self.factor / 2

    class Result(pydantic.BaseModel, arbitrary_types_allowed=True):
        values: torch.Tensor
        rows: pydantic.PositiveInt

    def step(x, scaling):
        scaling._calls += 1
        scaling.factor += 1
        doubled = scaling.model_copy(update={"factor": scaling.factor * 2})
        values = (x * doubled.factor).sum(scaling.axes) + scaling.half
        try:
            return Result(values=values, rows=len(x) - 2)
        except pydantic.ValidationError as error:
            return error.error_count()

    jitted = trial.jit(step)
    for rows, factor in [(3, 1.0), (4, 0.5), (2, 3.0)]:
        trial.settles(step, jitted, torch.randn(rows, 4), Scaling(factor=factor))


@case("attrs", watched=("attr", "attrs"))
def attrs_classes(trial):
    import attrs

    @attrs.define
    class State:
        total: torch.Tensor
        steps: int = attrs.field(default=0, converter=int, validator=attrs.validators.ge(0))
        log: list = attrs.Factory(list)

    @attrs.frozen
    class Settings:
        decay: float = attrs.field(validator=attrs.validators.instance_of(float))

    def step(state, settings, x):
        state.steps += 1
        state.log.append(attrs.asdict(settings))
        following = attrs.evolve(state, total=state.total * settings.decay + x)
        return following, settings == Settings(0.5), attrs.astuple(settings)

    jitted = trial.jit(step)
    for steps, decay in [(0, 0.5), (1, 0.25), (7, 0.75)]:
        trial.settles(step, jitted, State(torch.ones(4), steps), Settings(decay), torch.randn(4))


@case("einops", watched=("einops", "torch.nn"))
def einops_patterns(trial):
    import einops
    from einops.layers.torch import EinMix, Rearrange

    patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
    mix = EinMix("b n i -> b n o", weight_shape="i o", bias_shape="o", i=12, o=8)

    def attend(images):
        heads = einops.rearrange(mix(patches(images)), "b n (h d) -> b h n d", h=2)
        scores = einops.einsum(heads, heads, "b h i d, b h j d -> b h i j").softmax(-1)
        pooled = einops.reduce(scores @ heads, "b h n d -> b (h d)", "mean")
        packed, shapes = einops.pack([pooled, einops.repeat(pooled, "b e -> b r e", r=2)], "b * e")
        return einops.unpack(packed * 2, shapes, "b * e"), einops.parse_shape(images, "b _ h w")

    jitted = trial.jit(attend)
    with torch.no_grad():
        for batch, side in [(2, 4), (3, 6), (5, 8)]:
            trial.settles(attend, jitted, torch.randn(batch, 3, side, side))


@case("torchrec")
def torchrec_jagged(trial):
    import torchrec

    keys = ["user", "item"]
    tables = [
        torchrec.EmbeddingBagConfig(
            name=key, embedding_dim=8, num_embeddings=50, feature_names=[key]
        )
        for key in keys
    ]
    bags = torchrec.EmbeddingBagCollection(tables=tables, device=torch.device("cpu"))

    def score(values, lengths):
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(keys, values, lengths)
        pooled, items = bags(features), features["item"]
        product = (pooled["user"] * pooled["item"]).sum(1).sigmoid()
        return product, items.to_padded_dense(3), features.permute([1, 0]).values(), features

    jitted = trial.jit(score)
    with torch.no_grad():
        for call in range(16):
            lengths = torch.randint(1, 6, (8,), generator=torch.Generator().manual_seed(call))
            values = torch.randint(50, (int(lengths.sum()),))
            (trial.agree if call < 8 else trial.replays)(score, jitted, values, lengths)


@case()
def custom_operator(trial):
    @torch.library.custom_op("suite::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() / 2)

    @torch.library.custom_op("suite::count_", mutates_args=["counter"])
    def count_(counter: torch.Tensor) -> None:
        counter.numpy()[...] += 1

    halve.register_autograd(lambda context, grad: grad / 2)

    def step(x, counter):
        before = counter * 2
        count_(counter)
        y = torch.ops.suite.halve(halve(x.sin()) + before) * counter
        return y, torch.autograd.grad(y.sum(), x)

    jitted = trial.jit(step)
    for size in (3, 5):
        trial.settles(step, jitted, torch.randn(size, requires_grad=True), torch.ones(size))
