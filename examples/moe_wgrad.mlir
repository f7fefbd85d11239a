// The weight gradient of each expert. Tokens run along K, sorted by expert, and %ends says where each one's end.
epi.func @moe_wgrad(%dy: tensor<K x M x bf16>, %x: tensor<K x N x bf16>, %ends: tensor<G x i32>) {
  %dyt = epi.transpose %dy
  %acc = epi.grouped_matmul %dyt, %x, %ends
  %dw = epi.cast %acc {to = bf16}
  epi.return %dw
}
