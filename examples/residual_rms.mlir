// A residual add and the parts of the RMSNorm after it. The next GEMM applies %rstd to its rows.
epi.func @residual_rms(
    %x: tensor<M x K x bf16>,
    %w: tensor<N x K x bf16>,
    %r: tensor<M x N x bf16>,
    %g: tensor<N x bf16>
) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %h = epi.add %acc, %r
  %weighted = epi.mul %h, %g
  %square = epi.mul %h, %h
  %power = epi.reduce %square {kind = "mean", axes = [1]}
  %safe = epi.add %power, 1e-6
  %inverse = epi.rsqrt %safe
  %stream = epi.cast %h {to = bf16}
  %y = epi.cast %weighted {to = bf16}
  %rstd = epi.reshape %inverse : tensor<M x f32>
  epi.return %stream, %y, %rstd
}
