// A K projection that writes each token's heads to its slot of a paged cache. Call it with `out=cache`.
// A slot of -1, as for a padding token, writes nothing.
epi.func @paged_cache(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>,
                      %cache: tensor<S x N/128 x 128 x bf16>, %slot: tensor<M x i64>) {
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %heads = epi.reshape %acc : tensor<M x N/128 x 128 x f32>
  %keys = epi.cast %heads {to = bf16}
  %updated = epi.scatter %cache, %slot, %keys
  epi.return %updated
}
