"""`register_experts` against the eager experts of `transformers` in float32, on any device."""

import copy

import torch
import transformers
from torch_checks import error, normal
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

KINDS = ("stacked", "interleaved", "no gate")
MODELS = ("Qwen3Moe", "Mixtral", "GptOss")


def experts(kind, device="cpu", dtype=torch.bfloat16, hidden=24, inner=16, count=5, activation="silu"):
    """The interleaved kind has transposed weights and biases, and clamps that many values reach."""
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "experts_implementation": "fgc"}
    if kind == "stacked":
        module = Qwen3MoeExperts(
            transformers.Qwen3MoeConfig(**sizes, num_experts=count, hidden_act=activation)
        )
    elif kind == "interleaved":
        config = transformers.GptOssConfig(**sizes, num_local_experts=count, intermediate_size=inner)
        module = GptOssExperts(config)
        module.limit = 1.5
    else:
        module = NemotronHExperts(transformers.NemotronHConfig(**sizes, n_routed_experts=count))
    for each in module.parameters():
        torch.nn.init.normal_(each, std=hidden**-0.5 if each.dim() == 3 else 0.5)
    return module.to(device, dtype)


def routed(module, tokens=19, top_k=2):
    """Hidden states, and their choices and weights. No token chooses expert 1."""
    like = {"device": module.down_proj.device, "dtype": module.down_proj.dtype}
    logits = normal(tokens, module.num_experts, **like).float()
    logits[:, 1] = -100
    scores, index = logits.softmax(1).topk(top_k)
    x = normal(tokens, module.config.hidden_size, **like)
    return x.requires_grad_(), index, scores.to(x.dtype).requires_grad_()


def eager_copy(module):
    twin = copy.deepcopy(module)
    twin.config._experts_implementation = "eager"
    return twin


def results(module, x, index, s, call=None):
    """The result, and the gradient of all that needs one."""
    result = (module if call is None else call)(x, index, s)
    leaves = [each for each in (x, s, *module.parameters()) if each.requires_grad]
    given = torch.arange(result.numel(), device=x.device).view(result.shape).cos().bfloat16()
    return [result, *(torch.autograd.grad(result, leaves, given.to(result.dtype)) if leaves else [])]


def assert_as_close(got, narrow, exact):
    """As close to float32 as eager is in the same type, give or take the chance of a few elements."""
    for place, (ours, theirs, right) in enumerate(zip(got, narrow, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, right) <= 1.25 * error(theirs, right) + 2**-11, place


def check_experts(module, x, index, s, call=None):
    """Choices of no expert reach the eager code as the first expert with a weight of zero."""
    got, is_chosen = results(module, x, index, s, call), (index >= 0) & (index < module.num_experts)

    def eager(twin, *inputs):
        return results(twin, *inputs, lambda x, index, s: twin(x, index.long() * is_chosen, s * is_chosen))

    wide = [each.detach().float().requires_grad_(each.requires_grad) for each in (x, s)]
    with torch.autocast(x.device.type, enabled=False):
        exact = eager(eager_copy(module).float(), wide[0], index, wide[1])
    assert_as_close(got, eager(eager_copy(module), x, index, s), exact)
    return got


def moe_model(name, device="cpu", width=32, tokens=24):
    """An unmodified model in bfloat16. Each token takes all the experts, so no rounding changes a choice."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "moe_intermediate_size": width}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 64}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 1}
    config = getattr(transformers, f"{name}Config")(**sizes, use_cache=False, initializer_range=width**-0.5)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation="fgc", dtype=torch.bfloat16
    )
    return model.to(device), torch.randint(64, (2, tokens // 2), device=device)


def check_moe_model(model, ids, call=None):
    def run(model, call):
        output = call(input_ids=ids, labels=ids)
        gradients = torch.autograd.grad(output.loss, list(model.parameters()))
        return output.logits, torch.cat([each.flatten() for each in gradients])

    narrow, exact = eager_copy(model), eager_copy(model).float()
    assert_as_close(run(model, model if call is None else call), run(narrow, narrow), run(exact, exact))
