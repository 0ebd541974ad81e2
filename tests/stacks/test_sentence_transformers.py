import pytest

import torchextractx as tx
from tests.models import close
from tests.stacks.mixtral import (
    ROUTERS,
    SGD,
    WEIGHT,
    hook_routers,
    mixtral,
    text,
    tokenizer,
    trained,
    with_mixin,
    z_loss,
)

st = pytest.importorskip("sentence_transformers", minversion="6")
datasets = pytest.importorskip("datasets")

from sentence_transformers.sentence_transformer import losses, modules  # noqa: E402

Mixed = with_mixin(st.SentenceTransformerTrainer)


def encoder(tapped=True):
    mixtral().model.save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    parts = [modules.Transformer("encoder"), modules.Pooling(16)]
    model = st.SentenceTransformer(modules=parts, device="cpu")
    if tapped:
        tx.tap(model, ROUTERS, losses={"z": z_loss})
    return model


def train(model, cls, loss, **keywords):
    rows = [{"anchor": text(row), "positive": text(row + 11)} for row in range(8)]
    arguments = st.SentenceTransformerTrainingArguments(**SGD)
    data = datasets.Dataset.from_list(rows)
    cls(model=model, args=arguments, loss=loss, train_dataset=data, **keywords).train()
    return trained(model)


def by_hand(weight):
    class Adding(losses.MultipleNegativesRankingLoss):
        def forward(self, *args):
            terms.clear()
            return super().forward(*args) + weight * sum(terms)

    model = encoder(tapped=False)
    terms = hook_routers(model)
    return train(model, st.SentenceTransformerTrainer, Adding(model))


def cached(model):
    return losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)


def test_a_ranking_loss():
    model = encoder()
    loss = losses.MultipleNegativesRankingLoss(model)
    close(train(model, Mixed, loss, loss_weights={"z": WEIGHT}), by_hand(WEIGHT))


def test_a_cached_loss_is_refused_by_name():
    model = encoder()
    with pytest.raises(RuntimeError, match=r"'z' were recorded during backward.*inject_losses"):
        train(model, Mixed, cached(model))


def test_a_cached_loss_may_log_what_has_weight_zero():
    model = encoder()
    close(train(model, Mixed, cached(model), loss_weights={"z": 0}), by_hand(0))


@pytest.mark.parametrize("cls", [Mixed, st.SentenceTransformerTrainer], ids=["mixin", "plain"])
def test_a_cached_loss_with_inject_losses(cls):
    model = encoder()
    tx.inject_losses(model[0].auto_model, {"z": WEIGHT}, scale=1 / 2)
    close(train(model, cls, cached(model)), by_hand(WEIGHT))
