// Experts in MXFP4 as gpt-oss stores them, with a bias each and a clamped gate on interleaved columns.
epi.func @moe_mxfp4(%x: tensor<M x K x bf16>, %blocks: tensor<G x N x K/32 x 32 x f4E2M1FN>,
                    %scale: tensor<G x N x K/32 x f8E8M0FNU>, %bias: tensor<G x N x bf16>,
                    %ends: tensor<G x i32>) {
  %scales = epi.reshape %scale : tensor<G x N x K/32 x 1 x f8E8M0FNU>
  %scaled = epi.mul %blocks, %scales
  %flat = epi.reshape %scaled : tensor<G x N x K x f32>
  %wide = epi.cast %flat {to = bf16}
  %wt = epi.transpose %wide
  %acc = epi.grouped_matmul %x, %wt, %ends
  %expert = epi.group_index %ends : tensor<M x i32>
  %own = epi.gather %bias, %expert
  %z = epi.add %acc, %own
  %pairs = epi.reshape %z : tensor<M x N/2 x 2 x f32>
  %even, %odd = epi.split %pairs {axis = 2}
  %gate = epi.min %even, 7.0
  %up = epi.clamp %odd, -7.0, 7.0
  %steep = epi.mul %gate, 1.702
  %open = epi.sigmoid %steep
  %glu = epi.mul %gate, %open
  %raised = epi.add %up, 1.0
  %h = epi.mul %raised, %glu
  %flat_h = epi.reshape %h : tensor<M x N/2 x f32>
  %y = epi.cast %flat_h {to = bf16}
  epi.return %y
}
