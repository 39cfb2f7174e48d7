"""The benchmark's networks as PyTorch modules with example inputs: float32, batch 1, seeded."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import huggingface_hub
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

IMAGE_SHAPE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Network:
    """A module that takes `inputs` positionally, in order, and returns a tensor for each of `outputs`."""

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: tuple[str, ...]
    symbolic: Mapping[str, int] = field(default_factory=dict)  # For some inputs, an axis to leave symbolic.


class PlainTensors(nn.Module):
    """A transformers model behind a plain signature: positional tensors in, one tensor out."""

    def __init__(self, model: nn.Module, names: tuple[str, ...], output: str, **options: object) -> None:
        super().__init__()
        self.model = model
        self.names = names
        self.output = output
        self.options = options

    def forward(self, *tensors: Tensor) -> Tensor:
        result = self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)
        tensor: Tensor = getattr(result, self.output)
        return tensor


class DecoderStep(nn.Module):
    """One token of a T5 decoder. It takes each layer's cached keys and values, and extends its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, encoded: Tensor, *cached: Tensor) -> tuple[Tensor, ...]:
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for layer in range(len(cached) // 4):
            own.update(cached[4 * layer], cached[4 * layer + 1], layer)
            cross.update(cached[4 * layer + 2], cached[4 * layer + 3], layer)
        cache = transformers.EncoderDecoderCache(own, cross)
        result = self.model(decoder_input_ids=token, encoder_outputs=(encoded,), past_key_values=cache)
        return result.logits, *(tensor for layer in own.layers for tensor in (layer.keys, layer.values))


class SequenceClassifier(nn.Module):
    """A two-layer LSTM with a linear head on its last step."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(64, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        steps, _ = self.lstm(x)
        logits: Tensor = self.head(steps[:, -1])
        return logits


def from_transformers(model: nn.Module, inputs: dict[str, Tensor], output: str, **options: object) -> Network:
    return Network(PlainTensors(model, tuple(inputs), output, **options), inputs, (output,))


def calibrate_batch_norms(model: nn.Module, batch: Tensor) -> None:
    """Take every batch norm's statistics from one batch.

    With the initial statistics (mean 0, variance 1) an untrained network's activations vanish or
    explode with depth, and comparing its outputs would prove little.
    """
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(batch)
    model.eval()


def _image_classifier(model: nn.Module) -> Network:
    return from_transformers(model, {"pixel_values": torch.randn(IMAGE_SHAPE)}, "logits")


def _untrained_image_classifier(config: transformers.PreTrainedConfig) -> Network:
    model = transformers.AutoModelForImageClassification.from_config(config)  # type: ignore[no-untyped-call]
    calibrate_batch_norms(model, torch.randn(8, *IMAGE_SHAPE[1:]))
    return _image_classifier(model)


def _text_encoder(repository: str) -> Network:
    model = transformers.AutoModel.from_pretrained(repository)
    tokens, padding = 128, 11
    inputs = {
        "input_ids": torch.randint(model.config.vocab_size, (1, tokens)),
        # Some padding, so that an engine that ignores the mask gets a wrong answer.
        "attention_mask": (torch.arange(tokens) < tokens - padding).long().unsqueeze(0),
    }
    return from_transformers(model, inputs, "last_hidden_state")


def mlp() -> Network:
    layers = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10), nn.Softmax(-1)
    )
    return Network(layers, {"x": torch.randn(1, 64)}, ("probabilities",))


def lstm() -> Network:
    return Network(SequenceClassifier(), {"x": torch.randn(1, 100, 64)}, ("logits",))


def mobilenetv2() -> Network:
    return _untrained_image_classifier(transformers.AutoConfig.for_model("mobilenet_v2", num_labels=1000))


def resnet18() -> Network:
    config = transformers.AutoConfig.for_model(
        "resnet", layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    return _untrained_image_classifier(config)


def resnet50() -> Network:
    classifier = transformers.AutoModelForImageClassification
    return _image_classifier(classifier.from_pretrained("microsoft/resnet-50"))


def minilm() -> Network:
    return _text_encoder("sentence-transformers/all-MiniLM-L6-v2")


def distilbert() -> Network:
    return _text_encoder("distilbert/distilbert-base-uncased")


def vit() -> Network:
    classifier = transformers.AutoModelForImageClassification
    return _image_classifier(classifier.from_pretrained("google/vit-base-patch16-224"))


def whisper_enc() -> Network:
    encoder = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    return from_transformers(encoder, {"input_features": torch.randn(1, 80, 3000)}, "last_hidden_state")


def gpt2() -> Network:
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    inputs = {"input_ids": torch.randint(model.config.vocab_size, (1, 64))}
    return from_transformers(model, inputs, "logits", use_cache=False)


def _resnet_name(name: str) -> str:
    """A timm ResNet's parameter, as transformers' ResNet names it."""
    kinds = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    name = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{kinds[m[1]]}.", name)
    name = re.sub(r"model\.layer(\d)\.", lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers.", name)
    name = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{kinds[m[1]]}.", name)
    return re.sub(r"\.downsample\.(\d)\.", lambda m: f".shortcut.{kinds[m[1]]}.", name)


def detr() -> Network:
    """The published weights in transformers' own ResNet, since the checkpoint's needs timm."""
    repository = "facebook/detr-resnet-50"
    config = transformers.AutoConfig.from_pretrained(repository)
    config.backbone_config = transformers.AutoConfig.for_model("resnet", out_features=["stage4"])
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    weights = {_resnet_name(name): tensor for name, tensor in weights.items()}
    model, loading = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise SystemExit(f"error: {repository} has no weights for {sorted(loading['missing_keys'])[:4]}")
    return from_transformers(model, {"pixel_values": torch.randn(1, 3, 480, 640)}, "logits")


def wav2vec2() -> Network:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    network = from_transformers(model, {"input_values": torch.randn(1, 48000)}, "logits")
    return replace(network, symbolic={"input_values": 1})


def t5_step() -> Network:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    config, lengths = model.config, {"own": 20, "cross": 64}
    inputs = {"token": torch.randint(config.vocab_size, (1, 1))}
    inputs["encoded"] = torch.randn(1, lengths["cross"], config.d_model)
    for layer in range(config.num_decoder_layers):
        for kind, length in lengths.items():
            for part in ("keys", "values"):
                inputs[f"{kind}_{part}_{layer}"] = torch.randn(1, config.num_heads, length, config.d_kv) / 4
    growing = [name for name in inputs if name.startswith("own")]
    outputs = ("logits", *(f"next_{name}" for name in growing))
    return Network(DecoderStep(model), inputs, outputs, dict.fromkeys(growing, 2))


BUILDERS: dict[str, Callable[[], Network]] = {
    builder.__name__: builder
    for builders in (
        (mlp, lstm, mobilenetv2, resnet18, resnet50, minilm, distilbert, vit, whisper_enc, gpt2),
        (detr, wav2vec2, t5_step),
    )
    for builder in builders
}


def build(name: str) -> Network:
    """The named network in evaluation mode, with the same weights and inputs on every call."""
    torch.manual_seed(0)
    network = BUILDERS[name]()
    network.module.eval()
    return network
