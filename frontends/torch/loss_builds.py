"""The kernels that a graph's losses will call, so that they are built together and no call waits for one."""

from collections.abc import Iterator

from torch.fx import Graph, Node

from . import loss_chunks, loss_columns, ops, private
from .graphs import examples, val
from .loss_algebra import Tokens
from .loss_ops import planned, token_losses
from .loss_options import Route, decoded
from .loss_programs import programs_for


def _chunk_sizes(tokens: private.Size, step: int) -> list[int | range]:
    if isinstance(tokens := private.settled(tokens), int):
        return [each for each in {min(tokens, step), tokens % step} if each]
    return [range(1, min(private.bounds(tokens)[-1], step) + 1)]


def _wanted(call: Node) -> Iterator[ops.Wanted]:
    x, weight, _, bias, weights, _, encoded = map(val, call.args)
    learns = [each is not None and each.requires_grad for each in (x, weight, bias)]
    options = planned(decoded(encoded), x, weight, learns[1] and weights is not None)
    route = options.route(x.dtype, any(learns), weights is not None)
    programs, (classes, width) = programs_for(options, x.dtype, bias is not None), examples(weight.shape)
    step = loss_chunks.chunk_size(classes)
    if options.is_one_chunk:
        step = loss_chunks.most_in_one_chunk(classes, width)
    sums = programs.weight_gradients[: 1 + (private.most(x.shape[0]) > step)]
    first = {Route.NEVER: [programs.statistics], Route.AGAIN: [programs.statistics, programs.logit_gradient]}
    gemms = [
        *first.get(route, [programs.exponentials, programs.repair]),
        *[programs.input_gradient] * learns[0],
    ]
    if learns[1]:
        gemms += [programs.final_weight_gradient(weight.dtype)] if route is Route.WEIGHT_LATER else sums
    uses = [(each, width) for each in gemms] + [(each, loss_chunks.ALIGNMENT) for each in sums if learns[2]]
    for program, k in uses:
        for m in _chunk_sizes(x.shape[0], step):
            yield programs.encoded(program), {"M": m, "N": classes, "K": k}, x.device
    methods: list[loss_columns.Method] = [Tokens.places]
    if any(learns):
        yield programs.encoded(programs.target_logit), {"N": classes, "K": width}, x.device
        yield programs.encoded(programs.target_entries), {}, x.device
        methods += [Tokens.first_offset]
    if route not in first:
        apart = [Tokens.results, Tokens.factors]
        methods += [Tokens.second_offset, *(apart if weights is None else [Tokens.results_and_factors])]
    for method in methods:
        yield (
            loss_columns.encoded(method, loss_chunks.tokens_of(options, classes), options.interpreter),
            {},
            x.device,
        )


def build_losses(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=token_losses)
    ops.build_all(each for call in calls for each in _wanted(call))
