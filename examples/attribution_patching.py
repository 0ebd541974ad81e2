"""Find which of distilgpt2's layers and positions carry a fact, by attribution patching.

Two prompts differ in one word, and so in their answer. Copying one activation from the first run
into the second moves the answer back by some amount. Measuring that takes a forward pass for each
layer and position. Attribution patching estimates them all from one backward pass, as the
difference between the activations times the gradient there.

Needs `pip install transformers matplotlib`, and downloads distilbert/distilgpt2 (350 MB).

    python examples/attribution_patching.py [--plot attribution.png]
"""

import argparse

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchextractx as tx

MODEL = "distilbert/distilgpt2"
PROMPT = "The capital of {} is the city of"
CLEAN, CORRUPT = ("France", " Paris"), ("Italy", " Rome")
LAYERS = ["transformer.drop", *(f"transformer.h.{index}" for index in range(6))]


def patch(module: nn.Module, args: object, output: Tensor) -> Tensor:
    position, activation = tx.get_context(module)["patch"]
    patched = output.clone()
    patched[0, position] = activation
    return patched


def save_heat_map(effects: Tensor, words: list[str], path: str) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes, limit = figure.subplots(), effects.abs().max().item()
    image = axes.imshow(
        effects.numpy(), cmap="RdBu", vmin=-limit, vmax=limit, origin="lower", aspect="auto"
    )
    axes.set_xticks(range(len(words)), words)
    axes.set_yticks(range(len(LAYERS)), ["embedding", *(f"block {i}" for i in range(6))])
    axes.set_title(f"Where distilgpt2 carries{CLEAN[1]} rather than{CORRUPT[1]}")
    figure.colorbar(image, label="estimated gain in logit difference")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="attribution.png")
    plot = parser.parse_args().plot

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model: nn.Module = AutoModelForCausalLM.from_pretrained(MODEL)
    model.eval().requires_grad_(False)
    clean, corrupt = (
        torch.tensor([tokenizer.encode(PROMPT.format(country))]) for country, _ in (CLEAN, CORRUPT)
    )
    right, wrong = (tokenizer.encode(city)[0] for _, city in (CLEAN, CORRUPT))

    def preference(tokens: Tensor) -> Tensor:
        logits: Tensor = model(tokens).logits[0, -1]
        return logits[right] - logits[wrong]

    wanted = torch.cat(list(tx.extract(model, LAYERS)(clean).values()))
    with tx.tap(model, LAYERS, outputs="h", op="cat", gradients="h"), tx.ExtraContext(model) as ctx:
        before = preference(corrupt)
        before.backward()
        found, gradient = ctx.get_outputs()["h"].detach(), torch.cat(ctx.get_gradients()["h"])
    effects = ((wanted - found) * gradient).sum(-1)  # layers by positions

    # The estimate is linear, so check the largest in each layer by really patching it.
    words = [str(tokenizer.decode(token)).strip() for token in clean[0]]
    print(f"logit difference: clean {preference(clean):.2f}, corrupt {before.item():.2f}")
    for layer, position in enumerate(effects.argmax(1).tolist()):
        with tx.tap(model, LAYERS[layer], patch), tx.ExtraContext(model) as ctx:
            ctx["patch"] = position, wanted[layer, position]
            measured = (preference(corrupt) - before).item()
        print(
            f"{LAYERS[layer]:17} {words[position]:7} "
            f"estimated {effects[layer, position]:5.2f}  measured {measured:5.2f}"
        )
    save_heat_map(effects, words, plot)
    print(f"Saved {plot}")


if __name__ == "__main__":
    main()
