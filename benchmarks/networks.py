"""The benchmark's networks as PyTorch modules with example inputs: float32, batch 1, seeded."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn

IMAGE_SHAPE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Network:
    """A module that takes `inputs` positionally, in order, and returns the one tensor named `output`."""

    module: nn.Module
    inputs: dict[str, Tensor]
    output: str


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
    return Network(PlainTensors(model, tuple(inputs), output, **options), inputs, output)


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
    return Network(layers, {"x": torch.randn(1, 64)}, "probabilities")


def lstm() -> Network:
    return Network(SequenceClassifier(), {"x": torch.randn(1, 100, 64)}, "logits")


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


BUILDERS: dict[str, Callable[[], Network]] = {
    builder.__name__: builder
    for builder in (mlp, lstm, mobilenetv2, resnet18, resnet50, minilm, distilbert, vit, whisper_enc, gpt2)
}


def build(name: str) -> Network:
    """The named network in evaluation mode, with the same weights and inputs on every call."""
    torch.manual_seed(0)
    network = BUILDERS[name]()
    network.module.eval()
    return network
