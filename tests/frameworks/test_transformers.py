"""Checkpoints of Hugging Face's transformers, whose names are seldom those of the live model."""

import pytest
import torch
import transformers

import weightport as wp

SIZES = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def test_names_that_the_library_has_changed_since(tmp_path):
    config = transformers.ViTConfig(**SIZES, image_size=4, patch_size=2)
    (saved := transformers.ViTForImageClassification(config)).save_pretrained(tmp_path)
    assert not wp.diff(tmp_path, saved).ok
    with torch.device("meta"):
        abstract = transformers.ViTForImageClassification(config)
    assert wp.diff(wp.load(tmp_path, into=abstract)[0], saved).ok


def test_a_base_model_takes_a_task_models_legacy_checkpoint_but_stays_strict():
    config = transformers.BertConfig(**SIZES, vocab_size=6)
    saved, model = transformers.BertForSequenceClassification(config), transformers.BertModel(config)
    torch.nn.init.normal_(saved.bert.embeddings.LayerNorm.weight)
    legacy = {name.replace("Norm.weight", "Norm.gamma"): value for name, value in saved.state_dict().items()}
    with pytest.raises(wp.LoadError, match=r"give allow_unused=\['classifier\.\*'\]"):
        wp.load(legacy, into=model)
    _, report = wp.load(legacy, into=model, allow_unused=["classifier.*"])
    assert wp.diff(model, saved.bert).ok and report.unused == ["classifier.weight", "classifier.bias"]


def test_a_version_of_the_library_with_other_internals_still_loads_by_name(monkeypatch):
    config = transformers.BertConfig(**SIZES, vocab_size=6)
    saved, model = transformers.BertModel(config), transformers.BertModel(config)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    wp.load({**saved.state_dict(), "head": torch.ones(1)}, into=model, allow_unused="head")
    assert wp.diff(model, saved).ok
