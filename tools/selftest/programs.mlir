// The programs of `fgc selftest`. cases.py gives their sizes.

// A linear layer with no epilogue but the cast.
epi.func @plain(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}

// A linear layer with a bias and the tanh form of GELU.
epi.func @bias_gelu(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %b: tensor<N x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %z = epi.add %acc, %b
  %act = epi.gelu %z {approximate = "tanh"}
  %y = epi.cast %act {to = bf16}
  epi.return %y
}

// A weight gradient, accumulated in f32.
epi.func @wgrad(%dy: tensor<K x M x bf16>, %x: tensor<K x N x bf16>, %grad: tensor<M x N x f32>) {
  %dyt = epi.transpose %dy
  %acc = epi.matmul %dyt, %x
  %sum = epi.add %grad, %acc
  epi.return %sum
}

// SwiGLU. The gate's rows of %w come first, then those of the up projection.
epi.func @swiglu(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}

// A linear layer, then softmax over each row. The bound on N lets a row stay on chip.
epi.func @softmax(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) attributes {bounds = {N = 2048}} {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %top = epi.reduce %acc {kind = "max", axes = [1]}
  %shifted = epi.sub %acc, %top
  %e = epi.exp %shifted
  %total = epi.reduce %e {kind = "sum", axes = [1]}
  %p = epi.div %e, %total
  %y = epi.cast %p {to = bf16}
  epi.return %y
}

// Each token's cross-entropy loss, in f32. The logits are never stored.
epi.func @cross_entropy(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>, %target: tensor<M x i32>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %total = epi.reduce %acc {kind = "logsumexp", axes = [1]}
  %column = epi.iota %acc {axis = 1}
  %wanted = epi.reshape %target : tensor<M x 1 x i32>
  %hit = epi.cmp %column, %wanted {pred = "eq"}
  %only = epi.select %hit, %acc, 0.0
  %logit = epi.reduce %only {kind = "sum", axes = [1]}
  %loss = epi.sub %total, %logit
  %y = epi.reshape %loss : tensor<M x f32>
  epi.return %y
}

// The backward pass of bias and ReLU: the gradient of %z, and the bias gradient.
epi.func @drelu_dbias(%dy: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %z: tensor<M x N x bf16>) {
  %acc = epi.matmul %dy, %w
  %active = epi.cmp %z, 0.0 {pred = "gt"}
  %grad = epi.select %active, %acc, 0.0
  %dz = epi.cast %grad {to = bf16}
  %sums = epi.reduce %grad {kind = "sum", axes = [0]}
  %dbias = epi.reshape %sums : tensor<N x f32>
  epi.return %dz, %dbias
}

// An int8 linear layer. Each row of %x has a scale and a zero point, and each row of %w a scale.
// (x - zero) w = x w - zero * sums, where %sums holds the sum of each row of %w.
epi.func @int8_zero_point(
    %x: tensor<M x K x i8>,
    %w: tensor<N x K x i8>,
    %zero: tensor<M x 1 x i32>,
    %sums: tensor<N x i32>,
    %sx: tensor<M x 1 x f32>,
    %sw: tensor<N x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %offset = epi.mul %zero, %sums
  %centred = epi.sub %acc, %offset
  %rows = epi.mul %centred, %sx
  %scaled = epi.mul %rows, %sw
  %y = epi.cast %scaled {to = bf16}
  epi.return %y
}

// int4 weights, two to a byte with an offset of 8, a scale for each 128 terms, and bf16 activations.
epi.func @w4a16(%x: tensor<M x K x bf16>, %w: tensor<N x K/2 x ui8>, %scale: tensor<N x K/128 x 1 x bf16>) {
  %bytes = epi.reshape %w : tensor<N x K/2 x 1 x ui8>
  %low = epi.and %bytes, 15
  %high = epi.shr %bytes, 4
  %pairs = epi.concat %low, %high {axis = 2}
  %groups = epi.reshape %pairs : tensor<N x K/128 x 128 x i32>
  %signed = epi.sub %groups, 8
  %scaled = epi.mul %signed, %scale
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}

// An fp8 linear layer with a scale for each row and each column, and a bias.
epi.func @fp8_rowwise(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x 1 x f32>,
    %sb: tensor<1 x N x f32>,
    %b: tensor<N x bf16>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %rows = epi.mul %acc, %sa
  %scaled = epi.mul %rows, %sb
  %z = epi.add %scaled, %b
  %y = epi.cast %z {to = bf16}
  epi.return %y
}

// An fp8 linear layer with a scale for each 1x128 block of %x and each 128x128 block of the weights.
epi.func @fp8_block(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x ceildiv(K, 128) x f32>,
    %sb: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sa, %sb {block_a = [1, 128], block_b = [128, 128]}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}

// A linear layer on MXFP8 operands: a power-of-two scale for each 32 terms, in the blocked layout.
epi.func @mxfp8_linear(%x: tensor<M x K x f8E4M3FN>, %w: tensor<N x K x f8E4M3FN>,
                       %sx: tensor<512*ceildiv(M, 128)*ceildiv(K, 128) x f8E8M0FNU>,
                       %sw: tensor<512*ceildiv(N, 128)*ceildiv(K, 128) x f8E8M0FNU>) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 32], block_b = [32, 1], scale_layout = "blocked"}
  %y = epi.cast %acc {to = bf16}
  epi.return %y
}

// A linear layer on NVFP4 operands: an fp8 scale for each 16 terms, in the blocked layout.
epi.func @nvfp4_linear(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>,
                       %sx: tensor<512*ceildiv(M, 128)*ceildiv(K, 64) x f8E4M3FN>,
                       %sw: tensor<512*ceildiv(N, 128)*ceildiv(K, 64) x f8E4M3FN>, %tensor_scale: f32) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sx, %sw {block_a = [1, 16], block_b = [16, 1], scale_layout = "blocked"}
  %scaled = epi.mul %acc, %tensor_scale
  %y = epi.cast %scaled {to = bf16}
  epi.return %y
}

// SwiGLU for a mixture of experts. Tokens are sorted by expert, and %ends says where each one's rows end.
epi.func @moe_swiglu(%x: tensor<M x K x bf16>, %w: tensor<G x N x K x bf16>, %ends: tensor<G x i32>) {
  %wt = epi.transpose %w
  %acc = epi.grouped_matmul %x, %wt, %ends
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up
  %y = epi.cast %h {to = bf16}
  epi.return %y
}

// Two layers in f16. The second launch reads what the first wrote in the workspace.
epi.func @mlp(%x: tensor<M x K x f16>, %w_up: tensor<N x K x f16>, %w_down: tensor<K x N x f16>) {
  %up_t = epi.transpose %w_up
  %up = epi.matmul %x, %up_t
  %act = epi.relu %up
  %h = epi.cast %act {to = f16}
  %down_t = epi.transpose %w_down
  %down = epi.matmul %h, %down_t
  %sum = epi.add %down, %x
  %y = epi.cast %sum {to = f16}
  epi.return %y
}
