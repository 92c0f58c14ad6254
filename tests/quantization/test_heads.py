import pytest
import torch
from torch import nn

from qtensor import Int8DynamicConfig, quantize_
from tests.tiny_models import llama

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def skipped(model, **options):
    return set(quantize_(model, Int8DynamicConfig(**options)).skipped)


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("LlamaForSequenceClassification", {"score"}),
        ("LlamaForQuestionAnswering", {"qa_outputs"}),
        ("BertForTokenClassification", {"classifier"}),
        ("BertForMultipleChoice", {"classifier"}),
        ("BertForMaskedLM", {"cls.predictions.transform.dense", "cls.predictions.decoder"}),
        ("BertModel", set()),
        ("RobertaForSequenceClassification", {"classifier.dense", "classifier.out_proj"}),
        ("T5ForQuestionAnswering", {"qa_outputs"}),
        ("T5ForConditionalGeneration", {"lm_head"}),
        ("ViTForImageClassification", {"classifier"}),
        ("CLIPForImageClassification", {"classifier"}),
        ("CLIPModel", set()),
        ("Wav2Vec2ForSequenceClassification", {"projector", "classifier"}),
        ("WhisperForAudioClassification", {"projector", "classifier"}),
    ],
)
def test_a_task_head_stays_float_unless_it_is_asked_for(name, heads):
    kind = getattr(transformers, name)
    sizes = {"text_config": SIZES, "vision_config": SIZES} if name.startswith("CLIP") else SIZES
    with torch.device("meta"):
        model = kind(kind.config_class(**{} if name.startswith("Whisper") else sizes))
    assert skipped(model) == heads
    assert {layer.name for layer in quantize_(model, Int8DynamicConfig(quantize_head=True)).layers} == heads


@pytest.mark.parametrize("labels", [7, 32])  # the second is the model's width too
def test_a_head_inside_the_backbone_is_found_by_its_labels(labels):
    sizes = {"d_latents": 32, "d_model": 32, "num_self_attends_per_block": 1, "num_labels": labels}
    with torch.device("meta"):
        model = transformers.PerceiverForSequenceClassification(transformers.PerceiverConfig(**sizes))
    assert skipped(model) == ({"perceiver.decoder.decoder.final_layer"} if labels == 7 else set())


def test_a_value_head_beside_a_language_model_stays_float_but_a_stack_of_blocks_does_not():
    model = nn.Module()
    model.pretrained_model, model.v_head = llama(), nn.Sequential(nn.Dropout(), nn.Linear(96, 1))
    model.blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))])
    assert skipped(model) == {"pretrained_model.lm_head", "v_head.1"}
