"""Trains one small Llama twice on the bytes of a text, in bf16 and in fp8 blocks, and charts both losses.

The runs share their first weights and batches. Both have f32 parameters under autocast, and a bf16 head.
The bf16 run is eager. In the other, the layers share one compiled graph, with every fusion that fgc can make.
It exits with 1 unless the mean losses of the last tenth of the steps are within 2%.
"""

import argparse
import copy
import json
import math
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from fgc.frontends.torch import convert_to_fp8, report

_LARGEST_GAP = 0.02
_COLOURS = {"bf16": "#555", "fp8": "#d9480f"}
_LEFT, _TOP, _WIDTH, _HEIGHT = 50, 30, 620, 300


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--text",
        type=Path,
        help="the text to learn; by default, the language reference that comes with Python",
    )
    add("--steps", type=int, default=300)
    add("--width", type=int, default=512, help="a multiple of 128")
    add("--layers", type=int, default=4)
    add("--sequences", type=int, default=16, help="in a batch")
    add("--length", type=int, default=256, help="of a sequence")
    add("--seed", type=int, default=0)
    add("--device", default="cuda")
    add("--eager", action="store_true", help="do not compile the fp8 layers, which then fuse nothing")
    add("-o", "--output", type=Path, default=Path("build/fp8_training.json"), help="the chart goes beside it")
    options = parser.parse_args()
    if min(options.steps, options.width, options.layers, options.sequences, options.length - 1) < 1:
        parser.error("the counts must be positive, and --length at least 2")
    if options.width % 128:
        parser.error("--width must be a multiple of 128")
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device cpu --eager --width 128")
    if options.text and not (options.text.is_file() and options.text.stat().st_size > options.length):
        parser.error("--text needs a file that is longer than a sequence")
    return options


def _batches(options: argparse.Namespace) -> torch.Tensor:
    text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
    starts = torch.randint(len(tokens) - options.length, (options.steps, options.sequences, 1))
    return tokens[starts + torch.arange(options.length)].to(options.device)


def _model(options: argparse.Namespace) -> Any:
    sizes: dict[str, Any] = {"hidden_size": options.width, "intermediate_size": 3 * options.width}
    sizes |= {"num_hidden_layers": options.layers, "num_attention_heads": options.width // 64}
    config = transformers.LlamaConfig(**sizes, vocab_size=256, use_cache=False)
    return transformers.LlamaForCausalLM(config).to(options.device)


def _losses(model: Any, batches: torch.Tensor) -> list[float]:
    """AdamW, with a linear warm-up and a cosine decay."""
    steps, losses = len(batches), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step, ids in enumerate(batches):
        share = min(10 * (step + 1) / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps))
        optimizer.param_groups[0]["lr"] = 1e-3 * share
        with torch.autocast(batches.device.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def chart(curves: dict[str, list[float]]) -> str:
    steps = max(map(len, curves.values()))
    top = math.ceil(max(loss for each in curves.values() for loss in each if math.isfinite(loss)))

    def height(loss: float) -> float:
        return _TOP + _HEIGHT * (1 - min(top, loss) / top)

    parts = [f'<text x="{_LEFT}" y="18">Training loss at each step</text>']
    for step in (steps * i // 6 for i in range(7)):
        place = f'x="{_LEFT + _WIDTH * step / steps:.1f}" y="{_TOP + _HEIGHT + 20}"'
        parts.append(f'<text {place} text-anchor="middle">{step}</text>')
    for loss in range(top + 1):
        parts.append(f'<path d="M{_LEFT} {height(loss):.1f}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 20}" y="{height(loss) + 4:.1f}">{loss}</text>')
    for number, (name, losses) in enumerate(curves.items()):
        points = " ".join(f"{_LEFT + _WIDTH * i / steps:.1f},{height(y):.1f}" for i, y in enumerate(losses))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{_COLOURS[name]}"/>')
        parts.append(f'<text x="{_WIDTH - 50 * number}" y="18" fill="{_COLOURS[name]}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 690 360" font-family="sans-serif">'
    return "\n".join([head, '<rect width="690" height="360" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> None:
    options = _options()
    torch.manual_seed(options.seed)
    batches, plain = _batches(options), _model(options)
    narrow = copy.deepcopy(plain)
    print(convert_to_fp8(narrow, lambda layer, name: name != "lm_head"))
    for layer in () if options.eager else narrow.model.layers:
        layer.compile(backend="fgc", options={"any_size": True, "interpreter": options.device == "cpu"})
    curves = {"bf16": _losses(plain, batches), "fp8": _losses(narrow, batches)}
    ends = {name: statistics.fmean(each[-max(options.steps // 10, 1) :]) for name, each in curves.items()}
    gap = ends["fp8"] / ends["bf16"] - 1
    results = {"options": vars(options), "report": str(report()).splitlines(), "gap": gap, "losses": curves}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(results, default=str))
    options.output.with_suffix(".svg").write_text(chart(curves))
    print(f"bf16 ends at {ends['bf16']:.4f} and fp8 at {ends['fp8']:.4f}: {gap:+.2%}")
    sys.exit(not abs(gap) <= _LARGEST_GAP)


if __name__ == "__main__":
    main()
