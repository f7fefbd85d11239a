// xDSL's generic printer and parser carry the IR of every stage there and back.
// The second run reads each stage in the generic form, after the comment that names it.

// DEFINE: %{passes} = set-target{backend=evt},decompose,analyze-broadcast,group-local-reduce,contract-outputs,partition-kernels,convert-epi-to-tile,assign-sweeps,select-schedule,place-reductions,convert-tile-to-evt,emit-evt
// DEFINE: %{split} = sed '1!s,^// IR after,// -----\n&,'

// RUN: fgc-opt %s -p '%{passes}' --print-ir-after-all --print-op-generic -o %t.cu 2> %t.generic
// RUN: filecheck %s < %t.generic
// RUN: fgc-opt %s -p '%{passes}' --print-ir-after-all -o %t.cu 2> %t.custom
// RUN: %{split} %t.generic | fgc-opt --split-input-file -o %t.back
// RUN: grep -v -e '^//' -e '^$' %t.custom > %t.wanted
// RUN: grep -v -e '^//' -e '^$' %t.back | diff %t.wanted -

// CHECK-LABEL: IR after partition-kernels
// CHECK-NEXT: "builtin.module"() ({
// CHECK-NEXT: "epi.func"() <{sym_name = "gated", arg_names = ["x", "w", "b"]}> ({
// CHECK-NEXT: %x: !fgc.tensor<"tensor<M x K x bf16>">
// CHECK:      "epi.kernel"() <{sym_name = "kernel0", arg_names = []}> ({
// CHECK:      "epi.gemm"(%x, %w) {columns = #fgc.index<"(part mod 2, n)">}
// CHECK:      exact = [#fgc.dim<"N/2">]
// CHECK-LABEL: IR after select-schedule
// CHECK:      schedule = #tile.schedule<"{tile_m =
// CHECK-SAME: majors = #tile.majors<"{a = \22k\22, b = \22n\22}">
// CHECK-LABEL: IR after emit-evt
// CHECK:      launch = #tile.launch<"{threads =
epi.func @gated(%x: tensor<M x K x bf16>, %w: tensor<K x N x bf16>, %b: tensor<N x f32>) {
  %acc = epi.matmul %x, %w
  %z = epi.add %acc, %b
  %gate, %up = epi.split %z {axis = 1}
  %act = epi.gelu %gate
  %h = epi.mul %act, %up
  %y = epi.reduce %h {kind = "logsumexp", axes = [1]}
  epi.return %y
}
