"""The trainer of sentence-transformers on a tiny BERT, with in-batch negatives."""

from functools import partial

import cases
import words
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
    SparseEncoder,
    SparseEncoderTrainer,
    SparseEncoderTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MatryoshkaLoss,
    MultipleNegativesRankingLoss,
)
from sentence_transformers.sparse_encoder.losses import (
    SparseMultipleNegativesRankingLoss,
    SpladeLoss,
)
from transformers import BertConfig, BertForMaskedLM, BertModel

PAIRS = 6


def train(make_loss, steps, backend, is_sparse=False):
    config = BertConfig(
        vocab_size=words.VOCABULARY,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    (BertForMaskedLM if is_sparse else BertModel)(config).save_pretrained("bert")
    words.tokenizer().save_pretrained("bert")
    model = (SparseEncoder if is_sparse else SentenceTransformer)("bert", device=cases.DEVICE)
    # Exactly one epoch, so that every text is trained on once.
    questions = [words.sentence(3, 20) for _ in range(steps * PAIRS)]
    answers = [words.sentence(15, 90) for _ in questions]
    trainer_class, arguments_class = (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    if is_sparse:
        trainer_class, arguments_class = SparseEncoderTrainer, SparseEncoderTrainingArguments
    trainer = trainer_class(
        model=model,
        args=arguments_class(
            **cases.trainer_arguments(steps, backend), per_device_train_batch_size=PAIRS
        ),
        train_dataset=Dataset.from_dict({"question": questions, "answer": answers}),
        loss=make_loss(model),
    )
    trainer.train()
    lengths = [len(text.split()) for text in questions + answers]
    return {
        "losses": cases.logged_losses(trainer),
        "lengths": lengths,
        "vocabulary": words.VOCABULARY,
    }


def matryoshka_loss(model):
    return MatryoshkaLoss(model, MultipleNegativesRankingLoss(model), [32, 16, 8])


def splade_loss(model):
    ranking = SparseMultipleNegativesRankingLoss(model)
    return SpladeLoss(model, ranking, document_regularizer_weight=1e-3)


if __name__ == "__main__":
    cached_loss = partial(CachedMultipleNegativesRankingLoss, mini_batch_size=2)
    cases.main(
        {
            "ranking": partial(train, MultipleNegativesRankingLoss, 6),
            "ranking_long": partial(train, MultipleNegativesRankingLoss, 80),
            "cached": partial(train, cached_loss, 6),
            "matryoshka": partial(train, matryoshka_loss, 6),
            "sparse": partial(train, splade_loss, 6, is_sparse=True),
        }
    )
