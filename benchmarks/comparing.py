"""How well `compare` tells rounding from a fault, and what it costs.

python benchmarks/comparing.py [sound] [faults] [pretrained] [depth] [--seeds 3]

It needs transformers and diffusers.
"""

import argparse
import copy
import ctypes
import resource
import time
import types
import warnings

import diffusers
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import torchextractx as tx

M_MMAP_THRESHOLD = -3
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=48)
TEXT = dict(vocab_size=64, **SIZES)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


IDS = (drawn(2, 12).abs() * 1000).long() % 60 + 3


def on_text(model):
    return model(IDS, labels=IDS)


def on(*shape, **keywords):
    return lambda model: model(drawn(*shape).to(next(model.parameters())), **keywords)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **TEXT))


def unet():
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), norm_num_groups=4)
    blocks |= dict(up_block_types=("AttnUpBlock2D", "UpBlock2D"), block_out_channels=(8, 16))
    return diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2)


def mixtral():
    config = hf.MixtralConfig(num_key_value_heads=2, num_local_experts=4, **TEXT)
    return hf.MixtralForCausalLM(config)


def t5():
    sizes = dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    )


def resnet():
    return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]))


ARCHITECTURES = {
    "Llama": (llama, on_text),
    "Mixtral": (mixtral, on_text),
    "GPT-2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)), on_text),
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), on_text),
    "T5": (t5, on_text),
    "ViT": (lambda: hf.ViTModel(hf.ViTConfig(image_size=32, **SIZES)), on(2, 3, 32, 32)),
    "ResNet": (resnet, on(4, 3, 32, 32)),
    "UNet": (unet, on(2, 3, 8, 8, timestep=5)),
    "VAE": (lambda: diffusers.AutoencoderKL(block_out_channels=(32,)), on(2, 3, 8, 8)),
    "TransformerEncoder": (encoder, on(2, 12, 32)),
    "LSTM": (lambda: nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 16, 2)), on(6, 3, 8)),
}


def sound_pairs(model, step, compiles):
    """Each way to run the same model otherwise, as `compare`'s arguments after the reference."""

    def under_autocast(model):
        with torch.autocast("cpu", torch.bfloat16):
            return step(model)

    def generate(model):
        return model.generate(IDS, max_new_tokens=3, do_sample=False, pad_token_id=0)

    yield "bfloat16", copy.deepcopy(model).bfloat16(), step
    yield "float16", copy.deepcopy(model).half(), step
    yield "autocast", model, step, under_autocast
    if getattr(model, "_supports_sdpa", False):
        other = copy.deepcopy(model)
        other.set_attn_implementation("eager")
        yield "eager attention", other, step
    if hasattr(model, "generate") and model.can_generate():
        yield "generate", copy.deepcopy(model), generate
    for reentrant in (False, True) if getattr(model, "supports_gradient_checkpointing", 0) else ():
        other = copy.deepcopy(model.train())
        other.gradient_checkpointing_enable({"use_reentrant": reentrant})
        yield f"checkpoints, reentrant={reentrant}", other, step
        model.eval()
    if compiles:
        torch.compiler.reset()
        yield "Inductor", torch.compile(copy.deepcopy(model)), step


def sound(options):
    pairs = alarms = 0
    for name in options.only or ARCHITECTURES:
        build, step = ARCHITECTURES[name]
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            model = build().eval()
            for way, *arguments in sound_pairs(model, step, not options.eager):
                report = tx.compare(model, *arguments)
                pairs, alarms = pairs + 1, alarms + bool(report.first)
                if report.first:
                    print(f"ALARM in {name}, {way}, seed {seed}: {report.first}", flush=True)
    print(f"{alarms} alarms in {pairs} sound pairs")


def instead(function):
    """A fault that replaces a module's forward with `function(module, forward, ...)`."""

    def plant(module):
        forward = module.forward
        module.forward = types.MethodType(lambda m, *a, **k: function(m, forward, *a, **k), module)

    return plant


def setting(**attributes):
    return lambda module: vars(module).update(attributes)


def weight(change):
    return lambda module: module.weight.data.copy_(change(module.weight.data.clone()))


def interleaved(module, forward, *args, **kwargs):
    return tuple(
        x[..., : x.shape[-1] // 2].repeat_interleave(2, -1) for x in forward(*args, **kwargs)
    )


def centred(module, forward, x):
    return forward(x - x.mean(-1, keepdim=True))


def swapped(module, forward, x):
    return module.down_proj(module.act_fn(module.up_proj(x)) * module.gate_proj(x))


def shifted(module, forward, ids):
    return forward(ids + 1)


def straight_through(module, forward, x):
    return x + (forward(x) - x).detach()


LAYER, GPT = "model.layers.1", "transformer.h.1"
FAULTS = [
    ("Llama", f"{LAYER}.input_layernorm", "a norm's eps", setting(variance_epsilon=1e-4)),
    ("Llama", f"{LAYER}.input_layernorm", "1 + weight", weight(lambda w: w + 1)),
    ("Llama", "model.norm", "a norm that centres", instead(centred)),
    ("Llama", "model.rotary_emb", "the rotary layout", instead(interleaved)),
    ("Llama", "model.rotary_emb", "the rotary base", lambda m: m.inv_freq.pow_(1.4)),
    ("Llama", f"{LAYER}.self_attn", "no attention scale", setting(scaling=1.0)),
    ("Llama", f"{LAYER}.self_attn", "no causal mask", setting(is_causal=False)),
    ("Llama", f"{LAYER}.self_attn.o_proj", "a transposed weight", weight(lambda w: w.T)),
    ("Llama", f"{LAYER}.self_attn.q_proj", "permuted heads", weight(lambda w: w.roll(8, 0))),
    ("Llama", f"{LAYER}.mlp", "gate and up swapped", instead(swapped)),
    ("Llama", f"{LAYER}.mlp.act_fn", "GELU for SiLU", instead(lambda m, f, x: F.gelu(x))),
    ("Llama", f"{LAYER}.mlp.act_fn", "a wrong backward", instead(straight_through)),
    ("Llama", f"{LAYER}.mlp.up_proj", "a detach", instead(lambda m, f, x: f(x.detach()))),
    ("Llama", "model.embed_tokens", "a scaled embedding", instead(lambda m, f, x: f(x) * 32**0.5)),
    ("Llama", "lm_head", "a frozen weight", lambda m: m.requires_grad_(False)),
    ("Mixtral", f"{LAYER}.mlp.gate", "a router's temperature", weight(lambda w: w * 2)),
    ("GPT-2", "transformer.wpe", "positions off by one", instead(shifted)),
    ("GPT-2", f"{GPT}.mlp.act", "exact GELU for tanh", instead(lambda m, f, x: F.gelu(x))),
    ("GPT-2", f"{GPT}.mlp.dropout", "dropout left on", setting(training=True)),
    ("ResNet", "embedder.embedder.convolution", "padding", setting(padding_mode="reflect")),
    ("ResNet", "embedder.embedder.normalization", "batch statistics", setting(training=True)),
    ("TransformerEncoder", "layers.1", "pre-norm for post-norm", setting(norm_first=True)),
    ("TransformerEncoder", "layers.0.linear1", "no bias", lambda m: m.bias.data.zero_()),
]


def faults(options):
    for dtype in (torch.float32, torch.bfloat16):
        named = innocent = 0
        for name, path, fault, plant in FAULTS:
            torch.manual_seed(0)
            build, step = ARCHITECTURES[name]
            model = build().eval()
            other = copy.deepcopy(model).to(dtype)
            plant(other.get_submodule(path))
            blamed = {row.module for row in tx.compare(model, other, step).differences}
            named, innocent = named + (path in blamed), innocent + len(blamed - {path})
            if blamed != {path}:
                print(f"  {dtype}, {fault}: blamed {blamed or 'none'}", flush=True)
        print(f"{dtype}: {named} of {len(FAULTS)} faults named, and {innocent} innocent modules")


def seconds(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def pretrained(options):
    classes = {
        "distilbert/distilgpt2": hf.AutoModelForCausalLM,
        "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    }
    for name, cls in classes.items():
        model = cls.from_pretrained(name).eval()
        other, words = copy.deepcopy(model).bfloat16(), (torch.nn.Module.__doc__ * 4).split()
        ids = hf.AutoTokenizer.from_pretrained(name)(" ".join(words), return_tensors="pt").input_ids
        for tokens in (24, 512):

            def step(model, ids=ids[:, :tokens]):
                return model(ids, labels=ids).loss

            times = []

            def timed_step(model, step=step, times=times):
                times.append(time.perf_counter())
                return step(model)

            plain = min(seconds(lambda m=model: step(m).backward())[0] for _ in range(2))
            taken, report = seconds(lambda m=model, o=other: tx.compare(m, o, timed_step))
            narrow = times[3] - times[1]  # the second and third passes are the other model's
            print(
                f"{name}, {tokens} tokens: {len(report.differences)} alarms, {taken:.1f} s, "
                f"{taken / plain:.1f} plain steps "
                f"in {len(times)} passes, of which bfloat16 takes {narrow / plain:.1f}",
                *report.differences[:3],
                flush=True,
            )


def depth(options):
    """Run this alone: the memory is the process's peak, which only grows."""
    # Glibc must hand freed tensors back, or the figure is that of its fragmented heap.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
    step, start = on(4096, 256), None
    for layers in (2, 20, 200):
        model = nn.Sequential(
            *[nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(layers // 2)]
        )
        taken, _ = seconds(lambda model=model: tx.compare(model, model, step))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        start = start or peak
        edges = (layers * 3 // 2 + 1) * 4 * 4  # two sides, a value and a gradient, of 4 MiB
        print(f"{layers} layers: {taken:.1f} s, {peak - start:.0f} MiB more; a record is {edges}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sound, faults, pretrained, depth)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES)
    parser.add_argument("--eager", action="store_true", help="leave out Inductor")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    for name in options.parts or parts:
        parts[name](options)
