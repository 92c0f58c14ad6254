"""Both calls on a subclass that builds its own groups, trains parameters of its loss, and saves the model itself."""

import pytest
import torch

import qtensor
from tests.integrations.trainer.helpers import assert_equal, transformers

library = pytest.importorskip("sentence_transformers", minversion="6")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.usefixtures("disk")


def make_trainer(folder, seed):
    from sentence_transformers.sentence_transformer import losses, modules

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("abcd")}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    torch.manual_seed(seed)
    layers = [modules.StaticEmbedding(tokenizer, embedding_dim=8), modules.Dense(8, 8)]
    model = library.SentenceTransformer(modules=layers, device="cpu")
    settings = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    arguments = library.SentenceTransformerTrainingArguments(
        str(folder), use_cpu=True, report_to=[], learning_rate_mapping={r"classifier\.weight": 0.5}, **settings
    )
    data = datasets.Dataset.from_dict({"one": ["a b", "c"] * 4, "two": ["d", "b c"] * 4, "label": [0, 1] * 4})
    trainer = library.SentenceTransformerTrainer(model, arguments, data, loss=losses.SoftmaxLoss(model, 8, 2))
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def test_the_loss_trains_at_its_own_rate_and_resumes_exactly(tmp_path):
    stock = make_trainer(tmp_path / "stock", 0)
    stock.args.save_strategy = "no"
    stock.train()
    first, second = make_trainer(tmp_path / "run", 0), make_trainer(tmp_path / "run", 1)
    for trainer, checkpoint in ((first, None), (second, tmp_path / "run/checkpoint-2")):
        qtensor.set_trainer_optimizer(trainer)
        qtensor.set_trainer_checkpointer(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
    torch.testing.assert_close(first.loss.state_dict(), stock.loss.state_dict(), rtol=0, atol=1e-5)
    assert_equal(second.loss.state_dict(), first.loss.state_dict())
    assert_equal(library.SentenceTransformer(str(tmp_path / "run/checkpoint-3")).state_dict(), first.model.state_dict())
