// RUN: fgc-opt %s --split-input-file --verify-diagnostics
// A fault in the generic form has its line too. That form can also say what fgc's own syntax cannot.

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{epi.add takes 2 operands, not 1}}
    %y = "epi.add"(%s) : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{is not registered}}
    %y = "epi.sigmod"(%s) : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{epi.neg uses a value that is not defined before it}}
    %y = "epi.neg"(%z) : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    %z = "epi.neg"(%s) : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{f32 is not an fgc type}}
    %y = "epi.neg"(%s) : (!fgc.scalar<"f32">) -> f32
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{cannot read 'tensor<M x'}}
    %y = "epi.broadcast"(%s) : (!fgc.scalar<"f32">) -> !fgc.tensor<"tensor<M x">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{epi.neg has no regions}}
    %y = "epi.neg"(%s) ({}) : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{epi.neg has no property 'axis'}}
    %y = "epi.neg"(%s) <{axis = 1}> : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{epi.kernel has one region of one block}}
    "epi.kernel"() <{sym_name = "k", arg_names = []}> : () -> ()
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  // expected-error @below {{epi.func needs the property 'sym_name'}}
  "epi.func"() <{arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  // expected-error @below {{property 'arg_names' of epi.func must be a list, each item a string of letters, digits and _.$}}
  "epi.func"() <{sym_name = "f", arg_names = ["a b"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  // expected-error @below {{@f needs one name for each argument}}
  "epi.func"() <{sym_name = "f", arg_names = []}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{this string does not end on its line}}
    %y = "epi.gelu"(%s) {approximate = "tanh} : () -> () and so on, for long enough that backtracking would not end
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

"builtin.module"() ({
  "epi.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    // expected-error @below {{this string has an unknown escape}}
    %y = "epi.gelu"(%s) {approximate = "\q"} : (!fgc.scalar<"f32">) -> !fgc.scalar<"f32">
    "epi.return"(%s) : (!fgc.scalar<"f32">) -> ()
  }) : () -> ()
}) : () -> ()

// -----

// A kernel's own checks read its ops, so those are checked first.
"builtin.module"() ({
  "tile.func"() <{sym_name = "f", arg_names = ["s"]}> ({
  ^bb0(%s: !fgc.scalar<"f32">):
    %out = "tile.buffer"() : () -> !fgc.tensor<"tensor<4 x f32>">
    "tile.rows"() <{sym_name = "k", arg_names = []}> ({
      // expected-error @below {{tile.load takes at least 1 operand, not 0}}
      %v = "tile.load"() {index = #fgc.index<"m">} : () -> !fgc.scalar<"f32">
    }) {domain = {m = 4}} : () -> ()
    "tile.return"(%out) : (!fgc.tensor<"tensor<4 x f32>">) -> ()
  }) : () -> ()
}) : () -> ()
