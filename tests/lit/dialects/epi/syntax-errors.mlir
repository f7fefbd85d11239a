// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// Faults in the text itself.

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{but found '%x'}}
  %y = epi.add %x %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{expected an op, but found the end of the line}}
  %y =
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{but found ';'}}
  %y = epi.neg %x ;
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{unknown op 'epi.sigmod'; did you mean epi.sigmoid?}}
  %y = epi.sigmod %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{did you mean epi.relu?}}
  %y = relu %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{%z is not defined}}
  %y = epi.neg %z
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{%x is already defined}}
  %x = epi.neg %x
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{this string does not end on its line}}
  %y = epi.gelu %x {approximate = "tanh}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{this string has an unknown escape}}
  %y = epi.gelu %x {approximate = "\q"}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{'tanh' is not a value; a string needs quotes}}
  %y = epi.gelu %x {approximate = tanh}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{'axis' is given twice}}
  %y = epi.iota %x {axis = 0, axis = 1}
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{this integer does not fit i64}}
  %y = epi.add %x, 9223372036854775808
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{this number is too large}}
  %y = epi.add %x, 1e999
  epi.return %x
}

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{1e+39 does not fit f32}}
  %y = epi.add %x, 1e39
  epi.return %x
}

// -----

// expected-error @below {{unknown element type 'fp16'}}
epi.func @f(%x: tensor<M x fp16>) {
  epi.return 0
}

// -----

// expected-error @below {{a tensor type is upper-case sizes, then an element type}}
epi.func @f(%x: tensor<m x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{a divisor must be positive}}
epi.func @f(%x: tensor<M/0 x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{expected an integer, but found 'N'}}
epi.func @f(%x: tensor<M/N x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{5 is not a multiple of 2}}
epi.func @f(%x: tensor<5/2 x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{this dimension does not fit i64}}
epi.func @f(%x: tensor<4294967296*4294967296 x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{a dimension has at most 16 factors}}
epi.func @f(%x: tensor<M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M*M x f32>) {
  epi.return 0
}

// -----

// expected-error @below {{this '{' is never closed}}
epi.func @f(%x: f32) {
  epi.return %x

// -----

// expected-error @below {{epi.constant must be inside a function}}
%x = epi.constant {value = 1}

// -----

// expected-error @below {{epi.func is written 'epi.func @name(arguments) { ... }'}}
epi.func

// -----

epi.func @f(%x: tensor<M x N x f32>) {
  // expected-error @below {{epi.neg has no body}}
  epi.neg @g() {
  }
  epi.return %x
}
