// RUN: fgc-opt %s --split-input-file -p set-target | filecheck %s
// RUN: fgc-opt %s --split-input-file -p 'set-target{target=sm_90a, backend=evt, mainloop=wgmma}' | filecheck %s --check-prefix GIVEN

// RUN: not fgc-opt %s -p 'set-target{target=sm_70}' 2>&1 | filecheck %s --check-prefix UNKNOWN
// UNKNOWN: <pipeline>:1:1: error: set-target: target must be one of sm_80, {{.*}}, not 'sm_70'

// CHECK: @bare(%x: f32) attributes {target = "sm_90a"} {
// GIVEN: @bare(%x: f32) attributes {target = "sm_90a", backend = "evt", mainloop = "wgmma"} {
epi.func @bare(%x: f32) {
  epi.return %x
}

// -----

// An option that is left out keeps what the function has.
// CHECK: @chosen(%x: f32) attributes {target = "sm_80", backend = "cutedsl"} {
// GIVEN: @chosen(%x: f32) attributes {target = "sm_90a", backend = "evt", mainloop = "wgmma"} {
epi.func @chosen(%x: f32) attributes {target = "sm_80", backend = "cutedsl"} {
  epi.return %x
}
