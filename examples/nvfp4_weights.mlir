// NVFP4 weights and f16 activations. The whole tensor's scale waits for the epilogue.
epi.func @nvfp4_weights(%x: tensor<M x K x f16>, %w: tensor<N x K x f4E2M1FN>,
                        %scale: tensor<N x K/16 x f8E4M3FN>, %whole: f32) {
  %groups = epi.reshape %w : tensor<N x K/16 x 16 x f4E2M1FN>
  %scales = epi.reshape %scale : tensor<N x K/16 x 1 x f8E4M3FN>
  %scaled = epi.mul %groups, %scales
  %flat = epi.reshape %scaled : tensor<N x K x f32>
  %wide = epi.cast %flat {to = f16}
  %wt = epi.transpose %wide
  %acc = epi.matmul %x, %wt
  %z = epi.mul %acc, %whole
  %y = epi.cast %z {to = f16}
  epi.return %y
}
