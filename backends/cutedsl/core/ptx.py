"""The PTX instructions that the kernels use. Shared-memory addresses are i32, global ones i64."""

from collections.abc import Sequence

from .dsl import Value, as_value, asm, compute, constant, target

Address = Value | int

WARP_THREADS = 32
WARPGROUP_WARPS = 4
VECTOR_BYTES = 16
"""The widest access that one thread makes, and the unit of a swizzle."""
MMA_K_BYTES = 32
"""How much of K one `mma.sync` or `wgmma` instruction takes."""
WGMMA_ROWS = 64


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def special(name: str) -> Value:
    return compute(f"mov.u32 $0, %{name};", "i32")


def opaque(value: Value) -> Value:
    """The same value, with nothing derived from it hoisted out of a loop, where it would hold registers."""
    return asm(f"mov.b{64 if value.element == 'i64' else 32} $0, $1;", [value], [value.element])[0]


def elect() -> Value:
    """True in one lane of the warp, always the same."""
    return asm("elect.sync _|$0, 0xffffffff;", [], ["i1"])[0]


def halves(value: Value) -> list[Value]:
    return [value.to("i32"), (value >> 32).to("i32")]


def join(low: Value, high: Value) -> Value:
    return low.to("i64") | high.to("i64") << 32


def shuffle(value: Value, mode: str, lane: Value | int) -> Value:
    """Another lane's value: that at an XOR distance ("bfly") or with a given number ("idx")."""
    if value.element == "i64":
        return join(*(shuffle(half, mode, lane) for half in halves(value)))
    return asm(f"shfl.sync.{mode}.b32 $0, $1, $2, 31, 0xffffffff;", [value, lane], [value.element])[0]


def held_in_registers(value: Value) -> Value:
    """The same value, which ptxas can neither compute again nor take for uniform. The whole warp calls it."""
    return shuffle(value, "bfly", 0)


def count_lanes(condition: Value) -> Value:
    """In how many of the warp's lanes a condition holds."""
    return asm("vote.sync.ballot.b32 $0, $1, 0xffffffff; popc.b32 $0, $0;", [condition], ["i32"])[0]


def warp_index(thread: Value) -> Value:
    """The shuffle tells the compiler that all lanes agree on it."""
    return shuffle(thread // WARP_THREADS, "idx", 0)


def matching_lanes(value: Value) -> Value:
    """A mask of the warp's lanes that have the same i32 as this one."""
    return asm("match.any.sync.b32 $0, $1, 0xffffffff;", [value], ["i32"])[0]


def trailing_zeros(word: Value) -> Value:
    return compute("brev.b32 $0, $1; clz.b32 $0, $0;", "i32", word)


def low_bytes(count: Value) -> Value:
    """A mask of a word's first `count` bytes, which may be any number."""
    return compute("bmsk.clamp.b32 $0, 0, $1;", "i32", count.binary("maxsi", 0) * 8)


def sync_warp() -> None:
    asm("bar.warp.sync 0xffffffff;")


def sync(barrier: Value | int, threads: int) -> None:
    """Arrives on a named barrier, and waits until this many threads have."""
    asm(f"bar.sync $0, {threads};", [barrier])


def signal(barrier: Value | int, threads: int) -> None:
    """Arrives on a named barrier of this many threads, without waiting."""
    asm(f"bar.arrive $0, {threads};", [barrier])


def sync_cluster() -> None:
    """Every thread of the cluster arrives and waits."""
    asm("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;")


def follow_previous_kernel() -> None:
    """Waits for the stream's previous kernel to finish, and lets the next one begin its own set-up."""
    if target().runs_on >= 90:  # before that, kernels never overlap
        asm("griddepcontrol.wait; griddepcontrol.launch_dependents;")


def trap() -> None:
    asm("trap;")


def clock() -> Value:
    return asm("mov.u32 $0, %clock;", [], ["i32"])[0]


def sleep_until(time: Value, most: Value) -> None:
    """Sleeps while the clock is short of `time`, unless by `most` or more, as after a jump."""
    left = "mov.u32 left, %clock; sub.u32 left, $0, left; setp.lt.u32 early, left, $1;"
    again = "@early nanosleep.u32 64; @early bra AGAIN;"
    asm(f"{{ .reg .pred early; .reg .u32 left; AGAIN: {left} {again} }}", [time, most])


def set_registers(direction: str, count: int) -> None:
    asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


def init_barrier(barrier: Address, arrivals: int) -> None:
    asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", [barrier])


def publish_barriers() -> None:
    """Makes the mbarriers that this thread initialised visible to TMA, and to the cluster once it syncs."""
    asm("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")


def expect_bytes(barrier: Address, count: Value | int, scope: str = "cta") -> None:
    """Arrives on an mbarrier, whose phase then also waits for this many bytes."""
    text, operands = ("$1", [count]) if isinstance(count, Value) else (count, [])
    asm(f"mbarrier.arrive.expect_tx.shared::{scope}.b64 _, [$0], {text};", [barrier, *operands])


def wait(barrier: Address, parity: Value | int, scope: str = "cta") -> None:
    """Waits until an mbarrier has completed its phase of this parity."""
    attempt = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [$0], $1;"
    asm(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", [barrier, parity])


def has_completed(barrier: Address, parity: Value | int) -> Value:
    """Whether `wait` would return at once. If so, this stands in for it."""
    text = "mbarrier.test_wait.parity.acquire.cta.shared::cta.b64 $0, [$1], $2;"
    return asm(text, [barrier, parity], ["i1"])[0]


def in_cta(address: Address, rank: Value | int) -> Value:
    """The same shared-memory address in another CTA of the cluster."""
    return compute("mapa.shared::cluster.u32 $0, $1, $2;", "i32", address, rank)


def arrive(barrier: Address, scope: str, condition: Value) -> None:
    asm(f"@$1 mbarrier.arrive.shared::{scope}.b64 _, [$0];", [barrier, condition])


def send(address: Value, value: Value, barrier: Value) -> None:
    """Writes to another CTA's shared memory, and counts the bytes on that CTA's mbarrier."""
    width = 64 if value.element == "i64" else 32
    instruction = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b{width}"
    asm(f"{instruction} [$0], $1, [$2];", [address, value, barrier])


def send_four(address: Value, words: Sequence[Value], barrier: Value) -> None:
    instruction = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    asm(f"{instruction} [$0], {registers(2, 4)}, [$1];", [address, barrier, *words])


def fence_for_tma() -> None:
    """Orders this thread's shared-memory accesses before the asynchronous transfers that follow."""
    asm("fence.proxy.async.shared::cta;")


def prefetch_map(tensor_map: Value) -> None:
    asm("prefetch.tensormap [$0];", [tensor_map])


def _coordinates(coordinates: Sequence[Value | int]) -> list[Value]:
    return [as_value(coordinate).to("i32") for coordinate in coordinates]


def tma_load(
    tensor_map: Value,
    at: Sequence[Value | int],
    target: Value,
    barrier: Value,
    multicast_mask: Value | None = None,
    paired: bool = False,
) -> None:
    """Loads a box, into every CTA of `multicast_mask` if there is one.

    If `paired`, the barrier is in the first CTA of this one's pair, as it is for each receiver.
    """
    spaces = f"{'.cta_group::2' * paired}.shared::cluster.global"
    instruction = f"cp.async.bulk.tensor.{len(at)}d{spaces}.mbarrier::complete_tx::bytes"
    places = f"[$0], [$1, {registers(3, len(at))}], [$2]"
    operands = [target, tensor_map, barrier, *_coordinates(at)]
    if multicast_mask is None:
        asm(f"{instruction} {places};", operands)
    else:
        mask = f".reg .b16 mask; cvt.u16.u32 mask, ${len(operands)};"
        asm(f"{{ {mask} {instruction}.multicast::cluster {places}, mask; }}", [*operands, multicast_mask])


def tma_prefetch(tensor_map: Value, at: Sequence[Value | int]) -> None:
    instruction = f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global"
    asm(f"{instruction} [$0, {registers(1, len(at))}];", [tensor_map, *_coordinates(at)])


def tma_store(tensor_map: Value, at: Sequence[Value | int], source: Value) -> None:
    instruction = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group"
    asm(f"{instruction} [$0, {registers(2, len(at))}], [$1];", [tensor_map, source, *_coordinates(at)])


def tma_add(tensor_map: Value, at: Sequence[Value | int], source: Value) -> None:
    """Has L2 add a box to the tensor. It may flush subnormals."""
    instruction = f"cp.reduce.async.bulk.tensor.{len(at)}d.global.shared::cta.add.bulk_group"
    asm(f"{instruction} [$0, {registers(2, len(at))}], [$1];", [tensor_map, source, *_coordinates(at)])


def commit_stores() -> None:
    asm("cp.async.bulk.commit_group;")


def wait_stores(pending: int) -> None:
    """Waits until all but the last `pending` groups of stores have left shared memory."""
    asm(f"cp.async.bulk.wait_group.read {pending};")


def _access(size: int) -> str:
    return f"v{size // 4}.b32" if size > 4 else f"u{8 * size}"


def load_shared(address: Value, size: int) -> list[Value]:
    """`size` bytes, as 32-bit words."""
    count = max(size // 4, 1)
    return asm(f"ld.shared.{_access(size)} {registers(0, count)}, [${count}];", [address], ["i32"] * count)


def store_shared(address: Value, size: int, words: Sequence[Value], condition: Value | bool = True) -> None:
    text = f"@$0 st.shared.{_access(size)} [$1], {registers(2, len(words))};"
    asm(text, [as_value(condition, "i1"), address, *words])


def load_matrices(address: Value, transposed: bool = False) -> list[Value]:
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return asm(f"{instruction} {registers(0, 4)}, [$4];", [address], ["i32"] * 4)


def store_matrices(address: Value, words: Sequence[Value]) -> None:
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {registers(1, 4)};", [address, *words])


def transpose_matrix(pair: Value) -> Value:
    """For an 8 x 8 matrix of 16-bit elements, of which each lane has two neighbours in a row."""
    return asm("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [pair], ["i32"])[0]


def load_global(address: Value, size: int, condition: Value | bool = True) -> Value:
    """`size` bytes as an integer, or zero where `condition` is false."""
    element = "i64" if size == 8 else "i32"
    operands = [constant(0, element), as_value(condition, "i1"), address]
    return asm(f"@$2 ld.global.u{8 * size} $0, [$3];", operands, [element], tied=1)[0]


def load_global_words(address: Value, count: int, condition: Value) -> list[Value]:
    """Two or four aligned words, or zeros where `condition` is false."""
    text = f"@${2 * count} ld.global.v{count}.b32 {registers(0, count)}, [${2 * count + 1}];"
    return asm(text, [*[0] * count, condition, address], ["i32"] * count, tied=count)


_COPY = "cp.async.cg.shared.global.L2::128B"


def copy_async(shared: Value, address: Value, condition: Value) -> None:
    """Starts copying 16 bytes to shared memory."""
    asm(f"@$0 {_COPY} [$1], [$2], 16;", [condition, shared, address])


def copy_word(shared: Value, address: Value, inside: Value, active: Value | bool) -> None:
    """Where `active`, starts filling a word of shared memory: from `address` if `inside`, else with 0."""
    copy = "not.pred absent, $3; @$0 cp.async.ca.shared.global [$1], [$2], 4, absent;"
    asm(f"{{ .reg .pred absent; {copy} }}", [as_value(active, "i1"), shared, address, inside])


def copy_vector(shared: Value, address: Value, size: int, count: Value | None, active: Value) -> None:
    """Where `active`, starts filling `size` bytes: `count` (or all) from `address`, then zeros."""
    copy = _COPY if size == VECTOR_BYTES else "cp.async.ca.shared.global"
    counted = [count] if count else []
    asm(f"@$0 {copy} [$1], [$2], {size}{', $3' * len(counted)};", [active, shared, address, *counted])


def arrive_after_copies(barrier: Address) -> None:
    """Arrives on an mbarrier once this thread's copies so far have landed."""
    asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [barrier])


def copy_line(
    shared: Value,
    first: Value,
    pitch: Value,
    line: int,
    lines: Value,
    count: Value | None,
    active: Value | bool,
) -> None:
    """Starts filling 16 bytes: `count` (or all) from a line in global memory if there is one, then zeros.

    The address and the test are found here, as the compiler would keep them for every line in registers.
    """
    found = f"mad.wide.u32 from, $3, {line}, $2; setp.le.s32 absent, $4, {line};"
    copy = f"@$0 {_COPY} [$1], [from], 16,"
    rest = f"{copy} absent;" if count is None else f"selp.u32 count, 0, $5, absent; {copy} count;"
    operands = [as_value(active, "i1"), shared, first, pitch.to("i32"), lines, *([count] if count else [])]
    asm(f"{{ .reg .u64 from; .reg .u32 count; .reg .pred absent; {found} {rest} }}", operands)


def copy_picked_line(
    shared: Value, first: Value, pitch: Value, line: Value, count: Value, active: Value | bool
) -> None:
    """The same for a line whose number is a device value. If that is negative, all 16 bytes are zeros."""
    found = "mad.wide.u32 from, $3, $4, $2; setp.le.s32 absent, $4, -1; selp.u32 count, 0, $5, absent;"
    copy = f"@$0 {_COPY} [$1], [from], 16, count;"
    operands = [as_value(active, "i1"), shared, first, pitch.to("i32"), line, count]
    asm(f"{{ .reg .u64 from; .reg .u32 count; .reg .pred absent; {found} {copy} }}", operands)


def commit_copies() -> None:
    asm("cp.async.commit_group;")


def wait_copies(pending: int) -> None:
    """Waits until all but this thread's last `pending` groups of copies have arrived."""
    asm(f"cp.async.wait_group {pending};")


def wait_all_copies() -> None:
    asm("cp.async.wait_all;")


def store_global(address: Value, size: int, words: Sequence[Value], condition: Value | bool = True) -> None:
    """`size` bytes, from 32-bit words or from one integer."""
    access = _access(size) if len(words) > 1 else f"u{8 * size}"
    asm(
        f"@$0 st.global.{access} [$1], {registers(2, len(words))};",
        [as_value(condition, "i1"), address, *words],
    )


def store_release(address: Value, value: Value) -> None:
    """Writes an i64 that the whole GPU sees only after this thread's earlier accesses."""
    asm("st.release.gpu.global.b64 [$0], $1;", [address, value])


def await_value(address: Value, value: Value) -> None:
    """Waits for a `store_release` of this i64."""
    attempt = "ld.acquire.gpu.global.b64 seen, [$0]; setp.ne.b64 other, seen, $1;"
    asm(f"{{ .reg .pred other; .reg .b64 seen; AGAIN: {attempt} @other bra AGAIN; }}", [address, value])


def load_from_l2(address: Value, element: str) -> list[Value]:
    """Four aligned 32-bit elements, which do not stay in L1."""
    return asm(f"ld.global.cg.v4.b32 {registers(0, 4)}, [$4];", [address], [element] * 4)


def atomic_increment(address: Value, condition: Value) -> Value:
    """Adds one to an i32 in global memory and gives what it was, or zero where `condition` is false."""
    text = "@$2 atom.relaxed.gpu.global.add.u32 $0, [$3], 1;"
    return asm(text, [0, condition, address], ["i32"], tied=1)[0]


def pick_bytes(low: Value, high: Value, picks: Value | int) -> Value:
    """Each hexadecimal digit of `picks` numbers one of the eight bytes."""
    if isinstance(picks, Value):
        return compute("prmt.b32 $0, $1, $2, $3;", "i32", low, high, picks)
    return compute(f"prmt.b32 $0, $1, $2, {picks};", "i32", low, high)


def byte_times(word: Value, number: int, factor: int) -> Value:
    """One of a word's two low bytes, times a 16-bit factor."""
    return compute("dp2a.lo.u32.u32 $0, $1, $2, 0;", "i32", factor << 16 * number, word)


def operand_bytes(element: str) -> int:
    """The size of a PTX type that tensor cores take."""
    return {"tf32": 4, "bf16": 2, "f16": 2}.get(element, 1)


def round_to_tf32(word: Value) -> Value:
    return compute("cvt.rna.tf32.f32 $0, $1;", "i32", word.view("f32"))


def mma(
    accumulators: Sequence[Value], a: Sequence[Value], b: Sequence[Value], elements: Sequence[str]
) -> list[Value]:
    """Adds an MMA of 16 rows by 8 columns, over 32 bytes of K."""
    kind = "f32" if accumulators[0].element == "f32" else "s32"
    mma_k = MMA_K_BYTES // operand_bytes(elements[0])
    instruction = f"mma.sync.aligned.m16n8k{mma_k}.row.col.{'.'.join([kind, *elements, kind])}"
    operands = ", ".join(registers(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4)))
    return asm(f"{instruction} {operands};", [*a, *b, *accumulators], [accumulators[0].element] * 4)


def wgmma(
    accumulator: Sequence[Value],
    columns: int,
    a: Value | Sequence[Value],
    b: Value,
    elements: Sequence[str],
    transposed: tuple[bool, bool],
) -> list[Value]:
    """Starts an MMA of 64 rows, over 32 bytes of K, added to `accumulator` unless that is empty.

    B is a descriptor. A is one too, or four registers that must not change until the MMA has finished.
    """
    count, first = columns // 2, columns // 2 + len(accumulator)
    mma_k, integers = MMA_K_BYTES // operand_bytes(elements[0]), elements[0] in ("s8", "u8")
    types = ".".join(["s32" if integers else "f32", *elements])
    of_a, a_text = ([a], f"${first}") if isinstance(a, Value) else (a, registers(first, len(a)))
    flags = transposed if isinstance(a, Value) else transposed[1:]
    signs, majors = ", 1, 1" * (not integers), "".join(f", {each:d}" for each in flags) * (mma_k == 16)
    operands = f"{registers(0, count)}, {a_text}, ${first + len(of_a)}, {bool(accumulator):d}{signs}{majors}"
    text = f"wgmma.mma_async.sync.aligned.m64n{columns}k{mma_k}.{types} {operands};"
    return asm(text, [*accumulator, *of_a, b], ["i32" if integers else "f32"] * count, tied=len(accumulator))


def wgmma_fence(a: Sequence[Value] = ()) -> list[Value]:
    """Passing the registers of an A through it keeps their computation before the fence."""
    return asm("wgmma.fence.sync.aligned;", a, [each.element for each in a], tied=len(a))


def wgmma_commit() -> None:
    asm("wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int, accumulator: Sequence[Value] = ()) -> list[Value]:
    """Waits for all but `pending` groups. Passing the accumulator through keeps its uses after the wait."""
    elements = [value.element for value in accumulator]
    return asm(f"wgmma.wait_group.sync.aligned {pending};", accumulator, elements, tied=len(elements))


def atomic_add_ordered(address: Value, amount: Value) -> Value:
    """Adds to an i32 in global memory, as a release and an acquire for the whole GPU. Gives what it was."""
    return asm("atom.acq_rel.gpu.global.add.u32 $0, [$1], $2;", [address, amount], ["i32"])[0]


def await_at_least(address: Value, value: Value) -> None:
    """Waits, as an acquire, until an unsigned i32 in global memory has reached this value."""
    attempt = "ld.acquire.gpu.global.u32 seen, [$0]; setp.lt.u32 early, seen, $1;"
    again = "@early nanosleep.u32 128; @early bra AGAIN;"
    asm(f"{{ .reg .pred early; .reg .u32 seen; AGAIN: {attempt} {again} }}", [address, value])


def prefetch_to_l2(address: Value, condition: Value) -> None:
    asm("@$1 prefetch.global.L2 [$0];", [address, condition])


def prefetch(address: Value) -> None:
    asm("prefetch.global.L1 [$0];", [address])
