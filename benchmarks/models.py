"""Times `transformers` blocks and models under `torch.compile`, with Inductor and with fgc.

Each backend of each row is compiled in a process of its own, all at once. Only one process uses the GPU at
a time. A row's two processes are compared for their results, and then timed in turns, host time included.
"""

import argparse
import contextlib
import fcntl
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from report import markdown, write_results

BACKENDS = ("inductor", "fgc")
MODELS = ("llama", "gpt2", "vit")
ROWS = ("llama-mlp", "gpt2-mlp", *(f"{model}-{use}" for model in MODELS for use in ("train", "infer")))
ROUNDS, ROUND_SECONDS = 9, 0.1
_SAMPLES, _LARGEST_DIFFERENCE = 4096, 0.2

Step = Callable[[], list[Any]]


def _config(model: str, options: argparse.Namespace) -> Any:
    """Those of Llama-3.2-1B, GPT-2 and ViT-B/16, with no dropout."""
    import transformers

    sizes: dict[str, Any] = {"num_hidden_layers": options.layers} if options.layers else {}
    if options.smoke:
        sizes |= {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 1}
        sizes |= {"intermediate_size": 128, "vocab_size": 256, "image_size": 32}
    if model == "llama":
        llama = {
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "vocab_size": 128256,
        }
        heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
        return transformers.LlamaConfig(**llama | heads | sizes, tie_word_embeddings=True, use_cache=False)
    if model == "gpt2":
        return transformers.GPT2Config(
            **sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
        )
    return transformers.ViTConfig(**sizes, num_labels=1000, problem_type="single_label_classification")


def module_and_batch(row: str, options: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    import torch
    import transformers
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
    from transformers.models.llama.modeling_llama import LlamaMLP

    model, use = row.split("-")
    config = _config(model, options)
    shape = (
        (2, 16) if options.smoke else (4, 2048) if (model, use != "mlp") == ("llama", True) else (16, 1024)
    )
    if use == "mlp":
        x = torch.randn(*shape, config.hidden_size, requires_grad=True)
        if model == "llama":
            return LlamaMLP(config), {"x": x}
        return GPT2MLP(4 * config.hidden_size, config), {"hidden_states": x}
    if model == "vit":
        images = torch.randn(2 if options.smoke else 128, 3, config.image_size, config.image_size)
        labels = torch.randint(config.num_labels, images.shape[:1])
        module, batch = transformers.ViTForImageClassification(config), {"pixel_values": images}
    else:
        labels = torch.randint(config.vocab_size, shape)
        kind = transformers.LlamaForCausalLM if model == "llama" else transformers.GPT2LMHeadModel
        module, batch = kind(config), {"input_ids": labels}
        module.loss_type = "ForCausalLM"  # without which GPT-2 logs a warning, and that breaks the graph
    return module.train(use == "train"), batch | ({"labels": labels} if use == "train" else {})


def step_of(row: str, call: Callable[..., Any], module: Any, batch: dict[str, Any]) -> Step:
    """A forward pass, and for all but inference a backward pass. It gives the tensors to compare."""
    import torch

    leaves = [*module.parameters(), *(each for each in batch.values() if each.requires_grad)]
    gradient = torch.randn_like(leaves[-1])

    def step() -> list[Any]:
        if row.endswith("infer"):
            with torch.no_grad():
                return [call(**batch).logits]
        result = call(**batch)
        result, given = (result, gradient) if row.endswith("mlp") else (result.loss, None)
        gradients = torch.autograd.grad(result, leaves, given)
        return [result, *[each for each in gradients if each.dim() > 1][-3:]]

    return step


class _Turns:
    """A lock on the GPU that processes share. A process may take it again while it has it."""

    def __init__(self, path: str) -> None:
        self._file, self._depth = open(path), 0  # noqa: SIM115

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                fcntl.flock(self._file, fcntl.LOCK_UN)


def _serve(row: str, backend: str, options: argparse.Namespace, turns: _Turns, pipe: Connection) -> None:
    """Compiles and sends what it found. Then it times as many steps as it is asked for, until that is 0."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch
    import transformers
    from fgc.frontends.torch import report
    from torch._inductor.runtime.benchmarking import benchmarker

    transformers.logging.set_verbosity_error()
    torch._functorch.config.force_non_lazy_backward_lowering = True
    benchmarker.benchmark_gpu = turns.taken()(benchmarker.benchmark_gpu)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with turns.taken(), torch.device("cpu" if options.smoke else "cuda"):
        module, batch = module_and_batch(row, options)
        finish = (lambda: None) if options.smoke else torch.cuda.synchronize
        finish()
    torch.set_default_dtype(torch.float32)

    own = {"tune": options.tune, "interpreter": options.smoke, "any_size": options.smoke}
    compiler = torch._dynamo.lookup_backend(backend)
    with contextlib.ExitStack() as first_run:

        def compile_then_wait(graph: Any, inputs: Any) -> Any:
            compiled = compiler(graph, inputs, **({"options": own} if backend == "fgc" else {}))
            first_run.enter_context(turns.taken())
            return compiled

        step = step_of(row, torch.compile(module, backend=compile_then_wait), module, batch)
        step()
        samples = [each.detach().flatten()[-_SAMPLES:].float().tolist() for each in step()]
        torch.cuda.empty_cache()
    pipe.send({"samples": samples, "report": str(report())})
    while count := pipe.recv():
        step()
        finish()
        start = time.perf_counter()
        for _ in range(count):
            step()
        finish()
        pipe.send((time.perf_counter() - start) / count)


def _worker(row: str, backend: str, options: argparse.Namespace, lock: str, pipe: Connection) -> None:
    try:
        _serve(row, backend, options, _Turns(lock), pipe)
    except Exception:
        traceback.print_exc()
    os._exit(0)


def _difference(ours: list[list[float]], theirs: list[list[float]]) -> float:
    """The largest relative difference among the tensors, which is NaN if one holds NaN."""
    import numpy as np

    pairs = zip(ours, theirs, strict=True)
    return float(np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs]))


def _measure(pipes: dict[str, Connection], found: dict[str, Any]) -> dict[str, Any]:
    def seconds(backend: str, count: int) -> float:
        pipes[backend].send(count)
        return pipes[backend].recv()

    difference = _difference(found["fgc"]["samples"], found["inductor"]["samples"])
    result = {"difference": difference, "report": found["fgc"]["report"].splitlines()}
    if not difference < _LARGEST_DIFFERENCE:
        return result | {"fault": f"the results differ by {difference:.3f}"}
    count = max(round(ROUND_SECONDS / max(seconds(backend, 1) for backend in BACKENDS)), 1)
    times: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for turn in range(ROUNDS):
        for backend in BACKENDS[:: -1 if turn % 2 else 1]:
            times[backend].append(seconds(backend, count) * 1e3)
    return result | {
        "milliseconds": {name: statistics.median(each) for name, each in times.items()},
        "rounds": times,
    }


def table(rows: dict[str, dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        if "fault" in row:
            return ["", "", row["fault"]]
        theirs, ours = (row["milliseconds"][backend] for backend in BACKENDS)
        return [f"{theirs:.3f}", f"{ours:.3f}", f"{theirs / ours:.3f}"]

    header = ["Row", "Inductor, ms", "fgc, ms", "Speed over Inductor"]
    return markdown(header, ([f"`{name}`", *cells(rows[name])] for name in ROWS if name in rows))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=f"any of {', '.join(ROWS)}")
    add("--layers", type=int, help="give the whole models this many layers, which compile sooner")
    add("--tune", action="store_true", help="tune fgc's kernels; other rows disturb that, so give one")
    add("--smoke", action="store_true", help="try the script with tiny sizes, on the CPU, in the interpreter")
    add("-o", "--output", type=Path, default=Path("build/models.json"), help="the results file")
    return parser.parse_args()


def main() -> None:
    options, start = _options(), time.perf_counter()
    context, rows = multiprocessing.get_context("spawn"), dict[str, Any]()
    pipes: dict[str, dict[str, Connection]] = {row: {} for row in options.rows}
    found: dict[str, dict[str, Any]] = {row: {} for row in pipes}
    with tempfile.NamedTemporaryFile() as lock, contextlib.ExitStack() as cleanup:
        turns, waiting = _Turns(lock.name), dict[Any, tuple[str, str]]()
        for row in pipes:
            for backend in BACKENDS:
                pipes[row][backend], theirs = context.Pipe()
                process = context.Process(target=_worker, args=(row, backend, options, lock.name, theirs))
                process.start()
                cleanup.callback(process.kill)
                theirs.close()
                waiting[pipes[row][backend]] = row, backend
        while waiting:
            row, backend = waiting.pop(wait(list(waiting))[0])
            with contextlib.suppress(EOFError):
                found[row][backend] = pipes[row][backend].recv()
            if any(each == row for each, _ in waiting.values()):
                continue
            rows[row] = {"fault": "a backend failed"}
            with turns.taken(), contextlib.suppress(EOFError, BrokenPipeError):
                if len(found[row]) == len(BACKENDS):
                    rows[row] = _measure(pipes[row], found[row])
                for each in found[row]:
                    pipes[row][each].send(0)
                    wait([pipes[row][each]])  # it has exited, and its memory is free
            write_results(options.output, {"layers": options.layers, "tuned": options.tune, "rows": rows})
            line = table({row: rows[row]}).splitlines()[-1]
            print(f"{line} after {time.perf_counter() - start:.0f} s", file=sys.stderr)
    print(table(rows))
    sys.exit(any("fault" in each for each in rows.values()))


if __name__ == "__main__":
    main()
