"""Trains a model for some steps, and prints each step's loss. Start it with torchrun."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional


def convolution(wide_in: int, wide: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(wide_in, wide, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(wide)
    )


class Residual(nn.Module):
    def __init__(self, wide_in: int, wide: int) -> None:
        super().__init__()
        stride = wide // wide_in
        self.long = nn.Sequential(
            convolution(wide_in, wide, 3, stride), nn.ReLU(), convolution(wide, wide, 3)
        )
        self.short = convolution(wide_in, wide, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.long(x) + self.short(x)).relu()


class ResNet18(nn.Module):
    """From random weights, it learns to tell ten made-up pictures apart through noise."""

    def __init__(self) -> None:
        super().__init__()
        widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
        self.stem = nn.Sequential(convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*map(Residual, widths, widths[1:]))
        self.head = nn.Linear(512, 1000)
        self.pictures = torch.randn(10, 3, 32, 32)

    def batch(self, random: torch.Generator) -> list[Tensor]:
        labels = torch.randint(10, [8], generator=random)
        return [self.pictures[labels] + torch.randn(8, 3, 32, 32, generator=random), labels]

    def forward(self, pictures: Tensor, labels: Tensor) -> Tensor:
        features = self.blocks(self.stem(pictures)).mean([2, 3])
        return functional.cross_entropy(self.head(features), labels)


class DistilGpt2(nn.Module):
    """From its published weights, it learns Tutti's licence. It needs `transformers`."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        super().__init__()
        name, text = "distilbert/distilgpt2", (Path(__file__).parents[2] / "LICENSE").read_text()
        self.model = AutoModelForCausalLM.from_pretrained(name)
        self.tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text).input_ids)

    @property
    def blocks(self) -> nn.Module:
        return self.model.transformer.h

    def batch(self, random: torch.Generator) -> list[Tensor]:
        windows = self.tokens.unfold(0, 32, 1)
        return [windows[torch.randint(len(windows), [2], generator=random)]]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, labels=tokens).loss


MODELS: dict[str, type[nn.Module]] = {"resnet18": ResNet18, "distilgpt2": DistilGpt2}


def train(model_name: str, parallel: str, device: torch.device) -> Iterator[float]:
    """Takes one step for each loss that is asked for: the mean over the default group."""
    torch.manual_seed(0)
    model = wrapped = MODELS[model_name]().to(device)
    if parallel == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, device.type)
        for part in [*model.blocks, model]:
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    random = torch.Generator().manual_seed(dist.get_rank())
    while True:
        optimizer.zero_grad()
        loss = wrapped(*(tensor.to(device) for tensor in model.batch(random)))
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        yield total.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="tutti")
    parser.add_argument("--model", choices=MODELS, default="resnet18")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if options.device == "cuda":
        torch.backends.cudnn.deterministic = True  # Or else no two runs give the same losses.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    dist.init_process_group(options.backend)
    losses = train(options.model, options.parallel, torch.device(options.device))
    for step, loss in zip(range(options.steps), losses, strict=False):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
